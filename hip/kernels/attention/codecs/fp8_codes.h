// fp8 rows that stay as they are in the tile. The loop decodes its operands in registers.
#ifndef HK_KERNELS_ATTENTION_CODECS_FP8_CODES_H
#define HK_KERNELS_ATTENTION_CODECS_FP8_CODES_H

#include "kernels/attention/codecs/copy_loader.h"

namespace hipkv {

// The tile has a row's codes and then its bf16 tail, if it has one.
template <int KEY_WIDTH, uint32_t STORAGE = HK_STORED_FP8, uint32_t WHEN = HK_IF_NATIVE_CODES>
struct codec_fp8_codes : codec_defaults<KEY_WIDTH> {
    static constexpr uint32_t STORAGES = STORAGE, CONDITIONS = WHEN;
    static constexpr hipkv_dtype MMA_DTYPE = HIPKV_FP16;
    static constexpr bool IS_COPY = true;

    static constexpr bool HAS_OWN_SCALES = STORAGE == HK_STORED_FP8_FP32_PER_128;
    static constexpr int CODE_WIDTH = HAS_OWN_SCALES ? HK_MAX_VALUE_WIDTH : KEY_WIDTH;
    static constexpr bool HAS_TAIL = CODE_WIDTH < KEY_WIDTH;
    static constexpr int GROUP_WIDTH = HAS_OWN_SCALES ? 128 : KEY_WIDTH,
                         GROUPS = CODE_WIDTH / GROUP_WIDTH;
    static constexpr int ROW_BYTES = 2 * KEY_WIDTH - CODE_WIDTH, COLUMN_ELEMENTS = 2;
    static constexpr int TILE_WIDTH =
        (ROW_BYTES + SLAB_ROW_BYTES - 1) / SLAB_ROW_BYTES * SLAB_WIDTH;

    using key_scales = packet<float, GROUPS>;
    template <int KEYS>
    struct scales {
        key_scales of_key[HAS_OWN_SCALES ? KEYS : 1];
    };

    template <typename Filler>
    struct loader : copy_loader<Filler, ROW_BYTES, HAS_TAIL ? sizeof(key_scales) : 0,
                                HAS_OWN_SCALES ? sizeof(key_scales) : 0> {
        using rows_loader = typename loader::copy_loader;
        using rows_loader::rows_loader;

        template <typename Rows, typename Stage>
        HK_DEVICE void copy(const Rows &rows, const Stage &to, step_range steps) const {
            rows_loader::copy(rows, to, steps);
            if constexpr (HAS_OWN_SCALES)
                if (rows.has_own_key())
                    copy_async((char *)&to.scales.of_key[rows.own_key()], rows.own.row + CODE_WIDTH,
                               rows.own.row);
        }

        template <typename Stage>
        HK_DEVICE void load_unaligned(const hk_cache_view &cache, int32_t slot, const char *row,
                                      int pass, const Stage &to, step_range steps) const {
            rows_loader::load_unaligned(cache, slot, row, pass, to, steps);
            if constexpr (HAS_OWN_SCALES)
                if (Filler::piece() == 0)
                    to.scales.of_key[Filler::row(pass)] =
                        bits_as<key_scales>(load_anywhere<bytes16>(row + CODE_WIDTH, false));
        }
    };
};

// Scores are products of the query's codes and the keys'. A weight takes 16 bits, since fp8 has
// too few for it, and too little range for faint keys.
template <int KEY_WIDTH>
using codec_fp8_products =
    codec_fp8_codes<KEY_WIDTH, HK_STORED_FP8, HK_IF_NATIVE_CODES | HK_IF_FP8_PRODUCTS>;

template <typename Codec>
constexpr bool HAS_FP8_PRODUCTS = Codec::CONDITIONS & HK_IF_FP8_PRODUCTS;

} // namespace hipkv

#endif
