#ifndef HK_PARAMS_STEP_SPLIT_PAGES_H
#define HK_PARAMS_STEP_SPLIT_PAGES_H

#include "params/divisor.h"
#include "params/views.h"

/* A block of split_pages takes a run of one row. One of the transform takes a square. */
enum { HK_SPLIT_RUN = 1024, HK_TRANSFORM_SQUARE = 32, HK_TRANSFORM_PARTITIONS = 128 };

typedef struct hk_split_pages_params {
    hk_rows rows;
    hk_view pages, out;
    hk_divisor factor;
    int32_t num_heads, head;
    int32_t num_pages; /* whose entries fit in int32 */
    int32_t entries;   /* in a row, after splitting */
    int32_t blocks_per_row;
} hk_split_pages_params;

HK_EXTERN hk_kernel hk_split_pages_kernel, hk_block_table_transform_kernel;

#endif
