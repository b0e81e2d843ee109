#ifndef HK_PARAMS_SELECT_KPOOL_H
#define HK_PARAMS_SELECT_KPOOL_H

#include "params/select/expansion.h"
#include "params/select/indexer_cache.h"

typedef struct hk_kpool_set_params {
    hk_rows rows;
    hk_key_view cache;
    hk_table_view table; /* with no more requests than `states` has */
    hk_view keys, gates, gate_bias, positions, requests, states, key_rings, gate_rings;
    int32_t pool_size, log2_pool_size;
    int32_t num_states;
    hk_divisor ring_size;
    hipkv_scaling scaling;
    hk_angles angles;
    hk_norm norm;
} hk_kpool_set_params;

/* Pooling reads what earlier calls left in the rings, so it comes before they are written. */
HK_EXTERN hk_kernel hk_kpool_pool_kernel, hk_kpool_ring_kernel;

enum { HK_EXPAND_COLUMNS = 256 }; /* and threads, in a block */

typedef struct hk_kpool_expand_params {
    hk_expand_params expansion;
    hk_view pools;
    const hk_extent *extents; /* if set, they stand for the ranges; slots need them */
    hk_divisor blocks;        /* for each row */
} hk_kpool_expand_params;

HK_EXTERN hk_kernel hk_kpool_expand_kernel;

#endif
