/* A block chooses from one segment of a row. A row of one segment is then finished. The chosen of a
 * longer row, k from each segment, are the row of the next level. */
#ifndef HK_PARAMS_SELECT_TOPK_H
#define HK_PARAMS_SELECT_TOPK_H

#include "params/select/expansion.h"

enum { HK_TOPK_SEGMENT = 32768, HK_TOPK_SHORT_SEGMENT = 8192 };

/* Scores and, if it is there, the index of each. Of the chosen, both are optional. */
typedef struct hk_candidates {
    hk_view scores, ids;
} hk_candidates;

typedef struct hk_topk_params {
    hk_rows rows;
    hk_ranges ranges;
    int32_t first_row; /* in `rows`, of row 0 of the candidates */
    hk_candidates given, next, chosen;
    int32_t k;
    int32_t level;
    hk_divisor segments; /* blocks for each row */
    int32_t is_by_score;
    int32_t lists_short_rows;   /* a row of k or fewer has no scores, and all of it is chosen */
    hk_expand_params expansion; /* of the chosen, if its k is set */
    int32_t first_keys, latest_keys;
} hk_topk_params;

/* Of each pair, the first takes only fp32 scores, and no first or latest keys. */
HK_EXTERN hk_kernel hk_topk_kernels[2];
/* For short segments, of which a compute unit can hold several. */
HK_EXTERN hk_kernel hk_topk_short_kernels[2];
/* For the caller's ids, which need not ascend as those of a later level do. */
HK_EXTERN hk_kernel hk_topk_with_ids_kernels[2];

#endif
