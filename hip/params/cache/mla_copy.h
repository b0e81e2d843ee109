#ifndef HK_PARAMS_CACHE_MLA_COPY_H
#define HK_PARAMS_CACHE_MLA_COPY_H

#include "params/copy.h"
#include "params/views.h"

typedef struct hk_mla_copy_params {
    hk_rows rows;
    hk_view slots, nope, rope;
    char *cache;
    hipkv_addressing cache_rows;
    int32_t num_slots;
    int32_t log2_lanes;
    int32_t nope_bytes, row_bytes;
    int32_t element_bytes;
    int32_t is_packed;     /* everything moves in 16-byte pieces */
    int64_t reserved_slot; /* negative for none */
} hk_mla_copy_params;

HK_EXTERN hk_kernel hk_mla_set_kernel, hk_mla_get_kernel;

#endif
