/* For engines that keep a fixed-shape attention backend beside hipkv, as vLLM does on ROCm.
 * hipkv_sparse_mla itself needs none of this. */
#ifndef HIPKV_FIXED_SHAPE_H
#define HIPKV_FIXED_SHAPE_H

#include "launch.h"
#include "tensor.h"

/* vLLM's routing rule: 1 if a batch goes to hipkv_sparse_mla, 0 if to the fixed-shape backend. It
 * is 1 where the cache is not fp8, head_dim equals kv_lora_rank, and the batch has a request. */
HIPKV_API int32_t hipkv_routes_to_sparse_mla(hipkv_dtype cache_dtype, int32_t head_dim,
                                             int32_t kv_lora_rank, int32_t num_prefills,
                                             int32_t num_decodes);

/* HIPKV_ERROR_ARGUMENT unless nope_dim > 0, rope_dim >= 0 and head_dim is their sum. */
HIPKV_API hipkv_status hipkv_check_mla_dims(int32_t head_dim, int32_t nope_dim, int32_t rope_dim);

/* As hipkv_check_mla_dims, and the parts must be 448 and 64. */
HIPKV_API hipkv_status hipkv_check_deepseek_v4_dims(int32_t head_dim, int32_t nope_dim,
                                                    int32_t rope_dim);

/* `heads` rounded up to a multiple of 16, or 0 unless it is from 1 to 2^30. */
HIPKV_API int32_t hipkv_padded_heads(int32_t heads);

/* Copies each head bit for bit. With H heads padded to M, padded head j is head j / (M / H) if H
 * divides M, else head j % H. Rows that are not live get zeros. */
typedef struct hipkv_pad_heads_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    /* Of any type: [rows, H, dim] as q and output are, [rows, H] as LSE is, or [H] as sinks are. */
    hipkv_tensor source;
    hipkv_tensor out; /* likewise, with M heads; M is H or more */
    const int32_t *live_count;
} hipkv_pad_heads_args;

HIPKV_API hipkv_status hipkv_pad_heads(const hipkv_pad_heads_args *args,
                                       const hipkv_launch *launch);

/* The inverse: `source` has M heads, and `out` gets the first copy of each of H. */
typedef hipkv_pad_heads_args hipkv_unpad_heads_args;

HIPKV_API hipkv_status hipkv_unpad_heads(const hipkv_unpad_heads_args *args,
                                         const hipkv_launch *launch);

#endif
