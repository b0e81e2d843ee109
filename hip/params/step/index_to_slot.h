#ifndef HK_PARAMS_STEP_INDEX_TO_SLOT_H
#define HK_PARAMS_STEP_INDEX_TO_SLOT_H

#include "params/block_table.h"

/* A block a row. */
typedef struct hk_index_to_slot_params {
    hk_rows rows;
    hk_table_view table;
    hk_view indices; /* for a window, each row's position */
    hk_view requests, indptr, slots, counts;
    int32_t width;
    int32_t total; /* of ragged slots */
    int32_t compacts;
    hk_divisor compression; /* from here on, for a window */
    hk_view starts, ends;
} hk_index_to_slot_params;

HK_EXTERN hk_kernel hk_index_to_slot_kernel, hk_window_slots_kernel;

#endif
