// The values of the number formats that the emulated instructions read.
#ifndef HK_RUNTIME_EMULATOR_NUMBERS_H
#define HK_RUNTIME_EMULATOR_NUMBERS_H

#include <stdint.h>

#include "target/compiled.h"

namespace emulator {

template <int COUNT>
struct float_vector {
    typedef float type __attribute__((vector_size(4 * COUNT)));
};
template <int COUNT>
using floats = typename float_vector<COUNT>::type;

inline float bf16_value(uint16_t bits) {
    return __builtin_bit_cast(float, (uint32_t)bits << 16);
}

inline float fp16_value(uint16_t bits) {
    const uint32_t sign = (bits & 0x8000U) << 16, magnitude = (bits & 0x7FFFU) << 13;
    if (magnitude >= 0x7C00U << 13)
        return __builtin_bit_cast(float, sign | magnitude | 0x7F800000U);
    return __builtin_bit_cast(float, sign | magnitude) * 0x1p112F;
}

// e4m3: FNUZ on gfx942, OCP on later chips.
inline float native_fp8_value(uint32_t code) {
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

// The nearest code, and the even one of two. There is no saturation: overflow gives NaN.
inline uint32_t native_fp8_code(float value) {
#if HK_FP8 == HK_FNUZ
    const uint32_t largest = 0x7F, nan = 0x80, negative_zero = 0;
#else
    const uint32_t largest = 0x7E, nan = 0xFF, negative_zero = 0x80;
#endif
    const float size = __builtin_fabsf(value);
    if (!(size <= native_fp8_value(largest)))
        return nan;
    uint32_t code = 0;
    for (uint32_t step = 64; step; step /= 2)
        if (code + step < largest && native_fp8_value(code + step) <= size)
            code += step;
    const float middle = (native_fp8_value(code) + native_fp8_value(code + 1)) / 2;
    code += size > middle || (size == middle && code % 2);
    return !__builtin_signbit(value) ? code : code ? code | 0x80 : negative_zero;
}

} // namespace emulator

#endif
