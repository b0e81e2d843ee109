#ifndef HK_PARAMS_SELECT_COMPRESS_H
#define HK_PARAMS_SELECT_COMPRESS_H

#include <hipkv/compressor.h>

#include "params/select/indexer_cache.h"

enum {
    HK_COMPRESS_MLA_WIDTH = 512,
    HK_COMPRESS_SHORT_SPAN = 8, /* tokens of a softmax; more take a large block */
    HK_COMPRESS_UNGATED_ROWS = 4,
    HK_COMPRESS_PAIR_BLOCKS = 16, /* of that kernel on a compute unit */
    HK_COMPRESS_LOG2_CLUSTER = 2, /* blocks that share the columns of a long softmax */
    HK_COMPRESS_MOST_CLUSTER_ROWS = 64
};

/* A ballot of 32 lanes finds their groups. */
#define HK_COMPRESS_MOST_BLOCK_ROWS(threads) ((threads) < 128 ? (threads) / 4 : 32)

/* What a launch does. A group is fresh if all the tokens of its softmax are among the rows. */
enum { HK_SAVE_STATES = 1, HK_POOL_FRESH = 2, HK_POOL_RESUMED = 4 };

/* What becomes of a pooled row. */
typedef struct hk_row_writer {
    uint32_t flags;
    hk_norm norm;
    hk_angles angles;
    hk_view out;
    hk_slots slots;
    hipkv_scaling scaling;
    hk_key_view keys;
    hk_cache_view cache;
    /* Of an MLA row, the columns from `first_element` on have no scale of the row's own. */
    hk_view elements;
    int32_t first_element;
} hk_row_writer;

/* In int32, the high half is the low one again. */
typedef struct hk_index_vector {
    const char *data;
    int64_t stride;
    uint32_t high_offset;
} hk_index_vector;

enum {
    HK_POSITIONS,
    HK_STATE_SLOTS,
    HK_REQUESTS,
    HK_CACHE_SLOTS,
    HK_ROPE_POSITIONS,
    HK_COMPRESS_INDICES
};

typedef struct hk_compress_params {
    hk_rows rows;
    uint32_t jobs;
    int32_t is_second;  /* of the call's launches */
    int32_t block_rows; /* or a cluster's */
    int32_t ratio;
    int32_t span;                                 /* the tokens of a softmax */
    hk_index_vector indices[HK_COMPRESS_INDICES]; /* for an absent one, the positions */
    int32_t has_state_slots, has_requests;
    hk_view values, gates, gate_bias;
    hk_view value_states, gate_states;
    int32_t num_state_slots;
    int32_t is_paged;
    hk_divisor page_size;
    hk_table_view state_table;
    hk_row_writer writer;
} hk_compress_params;

/* Those not named "any" take only the usual call: packed tensors and none of fp16, an aligned
 * cache, no norm or RMSNorm with a weight and no bias, adjacent pairs, and fp32 in the angles and
 * in all that is pooled. */
typedef struct hk_compress_kernels {
    hk_kernel step, save, short_span, any, ungated, ungated_any;
    hk_kernel pairs, long_span, clustered; /* only for MLA rows */
} hk_compress_kernels;

HK_EXTERN hk_compress_kernels hk_compress_mla_kernels, hk_compress_indexer_kernels;

#endif
