/* Choosing attention's kernel, and how its work is cut. */
#ifndef HK_OPS_ATTENTION_PLANNER_H
#define HK_OPS_ATTENTION_PLANNER_H

#include <hipkv/attention.h>

#include "ops/attention/costs.h"

enum {
    HK_MAX_SHARES = 1024,
    /* Keeps the blocks of one launch, and of its combine kernel, within 32 bits. */
    HK_MAX_LAUNCH_GROUPS = 1 << 20,
    HK_PARTIAL_HEAD_BYTES = HK_MAX_VALUE_WIDTH * sizeof(float) + sizeof(hk_softmax),
    HK_NARROW_PARTIAL_HEAD_BYTES = HK_MAX_VALUE_WIDTH * sizeof(uint16_t) + sizeof(hk_softmax)
};

typedef struct hk_attention_choice {
    hk_attention_kernel *kernel;
    const hk_costs *costs; /* that it was chosen by */
    int kernel_index;      /* in those */
    int64_t group_tokens, groups;
    int64_t query_tiles; /* of a group */
    int log2_cluster;
    int64_t resident_splits; /* that the device holds at once */
    int64_t splits;          /* of each group before the line */
    int64_t line_groups, shares;
    int64_t overflow_groups, overflow_splits; /* of each, as in scheduler.h */
    int64_t overhead_tiles;
    bool keeps_groups_whole; /* in the line */
    float ns;
} hk_attention_choice;

/* Whether every group has as many keys, as far as the scheduler can tell. */
bool hk_is_even(const hk_attention_params *params);

/* Of one group. */
int64_t hk_most_tiles(const hk_attention_params *params, int64_t tile_keys);

/* Partial results may take partial_bytes. There is no kernel after a failure. */
hk_attention_choice hk_choose_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                                        const hk_attention_params *params, int64_t partial_bytes);

#endif
