#ifndef HK_PARAMS_STEP_KPOOL_FIT_H
#define HK_PARAMS_STEP_KPOOL_FIT_H

#include "params/views.h"

/* A block a row. */
typedef struct hk_kpool_fit_params {
    hk_rows rows;
    hk_view indices, out;
    int32_t width, topk;
    int32_t is_packed; /* each history, and each output row, is whole 16-byte pieces of int32 */
} hk_kpool_fit_params;

HK_EXTERN hk_kernel hk_kpool_fit_kernel;

#endif
