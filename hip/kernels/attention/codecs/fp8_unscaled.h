// fp8 rows whose codes become bf16, in which they are exact. The loop applies the scales to S and
// P.
#ifndef HK_KERNELS_ATTENTION_CODECS_FP8_UNSCALED_H
#define HK_KERNELS_ATTENTION_CODECS_FP8_UNSCALED_H

#include "kernels/attention/codecs/codec.h"

namespace hipkv {

template <int KEY_WIDTH, uint32_t STORAGE = HK_STORED_FP8>
struct codec_fp8_unscaled : codec_defaults<KEY_WIDTH> {
    static constexpr uint32_t STORAGES = STORAGE;
    static constexpr hipkv_dtype OUT_DTYPE = HIPKV_BF16, MMA_DTYPE = HIPKV_BF16;
    static constexpr bool HAS_GROUP_SCALES = STORAGE == HK_STORED_FP8_FP32_PER_128;
    static constexpr int CODE_WIDTH = KEY_WIDTH - (HAS_GROUP_SCALES ? SLAB_WIDTH : 0);

    template <int KEYS>
    struct alignas(16) scales {
        float of_group[HAS_GROUP_SCALES ? 4 : 1][KEYS];
        // 0 for a scale that would make weights underflow.
        float reciprocals[HAS_GROUP_SCALES ? 4 : 1][KEYS];

        HK_DEVICE void set(int group, int key, float scale) {
            of_group[group][key] = scale;
            reciprocals[group][key] =
                either(__builtin_fabsf(scale) > 0x1p-94F, fast_reciprocal(scale), 0.0F);
        }
    };

    // What the decoded codes must be multiplied by.
    static HK_DEVICE float scale_of(const hk_cache_view &cache, float stored) {
        return stored * fp8_as_bf16_divisor(cache.code_dtype);
    }

    static HK_DEVICE bytes16 decode(hipkv_dtype fp8_dtype, const bytes8 &codes,
                                    uint32_t /* multiplier */) {
        return fp8_as_bf16(fp8_dtype, codes);
    }
};

} // namespace hipkv

#endif
