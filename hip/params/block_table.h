/* A checked block table, as the host hands it to kernels: see block_table.h. */
#ifndef HK_PARAMS_BLOCK_TABLE_H
#define HK_PARAMS_BLOCK_TABLE_H

#include "params/divisor.h"
#include "params/views.h"

typedef struct hk_table_view {
    hk_view pages;
    int32_t num_requests, num_columns;
    int32_t num_pages, slots_per_page;
    hk_divisor page_size;
    /* Of each round of world_size * interleave tokens, this rank owns `interleave`. */
    hk_divisor round;
    int32_t first_owned, interleave;
} hk_table_view;

#endif
