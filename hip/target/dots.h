// Dot products of keys that a wave holds in registers with a tile of heads, in hipkv::dots.
//
// PARTS lanes, PART_DISTANCE apart, share a row of a tile of keys or heads: each has one of its
// SHARES shares, and may choose which, if it chooses alike for keys and heads. So rows go from
// memory to the matrix instruction with no exchange between lanes.
//
//   tile_row(), part()      this lane's row and part. It has that row of LANE_KEYS tiles of keys
//   add_fp16(sums, keys, heads), add_fp8(sums, keys, heads)   one operand's worth of each row; fp8
//                           is NATIVE_FP8, and only where HAS_FP8
//   head_of(i)              the head in the tile that sums.at[key].at[i] belongs to
//
// Hopper has no fast fp8 step for one wave. There four waves multiply by 64 heads at once: see
// multiply_panel.
#ifndef HK_TARGET_DOTS_H
#define HK_TARGET_DOTS_H

#ifdef __NVCC__
#include "target/nvidia/dots.h"
#else
#include "target/amd/dots.h"
#endif

#endif
