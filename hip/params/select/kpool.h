#ifndef HK_PARAMS_SELECT_KPOOL_H
#define HK_PARAMS_SELECT_KPOOL_H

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
} hk_kpool_set_params;

/* Pooling reads what earlier calls left in the rings, so it comes before they are written. */
HK_EXTERN hk_kernel hk_kpool_pool_kernel, hk_kpool_ring_kernel;

enum { HK_EXPAND_COLUMNS = 256 }; /* and threads, in a block */

typedef struct hk_expand_params {
    hk_rows rows;
    int32_t first_row; /* of row 0 of `pools` */
    hk_ranges ranges;
    hk_view pools;
    hk_view tokens, slots, counts; /* each is optional */
    hk_view requests;              /* with slots: [rows] */
    hk_table_view table;
    int32_t k, width;
    hk_divisor blocks;    /* for each row */
    int32_t makes_global; /* the tokens count this rank's in `table`, and are to count all */
} hk_expand_params;

HK_EXTERN hk_kernel hk_kpool_expand_kernel;

#endif
