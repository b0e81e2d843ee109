/* Ordinary caches, which hold a key and a value for each token and head. Elements are converted as
 * mla_cache.h says. */
#ifndef HIPKV_KV_CACHE_H
#define HIPKV_KV_CACHE_H

#include "block_table.h"
#include "cache.h"
#include "launch.h"

/* The shape of one page: P rows, H heads, D elements in a head, and x elements in 16 bytes. */
typedef int32_t hipkv_kv_layout;
enum {
    HIPKV_KV_NHD = 1,        /* [P, H, D] */
    HIPKV_KV_HND = 2,        /* [H, P, D] */
    HIPKV_KV_ROCM_PAGED = 3, /* keys [H, D / x, P, x]; values [H, D, P] */
    HIPKV_KV_SHUFFLED = 4,   /* keys [H, D / x, P, x]; values [H, P / x, D, x] */
    HIPKV_KV_COMBINED = 5    /* [P, 2H, D] at `keys`: key h is head 2h, and value h is 2h + 1 */
};

typedef struct hipkv_kv_cache {
    uint32_t struct_size;
    hipkv_kv_layout layout;
    void *keys;
    void *values;      /* null in the combined layout */
    hipkv_dtype dtype; /* bf16, fp16, fp32 or fp8 */
    int32_t page_size; /* rows in a page */
    int64_t num_pages;
    int64_t num_heads;
    int32_t key_dim;
    int32_t value_dim; /* 0 is key_dim */
    /* In elements, for keys and values alike; 0 is dense. Layouts with an x have no row stride. */
    int64_t page_stride;
    int64_t row_stride;
    int64_t head_stride;
    /* Optional, for fp8, which then stands for element * scale. fp32, and both of one shape:
     *   [1]                                one scale
     *   [num_heads]                        one for each head
     *   [num_pages, num_heads, page_size]  one for each token and head, which the writer makes */
    hipkv_tensor key_scales;
    hipkv_tensor value_scales;
} hipkv_kv_cache;

/* cache[slots[i]] = keys[i], values[i]. If two rows name one slot, it gets an unspecified mix of
 * them. */
typedef struct hipkv_kv_set_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_WRITE_* */
    const hipkv_kv_cache *cache;
    hipkv_tensor slots;  /* [rows], int32 or int64 */
    hipkv_tensor keys;   /* [rows or more, num_heads, key_dim] */
    hipkv_tensor values; /* [rows or more, num_heads, value_dim] */
    int64_t reserved_slot;
    const int32_t *live_count;
    hipkv_scaling scaling; /* where the writer makes the scales */
} hipkv_kv_set_args;

HIPKV_API hipkv_status hipkv_kv_set(const hipkv_kv_set_args *args, const hipkv_launch *launch);

/* keys[i], values[i] = cache[slots[i]]; zeros for padding. */
typedef struct hipkv_kv_get_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    const hipkv_kv_cache *cache;
    hipkv_tensor slots;  /* [rows], int32 or int64 */
    hipkv_tensor keys;   /* out: [rows or more, num_heads, key_dim] */
    hipkv_tensor values; /* out: [rows or more, num_heads, value_dim] */
    const int32_t *live_count;
    const hipkv_sequences *sequences; /* in place of `slots`; all rows of `keys` are then written */
} hipkv_kv_get_args;

HIPKV_API hipkv_status hipkv_kv_get(const hipkv_kv_get_args *args, const hipkv_launch *launch);

#endif
