#ifndef HK_PARAMS_STEP_SLICE_TABLE_H
#define HK_PARAMS_STEP_SLICE_TABLE_H

#include "params/divisor.h"
#include "params/views.h"

typedef struct hk_slice_table_params {
    hk_rows tokens;
    hk_view slots, slices, count;
    int32_t capacity;
    hk_divisor page_size;
} hk_slice_table_params;

/* One block finds the slices; then a thread a column turns ends into lengths, or writes zeros. */
HK_EXTERN hk_kernel hk_slice_table_kernel, hk_slice_lengths_kernel;

#endif
