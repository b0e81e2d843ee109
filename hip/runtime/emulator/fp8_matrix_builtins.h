// The matrix instructions on fp8: those of matrix_builtins.h, with 8 or 32 codes in each lane.
#ifndef HK_RUNTIME_EMULATOR_FP8_MATRIX_BUILTINS_H
#define HK_RUNTIME_EMULATOR_FP8_MATRIX_BUILTINS_H

#include "matrix_builtins.h"

#if HK_MATRIX == HK_WMMA_GFX12
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a, b, c)                              \
    emulator::multiply_add<emulator::fp8_factors, emulator::rdna4_fp8_layout>(a, b, c)
#elif HK_FP8 != HK_NO_FP8
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, ...)                                   \
    emulator::multiply_add<emulator::fp8_factors, emulator::cdna_layout<32>>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(a, b, c, ...)                                   \
    emulator::multiply_add<emulator::fp8_factors, emulator::cdna_layout<32>,                       \
                           emulator::bf8_factors>(a, b, c)
#endif
#if HK_MATRIX == HK_MFMA_K32
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, c, ...)                             \
    emulator::multiply_add_deep<__VA_ARGS__>(a, b, c)
#endif

namespace emulator {

struct rdna4_fp8_layout : rdna4_layout {
    HK_UNSANITIZED static int k_of(int group, int element) { return ELEMENTS * group + element; }
};

// Format 0 is e4m3, and 1 is e5m2.
template <int A_FORMAT, int B_FORMAT, int... SCALES, typename Operand, typename Sums>
Sums multiply_add_deep(const Operand &a, const Operand &b, Sums sums) {
    static_assert((A_FORMAT | ... | SCALES) == 0 && B_FORMAT < 2, "the rest is not emulated");
    if constexpr (B_FORMAT == 1)
        return multiply_add<fp8_factors, cdna_layout<128>, bf8_factors>(a, b, sums);
    else
        return multiply_add<fp8_factors, cdna_layout<128>>(a, b, sums);
}

} // namespace emulator

#endif
