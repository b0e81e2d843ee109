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
    // __byte_perm would mask each half again.
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(bytes)
        : "r"(table.at[0]), "r"(table.at[1]), "r"((codes & 0x77777777) >> 16 * half));
    return bytes;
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

#if HK_HAS(HK_WIDENS_FP8)
// clang 20 swaps the instruction's selectors of bytes 1 and 2, so those bytes
// come from the ends of a rotated word.
HK_DEVICE packet<packet<float, 4>, 2> decode_native_e2m1(uint32_t codes) {
    const uint32_t rotated = codes << 16 | codes >> 16;
    const auto first = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1.0F, 0);
    const auto second = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(rotated, 1.0F, 3);
    const auto third = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(rotated, 1.0F, 0);
    const auto last = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1.0F, 3);
    return {
        {{{first[0], first[1], second[0], second[1]}}, {{third[0], third[1], last[0], last[1]}}}};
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
