// The codec of scales: where a cache keeps them, how they are stored, and how a writer makes them.
//
// The columns that share a scale are a group. Scales are read in aligned words of four bytes,
// whatever their type, so that a reader has one kind of load.
#ifndef HK_DEVICE_FORMATS_SCALES_H
#define HK_DEVICE_FORMATS_SCALES_H

#include <hipkv/cache.h>

#include "device/pieces.h"

namespace hipkv {

constexpr uint32_t FLOAT_EXPONENT_BITS = 0x7F800000;

HK_DEVICE int scale_group_of(const hk_cache_view &cache, int column) {
    return column >> cache.log2_group_width;
}

HK_DEVICE int scale_word_offset(const hk_cache_view &cache, int group) {
    return cache.scale_type == HK_SCALE_E8M0 ? group & ~3 : 4 * group;
}

// The word that holds the scale of a row's group.
HK_DEVICE char *scale_word_at(const hk_cache_view &cache, int32_t slot, int group) {
    return cache.scales + hipkv_row_offset(cache.scale_rows, slot) +
           scale_word_offset(cache, group);
}

// Loading is apart from decoding, so that other work can hide it.
HK_DEVICE uint32_t load_scale_word(const hk_cache_view &cache, int32_t slot, int group) {
    if (cache.scale_type == HK_SCALE_NONE)
        return bits_as<uint32_t>(1.0F);
    return load_anywhere<uint32_t>(scale_word_at(cache, slot, group), cache.is_aligned);
}

HK_DEVICE float decode_e8m0(uint32_t word, int group) {
    const uint32_t exponent = word >> group % 4 * 8 & 0xFF;
    // The top mantissa bit turns 0 into 2^-127, and 255 into NaN.
    return bits_as<float>(exponent << 23 | (exponent == 0 || exponent == 255 ? 1U << 22 : 0));
}

HK_DEVICE float decode_scale(const hk_cache_view &cache, uint32_t word, int group) {
    return either(cache.scale_type == HK_SCALE_E8M0, decode_e8m0(word, group),
                  bits_as<float>(word));
}

// The one scale of a plain cache, or 1.
HK_DEVICE float load_tensor_scale(const hk_cache_view &cache) {
    return cache.scale_type == HK_SCALE_TENSOR ? load<float>(cache.scales) : 1;
}

HK_DEVICE void store_fp32_scale(char *to, bool is_aligned, float scale) {
    store_elements<uint8_t>(to, 1, is_aligned, bits_as<packet<uint32_t, 1>>(scale));
}

// For a format with scales of its own. An e8m0 scale must be a normal power of two, or zero.
HK_DEVICE void store_scale(const hk_cache_view &cache, int32_t slot, int group, float scale) {
    char *scales = scale_word_at(cache, slot, 0);
    if (cache.scale_type == HK_SCALE_E8M0)
        store(scales + group, (uint8_t)(bits_as<uint32_t>(scale) >> 23));
    else
        store_fp32_scale(scales + 4 * group, cache.is_aligned, scale);
}

// A scale, prepared so that many values share one division. `unit` is a signed power of two that
// both the scale and the values are multiplied by, so that no remainder underflows.
struct scale_divisor {
    float unit, scale, reciprocal;
};

HK_DEVICE scale_divisor divisor_of_scale(float scale) {
    const float size = __builtin_fabsf(scale);
    const float unit = size < 0x1p-40F ? 0x1p80F : size > 0x1p40F ? 0x1p-80F : 1;
    return {bits_as<int32_t>(scale) < 0 ? -unit : unit, size * unit, 1 / (size * unit)};
}

// The product with the reciprocal can be an ulp off, which matters at a tie; one step on its exact
// remainder mends that. NaN where the product is not finite.
HK_DEVICE float divide_exactly(float value, const scale_divisor &divisor) {
    const float rough = value * divisor.reciprocal;
    const float excess = fused_multiply_add(rough, divisor.scale, -value);
    return fused_multiply_add(-excess, divisor.reciprocal, rough);
}

// value / scale, as an fp32 division gives it. Here and below, a sum finds the rare pieces that
// need care: additions cost less than comparisons.
HK_DEVICE piece divide_by_scale(const piece &values, const scale_divisor &divisor) {
    piece quotients;
    float sum = -0.0F;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++) {
        quotients.at[i] = divide_exactly(values.at[i], divisor);
        sum += quotients.at[i];
    }
    if (__builtin_expect(sum != sum || divisor.unit != 1, 0)) {
        UNROLL
        for (int i = 0; i < PIECE_WIDTH; i++) {
            const float value = values.at[i] * divisor.unit, exact = divide_exactly(value, divisor);
            quotients.at[i] = exact == exact ? exact : value * divisor.reciprocal;
        }
    }
    return quotients;
}

// NaN and infinities are left out, so that they do not spoil the rest of their group. The maximum
// alone cannot find them all: that of a signalling NaN and a number loses the number.
HK_DEVICE float largest_finite_magnitude(const piece &values) {
    float largest = 0, sum = -0.0F;
    UNROLL
    for (const float value : values.at) {
        largest = float_max(largest, __builtin_fabsf(value));
        sum += value;
    }
    if (__builtin_expect(__builtin_fabsf(sum) < FLOAT_INFINITY, 1))
        return largest;
    largest = 0;
    UNROLL
    for (const float value : values.at)
        if (__builtin_fabsf(value) < FLOAT_INFINITY)
            largest = float_max(largest, __builtin_fabsf(value));
    return largest;
}

// Rounds the magnitude up, and keeps the sign.
HK_DEVICE float next_power_of_two(float scale) {
    return bits_as<float>((bits_as<uint32_t>(scale) + 0x7FFFFF) & 0xFF800000);
}

// The formula comes from hk_check_scaling, so the scale is a normal number.
HK_DEVICE float make_scale(const hipkv_scaling &scaling, float amax) {
    const float scale =
        float_max(float_max(amax, scaling.least_amax) / scaling.divisor, scaling.least_scale);
    return scaling.is_power_of_two ? next_power_of_two(scale) : scale;
}

// By a scale that make_scale gave. A power of two has an exact reciprocal.
template <int COUNT>
HK_DEVICE void divide_by_own_scale(const hipkv_scaling &scaling, float scale,
                                   piece (&values)[COUNT]) {
    if (scaling.is_power_of_two) {
        const float reciprocal = 1 / scale;
        for_each<COUNT, PIECE_WIDTH>([&](int i, int c) { values[i].at[c] *= reciprocal; });
    } else {
        const scale_divisor divisor = divisor_of_scale(scale);
        UNROLL
        for (piece &some : values)
            some = divide_by_scale(some, divisor);
    }
}

} // namespace hipkv

#endif
