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

    static constexpr bool HAS_OWN_SCALES = STORAGE != HK_STORED_FP8;
    static constexpr bool HAS_FP32_SCALES = STORAGE == HK_STORED_FP8_FP32_PER_128;
    static constexpr int CODE_WIDTH = KEY_WIDTH - (HAS_OWN_SCALES ? SLAB_WIDTH : 0);
    static constexpr int GROUP_WIDTH = HAS_FP32_SCALES ? 128 : HAS_OWN_SCALES ? 64 : KEY_WIDTH;
    static constexpr int SCALE_WORDS = HAS_FP32_SCALES ? 4 : 2;
    static constexpr int ROW_BYTES = 2 * KEY_WIDTH - CODE_WIDTH, COLUMN_ELEMENTS = 2;
    static constexpr int TILE_WIDTH =
        (ROW_BYTES + SLAB_ROW_BYTES - 1) / SLAB_ROW_BYTES * SLAB_WIDTH;

    using scale_words = packet<uint32_t, SCALE_WORDS>;
    template <int KEYS>
    struct scales {
        scale_words of_key[HAS_OWN_SCALES ? KEYS : 1];
    };

    static HK_DEVICE float scale_of(const scale_words &words, int group) {
        return HAS_FP32_SCALES ? bits_as<float>(words.at[group])
                               : decode_e8m0(words.at[group / 4], group);
    }

    template <typename Filler>
    struct loader : copy_loader<Filler, ROW_BYTES, HAS_FP32_SCALES ? sizeof(scale_words) : 0> {
        using rows_loader = typename loader::copy_loader;
        using rows_loader::rows_loader;

        template <typename Rows, typename Stage>
        HK_DEVICE void copy(const Rows &rows, const Stage &to, step_set steps) const {
            rows_loader::copy(rows, to, steps);
            // Scales that lie in their row are aligned as it is.
            constexpr int BYTES = HAS_FP32_SCALES ? 16 : 4;
            if constexpr (HAS_OWN_SCALES)
                if (rows.has_own_key())
                    for_each<sizeof(scale_words) / BYTES>([&](int i) {
                        copy_async<BYTES>((char *)&to.scales.of_key[rows.own_key()] + i * BYTES,
                                          rows.own.scales + i * BYTES, rows.own.row);
                    });
        }

        template <typename Stage>
        HK_DEVICE void load_unaligned(const hk_cache_view &cache, int32_t slot, const char *row,
                                      int pass, const Stage &to, step_set steps) const {
            rows_loader::load_unaligned(cache, slot, row, pass, to, steps);
            const int word = Filler::piece();
            if (HAS_OWN_SCALES && word < SCALE_WORDS)
                to.scales.of_key[Filler::row(pass)].at[word] =
                    slot < 0 ? 0 : load_scale_word(cache, slot, HAS_FP32_SCALES ? word : 4 * word);
        }
    };
};

// Scores are products of the query's codes and the keys'. The weights stay fp16, since fp8 has too
// few bits for them, and too little range for faint keys.
template <int KEY_WIDTH>
using codec_fp8_products =
    codec_fp8_codes<KEY_WIDTH, HK_STORED_FP8, HK_IF_NATIVE_CODES | HK_IF_FP8_PRODUCTS>;

template <typename Codec>
constexpr bool HAS_FP8_PRODUCTS = Codec::CONDITIONS & HK_IF_FP8_PRODUCTS;

} // namespace hipkv

#endif
