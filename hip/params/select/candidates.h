#ifndef HK_PARAMS_SELECT_CANDIDATES_H
#define HK_PARAMS_SELECT_CANDIDATES_H

#include "params/select/ranges.h"

enum { HK_CANDIDATES_THREADS = 256, HK_MASK_COLUMNS = 32 * HK_CANDIDATES_THREADS };

/* Each row's candidate blocks. */
typedef struct hk_block_lists {
    hk_view blocks;
    hk_divisor block_size;
    int32_t count; /* in a row */
} hk_block_lists;

typedef struct hk_candidates_params {
    hk_rows rows;
    hk_ranges ranges;
    hk_view scores;
    hk_block_lists lists;
    hk_divisor parts;       /* of a row, each for one block of threads */
    hk_view maxima, counts; /* out: a row's, and how many it has */
} hk_candidates_params;

HK_EXTERN hk_kernel hk_block_maxima_kernel, hk_mask_blocks_kernel;

#endif
