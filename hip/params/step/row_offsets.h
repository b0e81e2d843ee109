#ifndef HK_PARAMS_STEP_ROW_OFFSETS_H
#define HK_PARAMS_STEP_ROW_OFFSETS_H

#include "params/views.h"

enum { HK_ROW_OFFSETS_THREADS = 256 };

typedef struct hk_row_offsets_params {
    hk_rows rows;
    hk_view slots, offsets;
    hipkv_addressing addressing; /* in elements */
    int32_t num_slots;
} hk_row_offsets_params;

HK_EXTERN hk_kernel hk_row_offsets_kernel;

#endif
