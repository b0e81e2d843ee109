#ifndef HK_PARAMS_ATTENTION_HEAD_COPY_H
#define HK_PARAMS_ATTENTION_HEAD_COPY_H

#include "params/copy.h"
#include "params/divisor.h"
#include "params/views.h"

/* out[row, head] = source[row, head / repeats * step % source_heads] */
typedef struct hk_head_copy_params {
    hk_rows rows;
    hk_view source, out; /* [rows, heads, dim] */
    hk_divisor out_heads, source_heads, repeats;
    int32_t step;
    int32_t dim;
    int32_t log2_lanes;
} hk_head_copy_params;

HK_EXTERN hk_kernel hk_head_copy_kernel;

#endif
