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
