// One wave's matrix instruction on bf16, fp16 or fp8, in namespace hipkv::matrix:
//
//   accumulator[ROWS][COLUMNS] += left[ROWS][depth] * right[COLUMNS][depth]^T
//
//   multiply_add<DTYPE>(accumulator, left, right)
//   row_of(i), column_of(i)         where this lane's accumulator.at[i] stands
//   store_transposed(accumulator, stride, to)
//                                   to[column * stride + row]; each column starts on 16 bytes
//
// DTYPE is HIPKV_BF16, HIPKV_FP16 or, where HAS_FP8, NATIVE_FP8. An operand has the same bytes for
// each, so the depth is DEPTH for 16 bits and FP8_DEPTH for fp8.
//
//   multiply_add_pair<DTYPE>(accumulator, lefts, rights)
//                                   two steps of the depth. On gfx950, fp8 takes one
//                                   instruction for both, in half the time
//
// Operands from shared memory. The caller owns their layout: it passes a function at(row, chunk),
// which gives the address of a row's chunk-th 16 bytes.
//
//   load_left(at), load_right(at)   rows are the operand's rows; chunks run along the depth
//   load_left_transposed(tiles, at) 16 bits only; rows run along DEPTH. Fills TILES operands, from
//   2
//                                   to TRANSPOSED_TILES, from ROWS * TILES columns: row r of
//                                   tiles[t] is column transposed_column<TILES>(t, r)
//
// Operands that a lane assembles in registers. PARTS lanes, PART_DISTANCE apart, hold row
// operand_row() of `right`. The row is cut into SHARES shares, and a lane has share
// operand_part() % SHARES. It has the same share of LEFT_ROWS rows of `left`, COLUMNS apart, whose
// words alternate. Any cut serves, if both operands have the same.
#ifndef HK_TARGET_MATRIX_H
#define HK_TARGET_MATRIX_H

#ifdef __NVCC__
#include "target/nvidia/matrix.h"
#else
#include "target/amd/matrix.h"
#endif

namespace hipkv::matrix {

constexpr bool HAS_FP8 = NATIVE_FP8 != HIPKV_DTYPE_NONE;
constexpr int FP8_DEPTH = 2 * DEPTH;

constexpr int PARTS = WAVE_SIZE / COLUMNS, LEFT_ROWS = ROWS / COLUMNS;
constexpr int SHARES = FP8_DEPTH / sizeof(right);

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_add(accumulator &total, const left &a, const right &b) {
    if constexpr (DTYPE == HIPKV_BF16 || DTYPE == HIPKV_FP16) {
        multiply_add_16bit<DTYPE>(total, a, b);
    } else {
        static_assert(HAS_FP8 && DTYPE == NATIVE_FP8, "this target cannot multiply that type");
        multiply_add_fp8(total, a, b);
    }
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_add_pair(accumulator &total, const packet<left, 2> &a,
                                 const packet<right, 2> &b) {
#if HK_MATRIX == HK_MFMA_K32
    if constexpr (DTYPE == NATIVE_FP8)
        return multiply_add_deep_fp8(total, a, b);
#endif
    for_each<2>([&](int step) { multiply_add<DTYPE>(total, a.at[step], b.at[step]); });
}

} // namespace hipkv::matrix

#endif
