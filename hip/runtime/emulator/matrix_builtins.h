// D = A B + C on 16 by 16 tiles, with each target's lane layout as AMD's matrix instruction
// calculator gives it. A lane holds elements of row lane % 16 of A, and of column lane % 16 of B
// and D. Its group is lane / 16.
#ifndef HK_RUNTIME_EMULATOR_MATRIX_BUILTINS_H
#define HK_RUNTIME_EMULATOR_MATRIX_BUILTINS_H

#include "machine.h"
#include "matrix_sums.h"

#define HK_EMULATE_MATRIX(value, layout, a, b, c)                                                  \
    emulator::multiply_add<emulator::value, emulator::layout>(a, b, c)

#if HK_MATRIX == HK_WMMA_GFX11
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c)                                       \
    HK_EMULATE_MATRIX(bf16_value, rdna3_layout, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c)                                        \
    HK_EMULATE_MATRIX(fp16_value, rdna3_layout, a, b, c)
#elif HK_MATRIX == HK_WMMA_GFX12
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c)                                 \
    HK_EMULATE_MATRIX(bf16_value, rdna4_layout, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)                                  \
    HK_EMULATE_MATRIX(fp16_value, rdna4_layout, a, b, c)
#elif HK_MATRIX == HK_MFMA_K16 || HK_MATRIX == HK_MFMA_K32
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...)                                    \
    HK_EMULATE_MATRIX(bf16_value, cdna_layout<16>, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...)                                        \
    HK_EMULATE_MATRIX(fp16_value, cdna_layout<16>, a, b, c)
#endif
#if HK_MATRIX == HK_MFMA_K32
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, ...)                                      \
    HK_EMULATE_MATRIX(bf16_value, cdna_layout<32>, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, ...)                                       \
    HK_EMULATE_MATRIX(fp16_value, cdna_layout<32>, a, b, c)
#endif

namespace emulator {

template <int K>
struct cdna_layout {
    static constexpr int DEPTH = K, ELEMENTS = K / 4, SUMS = 4;
    static int k_of(int group, int element) { return ELEMENTS * group + element; }
    static int row_of(int group, int sum) { return 4 * group + sum; }
};

struct rdna3_layout {
    static constexpr int DEPTH = 16, ELEMENTS = 16, SUMS = 8;
    static int k_of(int, int element) { return element; }
    static int row_of(int group, int sum) { return 2 * sum + group; }
};

struct rdna4_layout {
    static constexpr int DEPTH = 16, ELEMENTS = 8, SUMS = 8;
    static int k_of(int group, int element) { return element / 4 * 8 + 4 * group + element % 4; }
    static int row_of(int group, int sum) { return 8 * group + sum; }
};

template <typename Layout>
struct matrix_operands {
    uint16_t a[Layout::ELEMENTS], b[Layout::ELEMENTS];
    float sums[Layout::SUMS];
};

// Not sanitised: it touches only its own arrays, and is most of the emulator's time.
template <float (*VALUE)(uint16_t), typename Layout>
HK_UNSANITIZED void multiply_wave(void *const *lanes) {
    constexpr bool IS_DUPLICATED = Layout::ELEMENTS == Layout::DEPTH;
    float a[16][Layout::DEPTH], b[Layout::DEPTH][16], d[16][16];
    for (int i = 0; i < EMULATED_WAVE_SIZE; i++) {
        const auto &lane = *static_cast<matrix_operands<Layout> *>(lanes[i]);
        // RDNA 3 leaves the result undefined unless both halves of the wave hold the same.
        const bool is_undefined =
            IS_DUPLICATED && __builtin_memcmp(&lane, lanes[i % 16], sizeof lane.a * 2) != 0;
        for (int e = 0; e < Layout::ELEMENTS; e++) {
            const int k = Layout::k_of(i / 16, e);
            a[i % 16][k] = is_undefined ? __builtin_nanf("") : factor_value<VALUE>(lane.a[e]);
            b[k][i % 16] = factor_value<VALUE>(lane.b[e]);
        }
        for (int s = 0; s < Layout::SUMS; s++)
            d[Layout::row_of(i / 16, s)][i % 16] = lane.sums[s];
    }
    add_products(d, a, b);
    for (int i = 0; i < EMULATED_WAVE_SIZE; i++)
        for (int s = 0; s < Layout::SUMS; s++)
            static_cast<matrix_operands<Layout> *>(lanes[i])->sums[s] =
                d[Layout::row_of(i / 16, s)][i % 16];
}

template <float (*VALUE)(uint16_t), typename Layout, typename Operand, typename Sums>
Sums multiply_add(const Operand &a, const Operand &b, Sums sums) {
    matrix_operands<Layout> mine;
    static_assert(sizeof a == sizeof mine.a && sizeof sums == sizeof mine.sums);
    __builtin_memcpy(mine.a, &a, sizeof a);
    __builtin_memcpy(mine.b, &b, sizeof b);
    __builtin_memcpy(mine.sums, &sums, sizeof sums);
    hipkv_emulator_wave_operation(multiply_wave<VALUE, Layout>, &mine);
    __builtin_memcpy(&sums, mine.sums, sizeof sums);
    return sums;
}

} // namespace emulator

#endif
