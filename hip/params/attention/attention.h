/* What the host tells the attention kernels. docs/attention.md explains the schedule. */
#ifndef HK_PARAMS_ATTENTION_ATTENTION_H
#define HK_PARAMS_ATTENTION_ATTENTION_H

#include "params/divisor.h"
#include "params/views.h"

enum { HK_VALUE_WIDTH = 512 };

typedef struct hk_key_list {
    hk_cache_view cache;
    hk_view slots;  /* [rows, width]; ragged slots have row stride 0 */
    hk_view bounds; /* lengths or indptr, if there are any */
    int32_t width;  /* ragged: of all rows together */
    int32_t is_ragged;
} hk_key_list;

/* Split-KV: a run of one row's tiles, which one block attends to for a group of heads. */
typedef struct __attribute__((aligned(16))) hk_kv_split {
    int32_t row; /* negative: there is nothing to do */
    int32_t first_tile, end_tile;
    int32_t partial; /* where its result goes; negative if it is the whole row */
} hk_kv_split;

/* The partial results of a row. With fewer than two, there is nothing to combine. */
typedef struct __attribute__((aligned(16))) hk_row_partials {
    int32_t row, first, count;
} hk_row_partials;

/* One head's online softmax, in base 2. A key's weight is p = 2^(score - row_max). */
typedef struct __attribute__((aligned(16))) hk_softmax {
    float row_max;   /* only near the greatest score, since it is updated lazily */
    float row_sum;   /* of the weights as gemm_pv saw them, rounded to 16 bits */
    float exact_sum; /* for the LSE */
    float max_score;
} hk_softmax;

typedef struct hk_schedule {
    int32_t log2_tile_keys;
    hk_divisor head_groups;
    int32_t first_row, num_rows; /* of this launch */
    /* Where each XCD has its own L2, the first ordered_blocks go to the XCDs in runs. */
    int32_t ordered_blocks, log2_xcd_run;
    hk_divisor xcds;
    /* A static schedule gives each row `splits` blocks. Each takes 1 / divisor of the row's tiles,
     * but no fewer than least_tiles. */
    hk_divisor splits, divisor;
    int32_t least_tiles;
    /* In a dynamic one, the scheduler kernel has cut the batch into about `capacity` splits. */
    int32_t is_dynamic, capacity;
    hk_kv_split *split_list;
    hk_row_partials *split_rows; /* [capacity] */
} hk_schedule;

typedef struct hk_attention_params {
    hk_rows rows;
    hk_schedule schedule;
    int32_t heads;
    hk_divisor by_heads;
    int32_t num_lists;
    hk_key_list lists[2];
    hk_view q, q_rope;
    int32_t q_width;  /* later columns are q_rope's */
    float log2_scale; /* softmax_scale * log2(e) */
    const float *q_scale;
    hk_view sinks, out, lse, max_logit;
    void *partial_o;               /* [partials, heads, HK_VALUE_WIDTH] fp32, not yet divided */
    hk_softmax *partial_softmaxes; /* [partials, heads] */
    float empty_lse;               /* of a row with no keys */
    int32_t has_narrow_partials;   /* partial_o is as narrow_partials.h says */
} hk_attention_params;

#endif
