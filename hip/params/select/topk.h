/* A block reads its part of a row once, a segment at a time. A row has several parts only if blocks
 * would otherwise be idle. They then choose together as a cluster, or each chooses k, and a second
 * level chooses from those. */
#ifndef HK_PARAMS_SELECT_TOPK_H
#define HK_PARAMS_SELECT_TOPK_H

#include "params/select/chunk.h"
#include "params/select/expansion.h"
#include "params/select/indexer.h"

enum { HK_TOPK_THREAD_SCORES = 32 }; /* of a segment */

/* Scores and, if it is there, the index of each. Of the chosen, both are optional. */
typedef struct hk_candidates {
    hk_view scores, ids;
} hk_candidates;

typedef struct hk_topk_params {
    hk_rows rows;
    hk_ranges ranges;
    int32_t has_whole_rows;   /* nothing cuts the ranges short */
    const hk_extent *extents; /* if set, they stand for `ranges`; the expansion needs them */
    hk_chunk chunk;
    const hk_progress *progress; /* if set, its first chunk stands for `chunk` */
    hk_candidates given, parts;  /* their row 0 is the chunk's first */
    hk_candidates chosen;
    int32_t wants_only_positions; /* unsorted, in dense int32 */
    int32_t k;
    int32_t level;
    int32_t log2_most_parts; /* the first level has a block for each */
    int32_t log2_least_part; /* a row is halved while its parts are longer */
    int32_t has_caller_ids;  /* which need not ascend, as those of the second level otherwise do */
    int32_t is_sorted, is_by_score; /* unless sorted, the chosen stay in the order of the columns */
    int32_t lists_short_rows;       /* a row of k or fewer has no scores, and all of it is chosen */
    hk_expand_params expansion;     /* of the chosen, if its k is set */
    int32_t first_keys, latest_keys;
} hk_topk_params;

/* The usual kernel takes dense fp32 scores, with no forced keys, no ids of the caller's and no
 * sort.
 */
typedef struct hk_topk_kernels {
    hk_kernel usual, general;
} hk_topk_kernels;

HK_EXTERN hk_topk_kernels hk_topk_large;

/* Only these have the others. Most of AMD's units have the shared memory for only one block. */
enum { HK_TOPK_SMALL_TARGETS = HK_NVIDIA };
/* Of half the threads, so that an H100's unit runs two blocks, of which one searches while the
 * other loads. In the clustered ones, a row's blocks are a cluster. With PDL, even a few blocks
 * would crowd onto the units that are free first, so the second of each asks for over half of the
 * shared memory.
 */
enum { HK_TOPK_LONE_BYTES = 115 * 1024 };
HK_EXTERN hk_topk_kernels hk_topk_small[2], hk_topk_clustered[2];
/* Of a quarter of the threads, for many short rows. */
HK_EXTERN hk_topk_kernels hk_topk_tiny;

#endif
