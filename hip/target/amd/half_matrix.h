// CDNA's products of depth 16, whose operands lie as an accumulator's rows do. So one product's
// result is the next one's right operand, and never leaves its lane.
#ifndef HK_TARGET_AMD_HALF_MATRIX_H
#define HK_TARGET_AMD_HALF_MATRIX_H

#include "target/matrix.h"

namespace hipkv::matrix {

using half_operand = bytes8;

// Whether two halves take no longer than one.
constexpr bool HAS_FULL_DEPTH = HK_MATRIX == HK_MFMA_K32;

HK_DEVICE left joined(const half_operand &low, const half_operand &high) {
    return {{low.at[0], low.at[1], high.at[0], high.at[1]}};
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_add_half([[maybe_unused]] accumulator &total,
                                 [[maybe_unused]] const half_operand &a,
                                 [[maybe_unused]] const half_operand &b) {
#if HK_MATRIX == HK_MFMA_K16 || HK_MATRIX == HK_MFMA_K32
    const auto c = as_vector<float>(total);
    total = bits_as<accumulator>(
        DTYPE == HIPKV_BF16 ? __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
                                  as_vector<short>(a), as_vector<short>(b), c, 0, 0, 0)
                            : __builtin_amdgcn_mfma_f32_16x16x16f16(
                                  as_vector<_Float16>(a), as_vector<_Float16>(b), c, 0, 0, 0));
#endif
}

// Left operands from 16 rows of shared memory, TILES at a time. Row r of operand t is
// column_of(t, r) of those. at(row, chunk) is the address of a row's chunk-th 16 bytes.
#if HK_HAS(HK_READS_TRANSPOSED)
struct transposed_block {
    static constexpr int TILES = 1;
    half_operand bits;

    // Sixteen lanes each address four columns of one of four rows, and each gets one column.
    template <typename At>
    static HK_DEVICE transposed_block read(At at) {
        const unsigned lane = lane_index();
        const char *from = at(lane / 4, lane / 2 % 2) + lane % 2 * 8;
#if defined(__HIP_DEVICE_COMPILE__)
        typedef short four __attribute__((vector_size(8)));
        return {bits_as<half_operand>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(
            (__attribute__((address_space(3))) four *)from))};
#else
        return {bits_as<half_operand>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(from))};
#endif
    }

    HK_DEVICE half_operand operand(int /* tile */) const { return bits; }
    static HK_DEVICE int column_of(int /* tile */, int row) { return row; }
};
#else
struct transposed_block {
    static constexpr int TILES = 8;
    bytes16 rows[4];

    template <typename At>
    static HK_DEVICE transposed_block read(At at) {
        transposed_block block;
        for_each<4>([&](int i) {
            block.rows[i] = load<bytes16>(at(4 * operand_part() + i, chunk_of(operand_row())));
        });
        return block;
    }

    HK_DEVICE half_operand operand(int tile) const {
        half_operand column;
        for_each<2>([&](int i) {
            const uint32_t even = rows[2 * i].at[tile / 2], odd = rows[2 * i + 1].at[tile / 2];
            column.at[i] =
                tile % 2 ? pick_bytes<2, 3, 6, 7>(even, odd) : pick_bytes<0, 1, 4, 5>(even, odd);
        });
        return column;
    }

    static HK_DEVICE int column_of(int tile, int row) { return TILES * chunk_of(row) + tile; }

  private:
    // Lanes 0 to 3 are served together with 20 to 23, whose rows lie four further on. Swapping
    // these two bits keeps them in different banks.
    static HK_DEVICE int chunk_of(int row) { return (row & 3) | (row & 4) << 1 | (row & 8) >> 1; }
};
#endif

// For a rare branch of a loop.
HK_DEVICE void scale(accumulator &total, float factor) {
    keep_in_accumulator_file(total);
    for (float &sum : total.at)
        sum *= factor;
    keep_in_accumulator_file(total);
}

// Over the PARTS lanes that have one column of an accumulator. Every lane gets the same bits.
template <typename Combine>
HK_DEVICE float over_parts(float value, Combine combine) {
    for (int distance = PART_DISTANCE; distance < WAVE_SIZE; distance *= 2)
        value = combine(value, bits_as<float>(wave_shuffle_bits(bits_as<uint32_t>(value),
                                                                lane_index() ^ distance)));
    return value;
}

} // namespace hipkv::matrix

#endif
