/* What the host tells the attention kernels. docs/attention-kernels.md explains the schedule. */
#ifndef HK_PARAMS_ATTENTION_ATTENTION_H
#define HK_PARAMS_ATTENTION_ATTENTION_H

#include <hipkv/attention.h>

#include "params/angles.h"
#include "params/block_table.h"

/* The values are a key's first columns. */
enum { HK_MAX_VALUE_WIDTH = 512 };
#define HK_VALUE_WIDTH_OF(key_width) ((key_width) < HK_MAX_VALUE_WIDTH ? 256 : HK_MAX_VALUE_WIDTH)

/* A group is consecutive tokens that read their keys together. Its rows are those tokens by their
 * heads, with each token's padded to whole runs. */
enum { HK_RUN_ROWS = 8, HK_MAX_GROUP_ROWS = 256 };

typedef int32_t hk_key_source;
enum { HK_LISTED_KEYS, HK_PAGED_KEYS, HK_UNITED_KEYS };

/* An entry is a slot, or with HK_PAGED_KEYS a page. A list's rows are then requests. */
typedef struct hk_key_list {
    hk_cache_view cache;
    hk_view entries; /* [rows, width]; ragged ones have row stride 0 */
    hk_view bounds;  /* lengths or indptr, if there are any */
    int32_t width;   /* ragged: of all rows together */
    int32_t is_ragged;
    int32_t entry_bound;
} hk_key_list;

typedef struct hk_paged_keys {
    hk_table_view table;
    hk_divisor interleave;
    hk_view lengths, query_indptr;
    int32_t has_last_page_lens; /* in `lengths` */
    int32_t requests;
    int32_t request_rows; /* their mean, if there is a query_indptr */
    hk_divisor request_groups;
    int32_t is_causal, window;
} hk_paged_keys;

/* A group's partial results. With fewer than two, there is nothing to combine. */
typedef struct hk_group_partials {
    int32_t token, tokens;
    int32_t count, first, second; /* the rest follow the second */
} hk_group_partials;

/* One head's online softmax, in base 2. A key's weight is p = 2^(score - row_max). */
typedef struct __attribute__((aligned(16))) hk_softmax {
    float row_max;   /* only near the greatest score, since it is updated lazily */
    float row_sum;   /* of the weights as gemm_pv saw them, rounded to 16 bits */
    float exact_sum; /* for the LSE */
    float max_score;
} hk_softmax;

/* Groups whose tiles are dealt in equal shares: see line.h. */
typedef struct hk_line {
    hk_divisor shares; /* all zeros if there is no line */
    int32_t first_group;
    hk_divisor groups;
    int32_t stride;
    hk_divisor cycle; /* after so many strides the line would be back at its start */
    /* The line is measured in units, so that its length fits 30 bits. Mostly they are tiles. */
    int32_t log2_unit_tiles;
    int32_t overhead;           /* of starting and ending a split, in units; at least 1 */
    int32_t keeps_groups_whole; /* each goes to the share that has its middle */
} hk_line;

/* Consecutive groups that each have so many splits. */
typedef struct hk_fixed_cut {
    int32_t first_group;
    hk_divisor splits;
    int32_t tiles; /* of a split; the least, unless the batch is even */
} hk_fixed_cut;

/* Each launch finds its parameters cold, so what an even batch needs stands together. */
typedef struct hk_schedule {
    int32_t log2_tile_keys;
    hk_divisor query_tiles; /* of a group */
    /* The blocks of a cluster divide each split's tiles, and join their results on the chip. */
    int32_t log2_cluster;
    int32_t is_even, even_lengths[2]; /* all groups have as many keys, and so need no reading */
    int32_t has_time_to_warm;         /* all of the parameters, before the previous kernel ends */
    /* The splits of each cut, in all. Beside an overflow or a line, `fixed` has one for a group. */
    int32_t fixed_splits, overflow_splits;
    hk_fixed_cut fixed, overflow;
    hk_divisor divisor; /* in an uneven batch, a fixed split has this fraction of the tiles */
    /* Where each XCD has its own L2, the first ordered_blocks go to the XCDs in runs. */
    int32_t ordered_blocks, log2_xcd_run;
    hk_divisor xcds;
    hk_line line;
    /* For the combine kernel, unless the splits are even: one for each group. A line with fewer
     * shares than groups has one for each share. */
    hk_group_partials *records;
    int32_t combined_groups;
    int32_t combine_turns; /* of each block; 1 with many splits */
} hk_schedule;

typedef struct hk_attention_params {
    hk_schedule schedule;
    int32_t heads, value_width;
    hk_divisor by_heads;
    hk_divisor token_runs, group_tokens;
    hk_view sinks, out, lse, max_logit;
    void *partial_o;               /* [partials, tokens, heads, HK_MAX_VALUE_WIDTH] fp32 */
    hk_softmax *partial_softmaxes; /* [partials, tokens, heads] */
    float empty_lse;               /* of a row with no keys */
    int16_t has_narrow_partials;   /* partial_o is as narrow_partials.h says */
    int16_t has_angles;            /* here, because `angles` would be cold */

    hk_rows rows; /* the combine kernel reads nothing from here on */
    hk_key_source source;
    int32_t num_lists;
    hk_key_list lists[2];
    hk_view q, q_rope;
    int32_t q_width;  /* later columns are q_rope's */
    float log2_scale; /* softmax_scale * log2(e) */
    const float *q_scale;
    int32_t allows_fp8_products;
    hk_paged_keys paged;
    /* With shared keys a call has two passes: HK_UNITED_KEYS for the groups whose unions are small
     * enough, and then HK_LISTED_KEYS for the rows of the others. */
    hk_view unions[2];
    hk_divisor union_tokens;
    float most_union_share; /* of the listed keys */
    hk_angles angles;       /* of the RoPE to undo; nothing from here on is warmed */
} hk_attention_params;

#endif
