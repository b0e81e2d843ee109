// fp8 rows whose scales are powers of two. Code times scale is then exact in bf16.
#ifndef HK_KERNELS_ATTENTION_CODECS_FP8_POW2_H
#define HK_KERNELS_ATTENTION_CODECS_FP8_POW2_H

#include "kernels/attention/codecs/fp8_loader.h"

namespace hipkv {

template <int KEY_WIDTH>
struct codec_fp8_pow2 : codec_defaults<KEY_WIDTH> {
    static constexpr uint32_t STORAGES = HK_STORED_FP8_E8M0_PER_64;
    static constexpr hipkv_dtype OUT_DTYPE = HIPKV_BF16, MMA_DTYPE = HIPKV_BF16;
    static constexpr int CODE_WIDTH = KEY_WIDTH - SLAB_WIDTH;
    template <typename Filler>
    using loader = fp8_loader<Filler, codec_fp8_pow2>;

    // A multiplier is the scale itself.
    template <typename Filler, int ROWS, typename Scales>
    static HK_DEVICE packet<uint32_t, ROWS>
    multipliers(const hk_cache_view &, const uint32_t *scale_words, const tail_piece *, Scales &,
                int /* pass */) {
        packet<uint32_t, ROWS> bits;
        for_each<ROWS>([&](int i) {
            bits.at[i] = bits_as<uint32_t>(decode_e8m0(scale_words[i], Filler::piece()));
        });
        return bits;
    }

    static HK_DEVICE bytes16 decode(hipkv_dtype fp8_dtype, const bytes8 &codes,
                                    uint32_t multiplier) {
        const float scale = bits_as<float>(multiplier) * fp8_as_bf16_divisor(fp8_dtype);
#ifdef __NVCC__
        return scale_bf16(fp8_as_bf16(fp8_dtype, codes), scale);
#else
        return fp8_as_bf16(fp8_dtype, codes, scale);
#endif
    }

    static HK_DEVICE bytes16 decode_tail(const tail_piece &tail, uint32_t /* multiplier */) {
        return bits_as<bytes16>(tail);
    }
};

} // namespace hipkv

#endif
