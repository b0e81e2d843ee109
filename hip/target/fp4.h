// What the chips offer for e2m1 codes, of which a word has eight.
#ifndef HK_TARGET_FP4_H
#define HK_TARGET_FP4_H

#include "target/matrix.h"

#ifdef HK_EMULATOR
#include "fp4_matrix_builtins.h"
#endif

namespace hipkv {

// For four of the codes: the table's byte for each one's magnitude, and a byte whose top bit is its
// sign. The two halves have all eight, in an order that is the vendor's own.
#ifdef __NVCC__
HK_DEVICE uint32_t look_up_magnitudes(bytes8 table, uint32_t codes, int half) {
    return __byte_perm(table.at[0], table.at[1], (codes & 0x77777777) >> 16 * half);
}

HK_DEVICE uint32_t sign_bytes(uint32_t codes, int half) {
    return half ? pick_bytes<2, 6, 3, 7>(codes << 4, codes)
                : pick_bytes<0, 4, 1, 5>(codes << 4, codes);
}
#else
HK_DEVICE uint32_t look_up_magnitudes(bytes8 table, uint32_t codes, int half) {
    return __builtin_amdgcn_perm(table.at[1], table.at[0], codes >> 4 * half & 0x07070707);
}

HK_DEVICE uint32_t sign_bytes(uint32_t codes, int half) {
    return half ? codes : codes << 4;
}
#endif

namespace matrix {

constexpr bool HAS_MXFP4 = HK_MATRIX == HK_MFMA_K32;

// A depth of 128. A lane has 32 codes of its row, and the e8m0 scale of those.
#if HK_MATRIX == HK_MFMA_K32
HK_DEVICE void multiply_add_mxfp4(accumulator &total, const left &a, uint32_t a_scale,
                                  const right &b, uint32_t b_scale) {
    constexpr int E2M1 = 4;
    total = bits_as<accumulator>(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        as_vector<int>(packet<left, 2>{{a, {}}}), as_vector<int>(packet<right, 2>{{b, {}}}),
        as_vector<float>(total), E2M1, E2M1, 0, (int)a_scale, 0, (int)b_scale));
}
#else
template <typename Sums, typename Operand>
__device__ void multiply_add_mxfp4(Sums &, const Operand &, uint32_t, const Operand &, uint32_t);
#endif

} // namespace matrix
} // namespace hipkv

#endif
