/* RMSNorm and LayerNorm, fused into the calls that write keys. */
#ifndef HIPKV_NORM_H
#define HIPKV_NORM_H

#include "tensor.h"

typedef int32_t hipkv_norm_kind;
enum {
    HIPKV_NORM_RMS = 1,  /* c is the row */
    HIPKV_NORM_LAYER = 2 /* c is the row less its mean */
};

/* A row becomes c * (1 / sqrt(mean(c * c) + epsilon)) * weight + bias, in fp32 with nothing fused,
 * and is rounded to its own type. The sums have one order on every GPU. The tensors are bf16, fp16
 * or fp32. */
typedef struct hipkv_norm {
    uint32_t struct_size;
    hipkv_norm_kind kind;
    hipkv_tensor weight; /* optional: [width] */
    hipkv_tensor bias;   /* optional: [width] */
    double epsilon;      /* required: positive and normal in fp32 */
} hipkv_norm;

#endif
