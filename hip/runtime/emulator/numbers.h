// The values of the number formats that the emulated instructions read.
#ifndef HK_RUNTIME_EMULATOR_NUMBERS_H
#define HK_RUNTIME_EMULATOR_NUMBERS_H

#include <stdint.h>

#include "target/compiled.h"

// For a matrix instruction's sums, which touch only their own arrays, and take much of the time.
#define HK_UNSANITIZED __attribute__((no_sanitize("address", "undefined")))

namespace emulator {

template <typename T, int COUNT>
struct vector_of {
    typedef T type __attribute__((vector_size(sizeof(T) * COUNT)));
};
template <int COUNT>
using floats = typename vector_of<float, COUNT>::type;
template <int COUNT>
using ints = typename vector_of<int32_t, COUNT>::type;

// e4m3: FNUZ on gfx942, OCP on later chips.
constexpr float work_out_fp8_value(uint32_t code) {
#if HK_FP8 == HK_FNUZ
    const bool is_nan = code == 0x80;
    const float unit = 0x1p-10F;
#else
    const bool is_nan = (code & 0x7F) == 0x7F;
    const float unit = 0x1p-9F;
#endif
    const uint32_t exponent = code >> 3 & 15, mantissa = code & 7;
    const float magnitude = unit * (float)(exponent ? (8 + mantissa) << (exponent - 1) : mantissa);
    return is_nan ? __builtin_nanf("") : code & 0x80 ? -magnitude : magnitude;
}

struct fp8_table {
    float values[256] = {};
    constexpr fp8_table() {
        for (uint32_t code = 0; code < 256; code++)
            values[code] = work_out_fp8_value(code);
    }
};
inline constexpr fp8_table NATIVE_FP8;

inline float native_fp8_value(uint32_t code) {
    return NATIVE_FP8.values[code];
}

// The nearest code, and the even one of two. There is no saturation: overflow gives NaN.
inline uint32_t nearest_code(float value, float (*value_of)(uint32_t), uint32_t largest,
                             uint32_t nan) {
    const float size = __builtin_fabsf(value);
    if (!(size <= value_of(largest)))
        return nan;
    uint32_t code = 0;
    for (uint32_t step = 64; step; step /= 2)
        if (code + step < largest && value_of(code + step) <= size)
            code += step;
    const float middle = (value_of(code) + value_of(code + 1)) / 2;
    code += size > middle || (size == middle && code % 2);
    return __builtin_signbit(value) && (code || HK_FP8 != HK_FNUZ) ? code | 0x80 : code;
}

inline uint32_t native_fp8_code(float value) {
    return HK_FP8 == HK_FNUZ ? nearest_code(value, native_fp8_value, 0x7F, 0x80)
                             : nearest_code(value, native_fp8_value, 0x7E, 0xFF);
}

// e5m2, likewise. OCP's is the high byte of an fp16.
inline float native_bf8_value(uint32_t code) {
    const float as_ocp = (float)__builtin_bit_cast(_Float16, (uint16_t)(code << 8));
#if HK_FP8 == HK_FNUZ
    const bool is_highest = (code & 0x7C) == 0x7C;
    return code == 0x80 ? __builtin_nanf("")
           : is_highest ? (float)__builtin_bit_cast(_Float16, (uint16_t)((code - 4) << 8))
                        : as_ocp / 2;
#else
    return as_ocp;
#endif
}

inline uint32_t native_bf8_code(float value) {
    return HK_FP8 == HK_FNUZ ? nearest_code(value, native_bf8_value, 0x7F, 0x80)
                             : nearest_code(value, native_bf8_value, 0x7B, 0x7F);
}

} // namespace emulator

#endif
