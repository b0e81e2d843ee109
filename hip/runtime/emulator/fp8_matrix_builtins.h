// The matrix instructions on fp8: those of matrix_builtins.h, with 8 or 32 codes in each lane.
#ifndef HK_RUNTIME_EMULATOR_FP8_MATRIX_BUILTINS_H
#define HK_RUNTIME_EMULATOR_FP8_MATRIX_BUILTINS_H

#include "matrix_builtins.h"

#if HK_MATRIX == HK_WMMA_GFX12
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a, b, c)                              \
    emulator::multiply_add_fp8<emulator::rdna4_fp8_layout>(a, b, c)
#elif HK_FP8 != HK_NO_FP8
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, ...)                                   \
    emulator::multiply_add_fp8<emulator::cdna_layout<32>>(a, b, c)
#endif
#if HK_MATRIX == HK_MFMA_K32
// Only e4m3 without scales, which all the other arguments ask for by being 0.
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, c, ...)                             \
    emulator::multiply_add_fp8<emulator::unscaled_layout<__VA_ARGS__>>(a, b, c)
#endif

namespace emulator {

struct rdna4_fp8_layout : rdna4_layout {
    static int k_of(int group, int element) { return ELEMENTS * group + element; }
};

template <int... OPTIONS>
struct unscaled_layout : cdna_layout<128> {
    static_assert((OPTIONS | ...) == 0, "other formats and scales are not emulated");
};

template <typename Layout, typename Operand, typename Sums>
Sums multiply_add_fp8(const Operand &a, const Operand &b, Sums sums) {
    struct bf16_table {
        uint16_t of[256];
        bf16_table() {
            for (uint32_t code = 0; code < 256; code++)
                of[code] = (uint16_t)(__builtin_bit_cast(uint32_t, native_fp8_value(code)) >> 16);
        }
    };
    static thread_local const bf16_table bf16;
    uint16_t wide_a[sizeof a], wide_b[sizeof b];
    for (size_t i = 0; i < sizeof a; i++) {
        wide_a[i] = bf16.of[reinterpret_cast<const uint8_t *>(&a)[i]];
        wide_b[i] = bf16.of[reinterpret_cast<const uint8_t *>(&b)[i]];
    }
    return multiply_add<bf16_value, Layout>(wide_a, wide_b, sums);
}

} // namespace emulator

#endif
