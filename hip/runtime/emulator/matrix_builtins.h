// D = A B + C on 16 by 16 tiles, with each target's lane layout as AMD's matrix instruction
// calculator gives it. A lane holds elements of row lane % 16 of A, and of column lane % 16 of B
// and D. Its group is lane / 16.
#ifndef HK_RUNTIME_EMULATOR_MATRIX_BUILTINS_H
#define HK_RUNTIME_EMULATOR_MATRIX_BUILTINS_H

#include "machine.h"
#include "matrix_factors.h"
#include "matrix_sums.h"

#define HK_EMULATE_MATRIX(factors, layout, a, b, c)                                                \
    emulator::multiply_add<emulator::factors, emulator::layout>(a, b, c)

#if HK_MATRIX == HK_WMMA_GFX11
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c)                                       \
    HK_EMULATE_MATRIX(bf16_factors, rdna3_layout, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c)                                        \
    HK_EMULATE_MATRIX(fp16_factors, rdna3_layout, a, b, c)
#elif HK_MATRIX == HK_WMMA_GFX12
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c)                                 \
    HK_EMULATE_MATRIX(bf16_factors, rdna4_layout, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)                                  \
    HK_EMULATE_MATRIX(fp16_factors, rdna4_layout, a, b, c)
#elif HK_MATRIX == HK_MFMA_K16 || HK_MATRIX == HK_MFMA_K32
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...)                                    \
    HK_EMULATE_MATRIX(bf16_factors, cdna_layout<16>, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...)                                        \
    HK_EMULATE_MATRIX(fp16_factors, cdna_layout<16>, a, b, c)
#endif
#if HK_MATRIX == HK_MFMA_K32
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, ...)                                      \
    HK_EMULATE_MATRIX(bf16_factors, cdna_layout<32>, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, ...)                                       \
    HK_EMULATE_MATRIX(fp16_factors, cdna_layout<32>, a, b, c)
#endif

namespace emulator {

// In each layout, a lane's elements come in fours that are neighbours in k.
template <int K>
struct cdna_layout {
    static constexpr int DEPTH = K, ELEMENTS = K / 4, SUMS = 4;
    HK_UNSANITIZED static int k_of(int group, int element) { return ELEMENTS * group + element; }
    HK_UNSANITIZED static int row_of(int group, int sum) { return 4 * group + sum; }
};

struct rdna3_layout {
    static constexpr int DEPTH = 16, ELEMENTS = 16, SUMS = 8;
    HK_UNSANITIZED static int k_of(int, int element) { return element; }
    HK_UNSANITIZED static int row_of(int group, int sum) { return 2 * sum + group; }
};

struct rdna4_layout {
    static constexpr int DEPTH = 16, ELEMENTS = 8, SUMS = 8;
    HK_UNSANITIZED static int k_of(int group, int element) {
        return element / 4 * 8 + 4 * group + element % 4;
    }
    HK_UNSANITIZED static int row_of(int group, int sum) { return 8 * group + sum; }
};

template <typename Factors, typename Layout>
struct matrix_operands {
    typename Factors::code a[Layout::ELEMENTS], b[Layout::ELEMENTS];
    float sums[Layout::SUMS];
};

// It works on columns, whose rows are in the order of the lanes' sums.
template <typename Factors, typename Layout, typename RightFactors>
HK_UNSANITIZED void multiply_wave(void *const *lanes) {
    using operands = matrix_operands<Factors, Layout>;
    constexpr int ELEMENTS = Layout::ELEMENTS, SUMS = Layout::SUMS, DEPTH = Layout::DEPTH;
    constexpr int GROUPS = EMULATED_WAVE_SIZE / 16;
    constexpr bool IS_DUPLICATED = ELEMENTS == DEPTH;
    float_run a[DEPTH][RUNS];
    float b[16][DEPTH];
    for (int place = 0; place < 16; place++) {
        const int i = Layout::row_of(place / SUMS, place % SUMS);
        for (int group = IS_DUPLICATED; group < GROUPS; group++) {
            const operands &lane = *static_cast<operands *>(lanes[16 * group + i]);
            // RDNA 3 leaves the result undefined unless both halves of the wave hold the same.
            const bool is_undefined =
                IS_DUPLICATED && __builtin_memcmp(&lane, lanes[i], 2 * sizeof lane.a) != 0;
#pragma GCC unroll 8
            for (int first = 0; first < ELEMENTS; first += 4) {
                const int k = Layout::k_of(group, first);
                const floats<4> of_a = Factors::values(lane.a + first);
                const floats<4> of_b = RightFactors::values(lane.b + first);
#pragma GCC unroll 4
                for (int e = 0; e < 4; e++)
                    reinterpret_cast<float *>(a[k + e])[place] =
                        is_undefined ? __builtin_nanf("") : of_a[e];
                __builtin_memcpy(&b[i][k], &of_b, sizeof of_b);
            }
        }
    }
    for (int column = 0; column < 16; column++) {
        float_run d[RUNS];
        auto *parts = reinterpret_cast<float (*)[SUMS]>(d);
        for (int group = 0; group < GROUPS; group++)
            __builtin_memcpy(parts[group],
                             static_cast<operands *>(lanes[16 * group + column])->sums,
                             sizeof *parts);
        add_products(d, a, b[column]);
        for (int group = 0; group < GROUPS; group++)
            __builtin_memcpy(static_cast<operands *>(lanes[16 * group + column])->sums,
                             parts[group], sizeof *parts);
    }
}

template <typename Factors, typename Layout, typename RightFactors = Factors, typename Operand,
          typename Sums>
Sums multiply_add(const Operand &a, const Operand &b, Sums sums) {
    matrix_operands<Factors, Layout> mine;
    static_assert(sizeof a == sizeof mine.a && sizeof sums == sizeof mine.sums);
    __builtin_memcpy(mine.a, &a, sizeof a);
    __builtin_memcpy(mine.b, &b, sizeof b);
    __builtin_memcpy(mine.sums, &sums, sizeof sums);
    hipkv_emulator_wave_operation(multiply_wave<Factors, Layout, RightFactors>, &mine);
    __builtin_memcpy(&sums, mine.sums, sizeof sums);
    return sums;
}

} // namespace emulator

#endif
