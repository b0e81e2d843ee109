// DeepSeek-V4.1's rows: e4m3 under e8m0 scales, or e2m1 under e4m3 ones. Either way code times
// scale is exact in bf16. The cache of each tile decides which it is, so a call may have both.
#ifndef HK_KERNELS_ATTENTION_CODECS_MICROSCALED_H
#define HK_KERNELS_ATTENTION_CODECS_MICROSCALED_H

#include "kernels/attention/codecs/fp8_pow2.h"

namespace hipkv {

// The row's eight threads each load one slab's scales, and trade them as they decode. An e2m1 piece
// is loaded with its neighbour, so that both kinds of codes take the same instructions.
template <typename Filler>
struct microscaled_loader {
    static constexpr int PASSES = Filler::PASSES, STEPS = Filler::STEPS;
    static_assert(Filler::SLABS % Filler::SLABS_AT_ONCE == 0);

    struct in_flight {
        bytes8 pieces[PASSES][STEPS];
        uint32_t scale_word[PASSES];
    };

    HK_DEVICE explicit microscaled_loader(const hk_cache_view &) {}

    template <typename Rows>
    HK_DEVICE void fetch(const hk_cache_view &cache, const Rows &rows, in_flight &held) const {
        const unsigned halves = has_e2m1(cache), first = Filler::column(0) >> halves & ~7U;
        const unsigned stride = Filler::SLABS_AT_ONCE * SLAB_WIDTH >> halves;
        for_each<PASSES>([&](int pass) {
            held.scale_word[pass] =
                load_global<uint32_t>(rows.scales(pass) + (2U * Filler::piece() << halves & ~3U));
            const char *own = rows.bytes(pass) + first;
            for_each<STEPS>([&](int step) {
                held.pieces[pass][step] = load_global<bytes8>(own + step * stride);
            });
        });
    }

    template <typename Rows, typename Stage>
    HK_DEVICE void decode(const hk_cache_view &cache, const Rows &, const in_flight &held,
                          const Stage &to) const {
        if (has_e2m1(cache))
            decode_as<true>(HIPKV_DTYPE_NONE, held, to.k);
        else if (cache.code_dtype == HIPKV_FP8_E4M3)
            decode_as<false>(HIPKV_FP8_E4M3, held, to.k);
        else
            decode_as<false>(HIPKV_FP8_E4M3_FNUZ, held, to.k);
    }

    // This reads every cache that is exact in bf16.
    template <typename Stage>
    HK_DEVICE void load_unaligned(const hk_cache_view &cache, int32_t slot, const char * /* row */,
                                  int pass, const Stage &to, step_range steps) const {
        Filler::loop_over_steps(steps, [&](int step) {
            store(Filler::target(to.k, pass, step),
                  slot < 0 ? bytes16{}
                           : encode_16bit(HIPKV_BF16,
                                          load_cache_piece(cache, slot, Filler::column(step))));
        });
    }

  private:
    // A slab's two e8m0 scales, as a pair of bf16.
    static HK_DEVICE uint32_t decode_own_powers(uint32_t word) {
        const int first = 2 * Filler::piece();
        return pick_bytes<2, 3, 6, 7>(bits_as<uint32_t>(decode_e8m0(word, first)),
                                      bits_as<uint32_t>(decode_e8m0(word, first + 1)));
    }

    template <bool IS_E2M1, typename Tile>
    static HK_DEVICE void decode_as(hipkv_dtype fp8_dtype, const in_flight &held, Tile &to) {
        const unsigned place = Filler::piece();
        uint32_t words[PASSES];
        for_each<PASSES>([&](int pass) {
            words[pass] =
                IS_E2M1 ? held.scale_word[pass] : decode_own_powers(held.scale_word[pass]);
        });
        for_each<STEPS, PASSES>([&](int step, int pass) {
            const uint32_t word = wave_shuffle<SLAB_PIECES>(words[pass], Filler::slab(step));
            const bytes8 &codes = held.pieces[pass][step];
            if constexpr (IS_E2M1)
                store(Filler::target(to, pass, step),
                      e2m1_as_bf16(either(place % 2, codes.at[1], codes.at[0]),
                                   decode_e4m3_scale(word >> place / 2 * 8)));
            else
                store(Filler::target(to, pass, step),
                      codec_fp8_pow2<HK_MICROSCALED_WIDTH>::decode(fp8_dtype, codes,
                                                                   word >> place / 4 * 16 << 16));
        });
    }
};

template <uint32_t STORAGE = HK_STORED_MICROSCALED, uint32_t WHEN = 0>
struct codec_microscaled : codec_defaults<HK_MICROSCALED_WIDTH> {
    static constexpr uint32_t STORAGES = STORAGE, CONDITIONS = WHEN;
    static constexpr hipkv_dtype OUT_DTYPE = HIPKV_BF16, MMA_DTYPE = HIPKV_BF16;
    static constexpr bool IS_MICROSCALED = true;
    static constexpr int CODE_WIDTH = HK_MICROSCALED_WIDTH;
    template <typename Filler>
    using loader = microscaled_loader<Filler>;
};

} // namespace hipkv

#endif
