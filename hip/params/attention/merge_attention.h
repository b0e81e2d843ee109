#ifndef HK_PARAMS_ATTENTION_MERGE_ATTENTION_H
#define HK_PARAMS_ATTENTION_MERGE_ATTENTION_H

#include <hipkv/merge.h>

#include "params/angles.h"
#include "params/copy.h"
#include "params/divisor.h"
#include "params/views.h"

enum { HK_MERGE_LANE_COLUMNS = 8 };

typedef struct hk_merge_part {
    hk_view out, lse;
} hk_merge_part;

typedef struct hk_merge_params {
    hk_rows rows;
    hk_view out, lse, sinks;
    hk_angles angles; /* of the RoPE to undo */
    hk_divisor heads;
    int32_t dim;
    int32_t log2_lanes;
    int32_t num_parts;
    hk_merge_part parts[HIPKV_MAX_MERGE_PARTS];
} hk_merge_params;

/* The first two take only whole, packed pieces of 16-bit elements, and no angles. */
HK_EXTERN hk_kernel hk_merge_pair_kernel, hk_merge_many_kernel, hk_merge_general_kernel;

#endif
