/* Writes with a norm or a joined query. Their rows' sums are exact in any order, so the kernels
 * must give the reference's bytes. */
#ifndef HK_HARNESS_PROLOGUE_SAMPLES_H
#define HK_HARNESS_PROLOGUE_SAMPLES_H

#include "harness/samples.h"

/* `args` points into the struct. It has an RMSNorm, and with a RoPE part a joined query. */
typedef struct mla_prologue_sample {
    hipkv_norm norm;
    hipkv_rotation rotation;
    hipkv_mla_set_args args;
} mla_prologue_sample;

/* The cache has at least 16 slots. */
void make_mla_prologue_sample(mla_prologue_sample *sample, const hipkv_cache *cache,
                              hipkv_dtype dtype, tensor_layout layout);

/* Each tries every kind of its call, and returns what went wrong, or null. */
const char *check_mla_prologue(const hipkv_cache *cache, hipkv_dtype dtype, tensor_layout layout);
const char *check_indexer_prologue(hipkv_dtype dtype, tensor_layout layout);

#endif
