#ifndef HK_PARAMS_CACHE_SLICE_UPDATE_H
#define HK_PARAMS_CACHE_SLICE_UPDATE_H

#include "params/copy.h"
#include "params/views.h"

typedef struct hk_slice_update_params {
    hk_rows count; /* of slices */
    hk_view slices, source;
    char *cache;
    hipkv_addressing cache_rows;
    int32_t num_slots, source_rows;
    int32_t width, element_bytes;
    int32_t log2_lanes;  /* that share a row */
    int32_t log2_groups; /* of lanes, that share a slice */
} hk_slice_update_params;

HK_EXTERN hk_kernel hk_slice_update_kernel;

#endif
