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
    static constexpr int CODE_WIDTH = HAS_GROUP_SCALES ? HK_MAX_VALUE_WIDTH : KEY_WIDTH;

    // Whether weights would underflow.
    static HK_DEVICE bool is_tiny(float scale) { return !(__builtin_fabsf(scale) > 0x1p-94F); }

    template <int KEYS>
    struct alignas(16) scales {
        enum { GROUPS = HAS_GROUP_SCALES ? 4 : 1, HIGH = 0, LOW, IS_TINY, LINES };
        float of_group[GROUPS][KEYS];
        // As two bf16 terms, for a matrix product. A tiny scale has zeros.
        uint16_t reciprocals[GROUPS][LINES][KEYS];

        HK_DEVICE void set(int group, int key, float scale) {
            const float whole = either(is_tiny(scale), 0.0F, fast_reciprocal(scale));
            const uint32_t high = bits_as<uint32_t>(whole) & 0xFFFF0000;
            of_group[group][key] = scale;
            reciprocals[group][HIGH][key] = bits_as<uint32_t>(whole) >> 16;
            reciprocals[group][LOW][key] = bits_as<uint32_t>(whole - bits_as<float>(high)) >> 16;
            reciprocals[group][IS_TINY][key] = is_tiny(scale);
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
