/* Number formats, and the helper functions of AMD's pseudocode. */
#ifndef HK_SIMULATOR_NUMBERS_H
#define HK_SIMULATOR_NUMBERS_H

#include <float.h>
#include <math.h>

#include "machine.h"

#define AS(To, From, value)                                                                        \
    (((union {                                                                                     \
         From from;                                                                                \
         To to;                                                                                    \
     }){.from = (value)})                                                                          \
         .to)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) >= (b) ? (a) : (b))

static inline uint32_t f32_bits(float x) {
    return AS(uint32_t, float, x);
}

static inline float f32_value(uint32_t bits) {
    return AS(float, uint32_t, bits);
}

static inline uint32_t f16_bits(float x) {
    return AS(uint16_t, _Float16, (_Float16)x);
}

/* By its fields, since the compiler converts a _Float16 one lane at a time. NaNs become quiet. */
static inline float f16_value(uint32_t bits) {
    const uint32_t power = bits >> 10 & 31, fraction = bits & 0x3FF;
    const uint32_t special = 0xFFU << 23 | fraction << 13 | (uint32_t)(fraction != 0) << 22;
    const uint32_t size = power == 0    ? f32_bits((float)(int)fraction * 0x1p-24F)
                          : power == 31 ? special
                                        : (power + 127 - 15) << 23 | fraction << 13;
    return f32_value((bits & 0x8000) << 16 | size);
}

static inline float bf16_value(uint32_t bits) {
    return f32_value(bits << 16);
}

static inline int exponent(float x) {
    return (int)(f32_bits(x) >> 23 & 0xFF);
}

static inline float flushed(float x) {
    return exponent(x) ? x : copysignf(0, x);
}

static inline float quieted(float x) {
    return f32_value(f32_bits(x) | 1U << 22);
}

static inline bool is_signalling(float x) {
    return isnan(x) && !(f32_bits(x) >> 22 & 1);
}

/* To the nearest number of `digits` binary digits, or multiple of 2^least; ties go to even. */
static inline double rounded(float x, int digits, int least) {
    const int unit = MAX(exponent(x) - 126 - digits, least);
    return ldexp(nearbyint(ldexp(x, -unit)), unit);
}

static inline uint32_t bf16_bits(float x) {
    return f32_bits(isnan(x) ? quieted(x) : (float)rounded(x, 8, -133)) >> 16;
}

/* Rounded towards zero. */
static inline uint32_t truncated_f16_bits(float x) {
    const int unit = MAX(exponent(x) - 126 - 11, -24);
    const double size = MIN(ldexp(trunc(ldexp(fabsf(x), -unit)), unit), 65504);
    return f16_bits(isfinite(x) ? copysignf((float)size, x) : x);
}

/* e4m3, in the chip's encoding. */
static inline float fp8_value(uint32_t bits) {
    const bool is_fnuz = simulated_chip()->is_fp8_fnuz;
    const int code = (int)(bits & 0xFF), power = code >> 3 & 15, fraction = code & 7;
    const int nan_bits = is_fnuz ? 0xFF : 0x7F, nan_code = is_fnuz ? 0x80 : 0x7F;
    const float size = (float)((power ? 8 + fraction : fraction) << (MAX(power, 1) - 1));
    const float value = (code & 0x80 ? -size : size) * (is_fnuz ? 0x1p-10F : 0x1p-9F);
    return (code & nan_bits) == nan_code ? NAN : value;
}

static inline float e8m0_value(uint32_t code) {
    return (code & 0xFF) == 0xFF ? NAN : ldexpf(1, (int)(code & 0xFF) - 127);
}

static inline float e2m1_value(uint32_t code) {
    static const float magnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

/* Only a scale's exponent counts. */
static inline uint32_t scaled_fp8_as_bf16(uint32_t code, uint32_t scale) {
    return bf16_bits(fp8_value(code) * e8m0_value(scale >> 23));
}

static inline uint64_t scaled_e2m1_as_f32(uint32_t code, uint32_t scale) {
    return f32_bits(e2m1_value(code) * e8m0_value(scale >> 23));
}

/* Overflow gives NaN: kernels run with FP16_OVFL off. */
static inline uint32_t fp8_bits(float x) {
    const bool is_fnuz = simulated_chip()->is_fp8_fnuz;
    const int least = is_fnuz ? -10 : -9;
    const double size = rounded(fabsf(x), 4, least);
    const uint32_t sign = signbit(x) && !(is_fnuz && size == 0) ? 0x80 : 0;
    if (!(size <= (is_fnuz ? 240 : 448)))
        return is_fnuz ? 0x80 : sign | 0x7F;
    uint32_t units = (uint32_t)ldexp(size, -least), code = 0;
    for (; units >= 16; units /= 2)
        code += 8;
    return sign | (code + units);
}

/* e5m2, in the chip's encoding. OCP's is the high byte of an fp16. */
static inline float bf8_value(uint32_t bits) {
    if (!simulated_chip()->is_fp8_fnuz)
        return f16_value((bits & 0xFF) << 8);
    const int code = (int)(bits & 0xFF), power = code >> 2 & 31, fraction = code & 3;
    const float size = ldexpf((float)(power ? 4 + fraction : fraction), MAX(power, 1) - 18);
    return code == 0x80 ? NAN : code & 0x80 ? -size : size;
}

/* Overflow gives NaN in FNUZ, and infinity in OCP. */
static inline uint32_t bf8_bits(float x) {
    if (!simulated_chip()->is_fp8_fnuz)
        return f16_bits(isfinite(x) ? (float)rounded(x, 3, -16) : x) >> 8;
    const double size = rounded(fabsf(x), 3, -17);
    if (!(size <= 57344))
        return 0x80;
    uint64_t units = (uint64_t)ldexp(size, 17), code = 0;
    for (; units >= 8; units /= 2)
        code += 4;
    return (x < 0 && size > 0 ? 0x80 : 0) | (uint32_t)(code + units);
}

/* v_max_f32 and v_min_f32 in IEEE mode. */
static inline float extreme(bool is_max, float a, float b) {
    if (is_signalling(a) || is_signalling(b))
        return quieted(is_signalling(a) ? a : b);
    if (isnan(a) || isnan(b))
        return isnan(a) ? b : a;
    const bool is_a_less = a == b ? signbit(a) != 0 : a < b;
    return is_a_less == is_max ? b : a;
}
#define MAXF(a, b) extreme(true, a, b)
#define MINF(a, b) extreme(false, a, b)

static inline float median(float a, float b, float c) {
    if (isnan(a) || isnan(b) || isnan(c))
        return MINF(MINF(a, b), c);
    const float top = MAXF(MAXF(a, b), c);
    return top == a ? MAXF(b, c) : top == b ? MAXF(a, c) : MAXF(a, b);
}

/* The bit of v_cmp_class's mask that stands for x. */
static inline int class_of(float x) {
    if (isnan(x))
        return !is_signalling(x);
    const int rank = isinf(x) ? 3 : exponent(x) ? 2 : x != 0;
    return signbit(x) ? 5 - rank : 6 + rank;
}

static inline int64_t saturated(float x, double least, double most) {
    return isnan(x) ? 0 : (int64_t)MIN(MAX((double)x, least), most);
}

/* The next three make an IEEE division. Two factors in the manual cannot do so, and differ here:
 * it enlarges a denominator whose reciprocal is subnormal, and undoes 2^64 with 2^32. */
static inline float div_scale(float x, float denominator, float numerator, uint32_t *is_scaled) {
    const bool is_huge = fabsf(denominator) > 0x1p126F;
    const bool is_tiny_quotient = fabs((double)numerator / denominator) < FLT_MIN;
    if (numerator == 0 || denominator == 0)
        return NAN;
    if (exponent(numerator) - exponent(denominator) >= 96) {
        *is_scaled = 1;
        return x == denominator ? x * 0x1p64F : x;
    }
    if (exponent(denominator) == 0)
        return x * 0x1p64F;
    *is_scaled = is_tiny_quotient;
    if (is_huge)
        return x == denominator || !is_tiny_quotient ? x * 0x1p-64F : x;
    if (is_tiny_quotient)
        return x == numerator ? x * 0x1p64F : x;
    return exponent(numerator) <= 23 ? x * 0x1p64F : x;
}

static inline float div_fmas(float a, float b, float c, bool is_scaled) {
    return is_scaled ? (float)ldexp(fma((double)a, b, c), exponent(c) > 127 ? 64 : -64)
                     : fmaf(a, b, c);
}

static inline float div_fixup(float quotient, float denominator, float numerator) {
    if (isnan(numerator) || isnan(denominator))
        return quieted(isnan(numerator) ? numerator : denominator);
    if ((denominator == 0 && numerator == 0) || (isinf(denominator) && isinf(numerator)))
        return f32_value(0xFFC00000);
    const float sign = !signbit(denominator) == !signbit(numerator) ? 1 : -1;
    if (denominator == 0 || isinf(numerator))
        return sign * INFINITY;
    if (isinf(denominator) || numerator == 0 || exponent(numerator) - exponent(denominator) < -150)
        return sign * 0;
    return copysignf(exponent(quotient) == 255 ? INFINITY : quotient, sign);
}

static inline uint64_t low_bits(unsigned count) {
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

static inline int64_t sign_extended(uint64_t bits, unsigned count) {
    return count == 0    ? 0
           : count >= 64 ? (int64_t)bits
                         : (int64_t)(bits << (64 - count)) >> (64 - count);
}

static inline uint32_t reversed(uint32_t bits) {
    uint32_t result = 0;
    for (int i = 0; i < 32; i++)
        result |= (bits >> i & 1) << (31 - i);
    return result;
}

static inline uint32_t permuted_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
    uint32_t result = 0;
#pragma GCC unroll 4
    for (int at = 0; at < 32; at += 8) {
        const uint32_t selector = selectors >> at & 0xFF;
        const uint32_t chosen = (selector & 4 ? high : low) >> 8 * (selector & 3);
        const uint32_t sign = (selector & 2 ? high : low) >> (16 * (selector & 1) + 15) & 1;
        const uint32_t byte = selector < 8    ? chosen
                              : selector < 12 ? -sign
                                              : -(uint32_t)(selector > 12);
        result |= (byte & 0xFF) << at;
    }
    return result;
}

static inline uint32_t by_truth_table(int table, uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result = 0;
    for (int row = 0; row < 8; row++)
        result |= -(uint32_t)(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) &
                  (row & 1 ? c : ~c);
    return result;
}

/* The tables' names for C's types. */
typedef bool bit, none;
typedef uint16_t u16, half;
typedef int16_t i16;
typedef uint32_t u32;
typedef int32_t i32;
typedef uint64_t u64;
typedef int64_t i64;
typedef float f16, f32;

#endif
