/* A checked block table, as the host hands it to kernels: see block_table.h. */
#ifndef HK_DEVICE_TABLE_VIEW_H
#define HK_DEVICE_TABLE_VIEW_H

#include "device/divisor.h"
#include "device/views.h"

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
