/* A block reads its part of a row once, a segment at a time. A row has several parts only if blocks
 * would otherwise be idle. They then choose together as a cluster, or each chooses k, and a second
 * level chooses from those. */
#ifndef HK_PARAMS_SELECT_TOPK_H
#define HK_PARAMS_SELECT_TOPK_H

#include "params/select/chunk.h"
#include "params/select/expansion.h"

enum { HK_TOPK_THREAD_SCORES = 32 }; /* of a segment */

/* Scores and, if it is there, the index of each. Of the chosen, both are optional. */
typedef struct hk_candidates {
    hk_view scores, ids;
} hk_candidates;

typedef struct hk_topk_params {
    hk_rows rows;
    hk_ranges ranges;
    hk_chunk chunk;
    const hk_progress *progress; /* if set, its first chunk stands for `chunk` */
    hk_candidates given, parts;  /* their row 0 is the chunk's first */
    hk_candidates chosen;
    int32_t k;
    int32_t level;
    int32_t log2_most_parts; /* the first level has a block for each */
    int32_t log2_least_part; /* a row is halved while its parts are longer */
    int32_t is_cluster;
    int32_t is_sorted, is_by_score; /* unless sorted, the chosen stay in the order of the columns */
    int32_t lists_short_rows;       /* a row of k or fewer has no scores, and all of it is chosen */
    hk_expand_params expansion;     /* of the chosen, if its k is set */
    int32_t first_keys, latest_keys;
} hk_topk_params;

HK_EXTERN hk_kernel hk_topk_kernel;
/* Of half the threads, so that an H100's unit runs two blocks, of which one searches while the
 * other loads. Most of AMD's have the shared memory for only one. Only this kernel forms clusters.
 */
enum { HK_TOPK_SMALL_TARGETS = HK_NVIDIA };
HK_EXTERN hk_kernel hk_topk_small_kernel;
/* For the caller's ids, which need not ascend as those of the second level do. */
HK_EXTERN hk_kernel hk_topk_with_ids_kernel;

#endif
