// Adds e2m1 with scales to the forms of gfx950's deep matrix instruction.
#ifndef HK_RUNTIME_EMULATOR_FP4_MATRIX_BUILTINS_H
#define HK_RUNTIME_EMULATOR_FP4_MATRIX_BUILTINS_H

#include "fp8_matrix_builtins.h"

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
    const float scale = e8m0_value(scales >> 8 * SCALE_BYTE);
    decoded_factors decoded;
    for (int i = 0; i < 32; i++)
        decoded.at[i] = e2m1_value((uint32_t)words[i / 8] >> i % 8 * 4) * scale;
    return decoded;
}

#if HK_MATRIX == HK_MFMA_K32
template <int A_FORMAT, int B_FORMAT, int A_BYTE, int B_BYTE, typename Operand, typename Sums>
Sums multiply_add_deep(Operand a, Operand b, Sums c, [[maybe_unused]] uint32_t a_scale,
                       [[maybe_unused]] uint32_t b_scale) {
    if constexpr (A_FORMAT == 4)
        return multiply_add<decoded_factors, cdna_layout<128>>(
            decode_scaled<A_FORMAT, A_BYTE>(a, a_scale),
            decode_scaled<B_FORMAT, B_BYTE>(b, b_scale), c);
    else
        return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, c, A_FORMAT, B_FORMAT, A_BYTE,
                                                                0, B_BYTE, 0);
}

#undef __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, c, a_format, b_format, a_byte,      \
                                                         a_scale, b_byte, b_scale)                 \
    emulator::multiply_add_deep<a_format, b_format, a_byte, b_byte>(a, b, c, a_scale, b_scale)
#endif

} // namespace emulator

#endif
