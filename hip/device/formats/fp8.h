// From floats to fp8, and the scales for it. Every target gives the same bytes.
#ifndef HK_DEVICE_FORMATS_FP8_H
#define HK_DEVICE_FORMATS_FP8_H

#include <hipkv/cache.h>

#include "device/formats/16bit.h"
#include "params/views.h"

namespace hipkv {

constexpr uint32_t FLOAT_EXPONENT_BITS = 0x7F800000;

// Rounds to nearest even and saturates, infinities too. NaN becomes 0x7F, or 0x80 in FNUZ.
HK_DEVICE uint32_t encode_fp8_code(hipkv_dtype dtype, float value) {
    const bool is_fnuz = dtype == HIPKV_FP8_E4M3_FNUZ, is_e5m2 = dtype == HIPKV_FP8_E5M2;
    const uint32_t dropped_bits = is_e5m2 ? 21 : 20;
    const uint32_t least_normal = bits_as<uint32_t>(is_e5m2   ? 0x1p-14F
                                                    : is_fnuz ? 0x1p-7F
                                                              : 0x1p-6F);
    const float size = float_min(__builtin_fabsf(value), is_e5m2   ? 57344.0F
                                                         : is_fnuz ? 240.0F
                                                                   : 448.0F);
    const uint32_t binade = greater(bits_as<uint32_t>(size) & FLOAT_EXPONENT_BITS, least_normal);
    // Adding this power of two rounds the significand, and leaves it in the sum's low bits.
    const float sum = size + bits_as<float>(binade + (dropped_bits << 23));
    const uint32_t code = ((binade - least_normal) >> dropped_bits) + (bits_as<uint32_t>(sum) & 31);
    const uint32_t sign = is_fnuz && code == 0 ? 0 : bits_as<uint32_t>(value) >> 24 & 0x80;
    return value == value ? sign | code : is_fnuz ? 0x80 : 0x7F;
}

// With no scale.
HK_DEVICE bytes8 encode_fp8(hipkv_dtype dtype, const piece &values) {
    if constexpr (NATIVE_FP8 != HIPKV_DTYPE_NONE)
        if (dtype == NATIVE_FP8) {
            const float *v = values.at;
            return {{encode_native_fp8({{v[0], v[1], v[2], v[3]}}),
                     encode_native_fp8({{v[4], v[5], v[6], v[7]}})}};
        }
    bytes8 codes = {};
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++)
        codes.at[i / 4] |= encode_fp8_code(dtype, values.at[i]) << i % 4 * 8;
    return codes;
}

// A scale, prepared so that many values share one division. `unit` is a signed power of two that
// both the scale and the values are multiplied by, so that no remainder underflows.
struct fp8_divisor {
    float unit, scale, reciprocal;
};

HK_DEVICE fp8_divisor fp8_divisor_of(float scale) {
    const float size = __builtin_fabsf(scale);
    const float unit = size < 0x1p-40F ? 0x1p80F : size > 0x1p40F ? 0x1p-80F : 1;
    return {bits_as<int32_t>(scale) < 0 ? -unit : unit, size * unit, 1 / (size * unit)};
}

// The product with the reciprocal can be an ulp off, which matters at a tie; one step on its exact
// remainder mends that. NaN where the product is not finite.
HK_DEVICE float divide_exactly(float value, const fp8_divisor &divisor) {
    const float rough = value * divisor.reciprocal;
    const float excess = fused_multiply_add(rough, divisor.scale, -value);
    return fused_multiply_add(-excess, divisor.reciprocal, rough);
}

// The codes of value / scale, as an fp32 division gives them. Here and below, a sum finds the rare
// pieces that need care: additions cost less than comparisons.
HK_DEVICE bytes8 quantize(hipkv_dtype dtype, const piece &values, const fp8_divisor &divisor) {
    piece quotients;
    float sum = -0.0F;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++) {
        quotients.at[i] = divide_exactly(values.at[i], divisor);
        sum += quotients.at[i];
    }
    if (sum != sum || divisor.unit != 1) {
        UNROLL
        for (int i = 0; i < PIECE_WIDTH; i++) {
            const float value = values.at[i] * divisor.unit, exact = divide_exactly(value, divisor);
            quotients.at[i] = exact == exact ? exact : value * divisor.reciprocal;
        }
    }
    return encode_fp8(dtype, quotients);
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
    if (__builtin_fabsf(sum) < FLOAT_INFINITY)
        return largest;
    largest = 0;
    UNROLL
    for (const float value : values.at)
        if (__builtin_fabsf(value) < FLOAT_INFINITY)
            largest = float_max(largest, __builtin_fabsf(value));
    return largest;
}

// The formula comes from hk_check_scaling, so the scale is a normal number.
HK_DEVICE float make_scale(const hipkv_scaling &scaling, float amax) {
    const float scale =
        float_max(float_max(amax, scaling.least_amax) / scaling.divisor, scaling.least_scale);
    if (!scaling.is_power_of_two)
        return scale;
    return bits_as<float>((bits_as<uint32_t>(scale) + 0x7FFFFF) & FLOAT_EXPONENT_BITS);
}

} // namespace hipkv

#endif
