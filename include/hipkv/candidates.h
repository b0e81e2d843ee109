/* Candidate blocks: one layer chooses blocks of consecutive keys, and later layers choose keys only
 * among those. Block b of a row has its keys from b * block_size on, counted from the row's start.
 * hipkv_indexer_scores and hipkv_select take such `blocks`. */
#ifndef HIPKV_CANDIDATES_H
#define HIPKV_CANDIDATES_H

#include "topk.h"

#define HIPKV_MAX_BLOCK_SIZE 1024

/* Each row's k blocks with the greatest maxima, in ascending order; then -1. Rows have their ranges
 * as in hipkv_topk, and ties go to the lowest block. As in DeepSeek-V4.1, a row's last block counts
 * as +inf, and so does any that holds NaN. A block that holds only -inf is never chosen.
 *
 * It needs a workspace, with 4 bytes for each block of `scores`. */
typedef struct hipkv_top_blocks_args {
    uint32_t struct_size;
    uint32_t flags;           /* none yet */
    hipkv_tensor scores;      /* [rows, width], fp32, bf16 or fp16 */
    hipkv_tensor starts;      /* optional: [requests], int32 or int64; else 0 */
    hipkv_tensor ends;        /* optional: [requests], int32 or int64; else the width */
    hipkv_tensor blocks;      /* out: [rows, k], int32 or int64 */
    int64_t block_size;       /* required: the keys in a block */
    int64_t rows_per_request; /* as in hipkv_topk */
    const int32_t *live_count;
} hipkv_top_blocks_args;

HIPKV_API hipkv_status hipkv_top_blocks(const hipkv_top_blocks_args *args,
                                        const hipkv_launch *launch);

/* Every score becomes -inf, unless it lies in its row's range and in one of its row's blocks. This
 * is for callers that score all keys anyway. */
typedef struct hipkv_mask_blocks_args {
    uint32_t struct_size;
    uint32_t flags;           /* none yet */
    hipkv_tensor scores;      /* in and out: [rows, width], fp32, bf16 or fp16 */
    hipkv_tensor starts;      /* optional: [requests], int32 or int64; else 0 */
    hipkv_tensor ends;        /* optional: [requests], int32 or int64; else the width */
    hipkv_tensor blocks;      /* [rows, count], int32 or int64, in any order; negative is padding */
    int64_t block_size;       /* required: the keys in a block */
    int64_t rows_per_request; /* as in hipkv_topk */
    const int32_t *live_count;
} hipkv_mask_blocks_args;

HIPKV_API hipkv_status hipkv_mask_blocks(const hipkv_mask_blocks_args *args,
                                         const hipkv_launch *launch);

#endif
