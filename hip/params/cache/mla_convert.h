#ifndef HK_PARAMS_CACHE_MLA_CONVERT_H
#define HK_PARAMS_CACHE_MLA_CONVERT_H

#include <hipkv/cache.h>

#include "params/angles.h"
#include "params/convert.h"
#include "params/copy.h"

enum { HK_NOPE, HK_ROPE, HK_PARTS };

/* A lane converts two pieces of nope and one of rope at a time. */
enum { HK_MLA_LANE_COLUMNS = 16 };

/* Two tensors, or a cache. A part's row is at slot * strides[0] + the cache's row offset: one of
 * the two is zero. */
typedef struct hk_mla_side {
    hk_slots slots;
    hk_view parts[HK_PARTS];
    hk_cache_view cache;
} hk_mla_side;

/* Blocks from first_block on rotate, eight pairs of one head a thread. The key is head 0. */
typedef struct hk_mla_rotation {
    int64_t first_block;
    hk_divisor threads_a_row, threads_a_head;
    hk_angles angles;
    hk_view rope_out, query, query_out;
} hk_mla_rotation;

typedef struct hk_mla_convert_params {
    hk_rows rows;
    int32_t widths[HK_PARTS]; /* rope's is 0 if it is rotated instead */
    int32_t log2_lanes;
    int32_t makes_scales;
    hk_conversion conversions[HK_PARTS];
    hipkv_scaling scaling;
    hk_mla_side from, to;
    hk_sequences sequences;
    hk_mla_rotation rotation;
} hk_mla_convert_params;

/* These are the fast path (see device/convert.h). They need a row that its lanes cover in one
 * round. All but the last need 16-bit tensors. */
HK_EXTERN hk_kernel hk_mla_write_kernel;   /* to a plain cache */
HK_EXTERN hk_kernel hk_mla_rotate_kernel;  /* to any cache, with RoPE */
HK_EXTERN hk_kernel hk_mla_gather_kernel;  /* from any cache */
HK_EXTERN hk_kernel hk_mla_convert_kernel; /* between any two sides, without RoPE */

/* The fast path from 16-bit tensors to a cache with scales of its own, for rows of this shape. Each
 * of the first has one group width, from the widest down, and the last takes the widest groups with
 * no RoPE part. Other rows take hk_mla_convert_kernel. */
enum {
    HK_MLA_QUANTIZE_LOG2_LANES = 5,
    HK_MLA_QUANTIZE_ROPE_WIDTH = 64,
    HK_MLA_QUANTIZE_GROUP_WIDTHS = 2
};
HK_EXTERN hk_kernel hk_mla_quantize_kernels[HK_MLA_QUANTIZE_GROUP_WIDTHS];
HK_EXTERN hk_kernel hk_mla_quantize_nope_kernel;

/* The fast path between 16-bit tensors and a microscaled cache, without RoPE. The other kernels
 * here take no such cache. */
HK_EXTERN hk_kernel hk_mla_microscaled_write_kernel, hk_mla_microscaled_gather_kernel;

/* Does every other job, and needs nothing. */
HK_EXTERN hk_kernel hk_mla_convert_any_kernel;

#endif
