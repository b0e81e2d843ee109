// gfx950's deep matrix instruction on e2m1 with scales. Code that follows this header has only
// that form of it.
#ifndef HK_RUNTIME_EMULATOR_FP4_MATRIX_BUILTINS_H
#define HK_RUNTIME_EMULATOR_FP4_MATRIX_BUILTINS_H

#include "fp8_matrix_builtins.h"

#if HK_MATRIX == HK_MFMA_K32
#undef __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, c, a_format, b_format, a_byte,      \
                                                         a_scale, b_byte, b_scale)                 \
    emulator::multiply_add<emulator::decoded_factors, emulator::cdna_layout<128>>(                 \
        emulator::decode_scaled<a_format, a_byte>(a, a_scale),                                     \
        emulator::decode_scaled<b_format, b_byte>(b, b_scale), c)
#endif

namespace emulator {

struct decoded_factors {
    using code = float;
    code at[32];

    HK_UNSANITIZED static floats<4> values(const code *codes) {
        return floats<4>{codes[0], codes[1], codes[2], codes[3]};
    }
};

template <int FORMAT, int SCALE_BYTE, typename Operand>
decoded_factors decode_scaled(const Operand &words, uint32_t scales) {
    static_assert(FORMAT == 4, "the rest is not emulated");
    constexpr float MAGNITUDES[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const int exponent = (int)(scales >> 8 * SCALE_BYTE & 0xFF);
    const float scale = exponent == 0xFF ? __builtin_nanf("") : __builtin_ldexpf(1, exponent - 127);
    decoded_factors decoded;
    for (int i = 0; i < 32; i++) {
        const uint32_t code = (uint32_t)words[i / 8] >> i % 8 * 4;
        decoded.at[i] = MAGNITUDES[code & 7] * (code & 8 ? -scale : scale);
    }
    return decoded;
}

} // namespace emulator

#endif
