#ifndef HK_PARAMS_STEP_SLOT_MAPPING_H
#define HK_PARAMS_STEP_SLOT_MAPPING_H

#include "params/block_table.h"

enum { HK_SLOT_MAPPING_THREADS = 128 };

typedef struct hk_slot_mapping_params {
    hk_rows rows; /* requests */
    hk_table_view table;
    hk_view seq_lens, query_indptr, slots, positions, requests;
    int32_t num_tokens;
    hk_divisor tokens_each; /* without query_indptr */
} hk_slot_mapping_params;

HK_EXTERN hk_kernel hk_slot_mapping_kernel;

#endif
