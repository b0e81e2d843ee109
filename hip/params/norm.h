/* What the kernels that normalise rows are told: see device/norm.h. */
#ifndef HK_PARAMS_NORM_H
#define HK_PARAMS_NORM_H

#include "params/views.h"

typedef struct hk_norm {
    int32_t width; /* 0 without a norm */
    int32_t subtracts_mean;
    float epsilon;
    hk_view weight, bias;
} hk_norm;

#endif
