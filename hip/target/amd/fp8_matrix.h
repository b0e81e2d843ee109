// CDNA's products of e4m3 on the left and e5m2 on the right, both in the chip's own encoding. Word
// k of a lane's operand has the depth of the rows that it holds of the k-th accumulator.
#ifndef HK_TARGET_AMD_FP8_MATRIX_H
#define HK_TARGET_AMD_FP8_MATRIX_H

#include "target/amd/half_matrix.h"

namespace hipkv::matrix {

constexpr int MIXED_DEPTH = HK_MATRIX == HK_MFMA_K32 ? 128 : 32;
using mixed_operand = packet<uint32_t, MIXED_DEPTH / 16>;

#if HK_MATRIX == HK_MFMA_K32 || (HK_MATRIX == HK_MFMA_K16 && HK_FP8 != HK_NO_FP8)
HK_DEVICE void multiply_add_mixed(accumulator &total, const mixed_operand &e4m3,
                                  const mixed_operand &e5m2) {
    const auto c = as_vector<float>(total);
#if HK_MATRIX == HK_MFMA_K32
    // The 1 says that the right operand is e5m2.
    total = bits_as<accumulator>(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        as_vector<int>(e4m3), as_vector<int>(e5m2), c, 0, 1, 0, 0, 0, 0));
#else
    total = bits_as<accumulator>(__builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(
        bits_as<long>(e4m3), bits_as<long>(e5m2), c, 0, 0, 0));
#endif
}

// Rounds to nearest even. The numbers must be in range, or NaN.
HK_DEVICE uint32_t encode_e5m2(const packet<float, 4> &four) {
    // Both halves are replaced, so any word serves to start from.
    const int low =
        __builtin_amdgcn_cvt_pk_bf8_f32(four.at[0], four.at[1], bits_as<int>(four.at[0]), false);
    return (uint32_t)__builtin_amdgcn_cvt_pk_bf8_f32(four.at[2], four.at[3], low, true);
}

HK_DEVICE packet<float, 4> decode_e5m2(uint32_t codes) {
    const auto low = __builtin_amdgcn_cvt_pk_f32_bf8(codes, false);
    const auto high = __builtin_amdgcn_cvt_pk_f32_bf8(codes, true);
    return {{low[0], low[1], high[0], high[1]}};
}
#else
__device__ void multiply_add_mixed(accumulator &total, const mixed_operand &e4m3,
                                   const mixed_operand &e5m2);
__device__ uint32_t encode_e5m2(const packet<float, 4> &four);
__device__ packet<float, 4> decode_e5m2(uint32_t codes);
#endif

// As transposed_block, for MIXED_DEPTH rows of codes, which take READS calls of read(i, at).
// at(first_row, row, chunk) is the address of
// the chunk-th 16 bytes of row first_row + row, where first_row is a constant.
#if HK_HAS(HK_READS_TRANSPOSED)
struct transposed_codes {
    static constexpr int TILES = 1, READS = MIXED_DEPTH / 32;
    packet<bytes8, READS> parts;

    // Sixteen lanes each address eight columns of one of eight rows, and each gets one column.
    template <typename At>
    HK_DEVICE void read(int i, At at) {
        const unsigned lane = lane_index(), row = lane / 8 % 2 * 16 + row_of(lane / 2 % 4);
        const char *from = at(32 * i, row, 0) + lane % 2 * 8;
#if defined(__HIP_DEVICE_COMPILE__)
        typedef int two __attribute__((vector_size(8)));
        parts.at[i] = bits_as<bytes8>(
            __builtin_amdgcn_ds_read_tr8_b64_v2i32((__attribute__((address_space(3))) two *)from));
#else
        parts.at[i] = bits_as<bytes8>(__builtin_amdgcn_ds_read_tr8_b64_v2i32(from));
#endif
    }

    HK_DEVICE mixed_operand operand(int /* tile */) const { return bits_as<mixed_operand>(parts); }
    static HK_DEVICE int column_of(int /* tile */, int row) { return row; }
};
#else
struct transposed_codes {
    static constexpr int TILES = 16, WORDS = MIXED_DEPTH / 16, READS = 4 * WORDS;
    bytes16 rows[WORDS][4];

    template <typename At>
    HK_DEVICE void read(int i, At at) {
        rows[i / 4][i % 4] = load<bytes16>(at(i / 4 * 16, row_of(i % 4), operand_row()));
    }

    // Two neighbouring tiles share the first step.
    HK_DEVICE mixed_operand operand(int tile) const {
        mixed_operand column;
        for_each<WORDS>([&](int k) {
            uint32_t pairs[2];
            for_each<2>([&](int i) {
                const uint32_t even = rows[k][2 * i].at[tile / 4],
                               odd = rows[k][2 * i + 1].at[tile / 4];
                pairs[i] = tile / 2 % 2 ? pick_bytes<2, 6, 3, 7>(even, odd)
                                        : pick_bytes<0, 4, 1, 5>(even, odd);
            });
            column.at[k] = tile % 2 ? pick_bytes<2, 3, 6, 7>(pairs[0], pairs[1])
                                    : pick_bytes<0, 1, 4, 5>(pairs[0], pairs[1]);
        });
        return column;
    }

    static HK_DEVICE int column_of(int tile, int row) { return TILES * row + tile; }
};
#endif

} // namespace hipkv::matrix

#endif
