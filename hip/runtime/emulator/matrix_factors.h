// What the matrix instructions take their factors for, four at a time.
#ifndef HK_RUNTIME_EMULATOR_MATRIX_FACTORS_H
#define HK_RUNTIME_EMULATOR_MATRIX_FACTORS_H

#include "numbers.h"

namespace emulator {

// gfx90a takes subnormal factors of both types for zero, and RDNA 3 those of bf16.
template <int EXPONENT_BITS, bool IS_FLUSHED>
HK_UNSANITIZED inline ints<4> read_halves(const uint16_t *codes) {
    vector_of<uint16_t, 4>::type narrow;
    __builtin_memcpy(&narrow, codes, sizeof narrow);
    const ints<4> bits = __builtin_convertvector(narrow, ints<4>);
    return IS_FLUSHED ? bits & (((bits & EXPONENT_BITS) != 0) | 0x8000) : bits;
}

struct bf16_factors {
    using code = uint16_t;
    HK_UNSANITIZED static floats<4> values(const code *codes) {
        constexpr bool IS_FLUSHED = HK_HAS(HK_FLUSHES_SUBNORMALS) || HK_MATRIX == HK_WMMA_GFX11;
        return (floats<4>)(read_halves<0x7F80, IS_FLUSHED>(codes) << 16);
    }
};

struct fp16_factors {
    using code = uint16_t;
    HK_UNSANITIZED static floats<4> values(const code *codes) {
        const ints<4> bits = read_halves<0x7C00, HK_HAS(HK_FLUSHES_SUBNORMALS)>(codes);
        const ints<4> moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
        const ints<4> is_special = (bits & 0x7C00) == 0x7C00;
        return (floats<4>)(moved | (is_special & 0x7F800000)) * 0x1p112F;
    }
};

struct fp8_factors {
    using code = uint8_t;
    HK_UNSANITIZED static floats<4> values(const code *codes) {
        const float *table = NATIVE_FP8.values;
        return floats<4>{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
    }
};

struct bf8_factors {
    using code = uint8_t;
    HK_UNSANITIZED static floats<4> values(const code *codes) {
        return floats<4>{native_bf8_value(codes[0]), native_bf8_value(codes[1]),
                         native_bf8_value(codes[2]), native_bf8_value(codes[3])};
    }
};

} // namespace emulator

#endif
