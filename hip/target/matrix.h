// One wave's matrix step on bf16 or fp16, in namespace hipkv::matrix:
//
//   accumulator[ROWS][COLUMNS] += left[ROWS][DEPTH] * right[COLUMNS][DEPTH]^T
//
// Operands come from shared memory. The caller owns their layout: it passes a function
// at(row, chunk), which gives the address of a row's chunk-th 16 bytes.
//
//   load_left(at), load_right(at)   rows are the operand's rows; chunks run along DEPTH
//   load_left_transposed(tiles, at) rows run along DEPTH. Fills TRANSPOSED_TILES operands from
//                                   ROWS * TRANSPOSED_TILES columns: row r of tiles[t] is column
//                                   transposed_column(t, r)
//   multiply_add<DTYPE>(accumulator, left, right)
//   row_of(i), column_of(i)         where this lane's accumulator.at[i] stands
//   store_transposed(accumulator, stride, to)  to[column * stride + row]; each column starts on 16
//   bytes
//
// How DEPTH is dealt to lanes is each target's own business: both operands agree on it.
#ifndef HK_TARGET_MATRIX_H
#define HK_TARGET_MATRIX_H

#ifdef __NVCC__
#include "target/nvidia/matrix.h"
#else
#include "target/amd/matrix.h"
#endif

#endif
