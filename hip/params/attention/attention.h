/* What the host tells the attention kernels. docs/attention.md explains the schedule. */
#ifndef HK_PARAMS_ATTENTION_ATTENTION_H
#define HK_PARAMS_ATTENTION_ATTENTION_H

#include "params/divisor.h"
#include "params/views.h"

enum { HK_VALUE_WIDTH = 512, HK_MAX_SPLITS = 64 };

/* How a cache's rows become a tile. scales.h explains HK_SCALED_FP8. Codes whose scales are powers
 * of two are exact in bf16 even when scaled, so HK_POWER_FP8 needs none of that. */
typedef enum { HK_WIDE_ROWS, HK_SCALED_FP8, HK_POWER_FP8 } hk_codec;

typedef struct hk_key_list {
    hk_cache_view cache;
    hk_view slots;  /* [rows, width]; ragged slots have row stride 0 */
    hk_view bounds; /* lengths or indptr, if there are any */
    int32_t width;  /* ragged: of all rows together */
    int32_t is_ragged;
} hk_key_list;

/* A run of one row's tiles, which one block attends to for a group of heads. */
typedef struct __attribute__((aligned(16))) hk_span {
    int32_t row; /* negative: there is nothing to do */
    int32_t first_tile, end_tile;
    int32_t partial; /* where its result goes; negative if it is the whole row */
} hk_span;

/* The partial results of a row. With fewer than two, there is nothing to merge. */
typedef struct __attribute__((aligned(16))) hk_row_partials {
    int32_t row, first, count;
} hk_row_partials;

/* One head's softmax so far, in base 2. A key's weight is 2^(score - reference). */
typedef struct __attribute__((aligned(16))) hk_softmax {
    float reference;
    float sum;       /* of the weights as the second product saw them, rounded to 16 bits */
    float exact_sum; /* for the LSE */
    float top;       /* the greatest score */
} hk_softmax;

typedef struct hk_schedule {
    int32_t log2_tile_keys;
    hk_divisor head_groups;
    int32_t first_row, num_rows; /* of this launch */
    /* Where each die has its own L2, the first ordered_blocks go to the xcds in runs. */
    int32_t ordered_blocks, log2_die_run;
    hk_divisor xcds;
    /* Without a balance, each row has `splits` blocks, and its spans are 1 / divisor of its tiles,
     * but no fewer than least_tiles. */
    hk_divisor splits, divisor;
    int32_t least_tiles;
    /* With one, sparse_mla_balance has shared the tiles among about `capacity` spans. */
    int32_t is_balanced, capacity;
    hk_span *spans;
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
    void *partial_sums;            /* [partials, heads, HK_VALUE_WIDTH] fp32, not yet divided */
    hk_softmax *partial_softmaxes; /* [partials, heads] */
    float empty_lse;               /* of a row with no keys */
    int32_t has_narrow_partials;   /* partial_sums are as narrow_partials.h says */
} hk_attention_params;

#endif
