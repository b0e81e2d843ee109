// A codec turns cache rows into a tile of operands for the matrix instruction. Beside what is below
// it has STORAGES, MMA_DTYPE and loader<Filler>, which is one thread's part in filling a tile:
//
//   fetch, decode    from the cache to the registers of `in_flight`, and from those on
//   copy             with IS_COPY, both at once by asynchronous copies
//   load_unaligned   both at once, for a row that cannot be loaded in whole pieces
#ifndef HK_KERNELS_ATTENTION_CODECS_CODEC_H
#define HK_KERNELS_ATTENTION_CODECS_CODEC_H

#include "kernels/attention/tile.h"
#include "params/attention/kernels.h"

namespace hipkv {

template <int KEY_WIDTH>
struct codec_defaults {
    static constexpr int WIDTH = KEY_WIDTH, VALUE_WIDTH = HK_VALUE_WIDTH_OF(WIDTH);
    // A column of the tile has 16 bits, which may be two fp8 codes.
    static constexpr int TILE_WIDTH = WIDTH, COLUMN_ELEMENTS = 1;
    static constexpr uint32_t CONDITIONS = 0;
    static constexpr hipkv_dtype OUT_DTYPE = HIPKV_DTYPE_NONE; // either
    static constexpr bool IS_COPY = false; // whether the tile holds the cache's own bytes
    static constexpr bool IS_MICROSCALED = false;
    // What the loop must apply to S and P, from scales<KEYS>.
    static constexpr bool HAS_FACTORS = false, HAS_MANTISSAS = false, HAS_GROUP_SCALES = false;
    template <int KEYS>
    struct scales {};
};

template <typename Codec>
HK_DEVICE hipkv_dtype out_dtype_of(const hk_attention_params &params) {
    return Codec::OUT_DTYPE ? Codec::OUT_DTYPE : params.out.dtype;
}

} // namespace hipkv

#endif
