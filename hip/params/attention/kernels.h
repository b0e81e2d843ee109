/* How an attention kernel declares itself. src/ops/attention/kernel_table.c lists them all. */
#ifndef HK_PARAMS_ATTENTION_KERNELS_H
#define HK_PARAMS_ATTENTION_KERNELS_H

#include "params/attention/attention.h"

/* How a cache stores its rows, as far as a codec cares. They are bits, so that one can read
 * several. Where the bytes lie, and the fp8 encoding, are run-time data. */
enum {
    HK_STORED_16BIT = 1 << 0,
    HK_STORED_FP8 = 1 << 1, /* with at most one scale for the cache */
    HK_STORED_FP8_FP32_PER_128 = 1 << 2,
    HK_STORED_FP8_E8M0_PER_64 = 1 << 3,
    HK_STORED_MICROSCALED = 1 << 4, /* two caches may differ in their codes */
    HK_STORED_UNLIKE = 1 << 5,      /* two caches of other classes, both exact in bf16 */
    HK_STORED_OTHERWISE = 1 << 6,
    HK_STORED_ANYHOW = (1 << 7) - 1
};

/* What some kernels ask of a call. */
enum {
    HK_IF_NATIVE_CODES = 1 << 0, /* its caches are in the chip's own e4m3 */
    HK_IF_FP8_PRODUCTS = 1 << 1, /* it allows them, and has one plain cache, of its query's type */
    /* Its codes are of one e4m3 encoding, and only a lone cache has a tensor scale. */
    HK_IF_ALIKE_E4M3 = 1 << 2,
    HK_IF_NO_FOREIGN_FNUZ = 1 << 3 /* none of its caches is in FNUZ, unless the chip is */
};

/* What a call needs of a kernel, or what a kernel supports. The planner filters by this. */
typedef struct hk_attention_features {
    uint32_t targets, storages, conditions;
    hipkv_dtype out_dtype; /* in a kernel, 0 is any */
    int32_t key_width;     /* likewise */
} hk_attention_features;

/* The planner ranks by this. */
typedef struct hk_attention_cost {
    int32_t tile_rows, tile_keys;
    int32_t blocks_per_unit; /* that registers allow */
    int32_t key_ns;          /* a busy compute unit's time for one key of one block */
    int32_t start_ns;        /* of each split, beyond what the target's traits say */
    int32_t can_cluster;
} hk_attention_cost;

/* A variant is an array of these with one name, which ends with an entry of zeros. */
typedef struct hk_attention_kernel {
    hk_kernel kernel;
    hk_attention_features supports;
    hk_attention_cost cost;
} hk_attention_kernel;

#define HK_VARIANT(name) HK_EXTERN hk_attention_kernel hk_sparse_mla_##name[];
#include "params/attention/variants.def"
#undef HK_VARIANT

/* Each takes any number of splits, and the first two give the same bits. A thread has so many
 * columns of one head of a row. */
enum { HK_FEW_SPLITS = 8, HK_FEW_SPLITS_COLUMNS = 8, HK_MANY_SPLITS_COLUMNS = 2 };
enum { HK_COMBINE_BLOCKS_PER_UNIT = 2 }; /* with few splits */
HK_EXTERN hk_kernel hk_attention_combine_few_kernel, hk_attention_combine_many_kernel;
HK_EXTERN hk_kernel hk_attention_combine_narrow_kernel;

#endif
