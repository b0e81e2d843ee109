/* Turns the planner's choice into a schedule, and launches it. Of `args` these functions read only
 * the flags, the splits and the variant. */
#ifndef HK_OPS_ATTENTION_SCHEDULE_H
#define HK_OPS_ATTENTION_SCHEDULE_H

#include "ops/attention/planner.h"

enum { HK_RECORD_BYTES = HK_MAX_SHARES * sizeof(hk_group_partials) };

/* The groups' records, and then the partial results. */
typedef struct hk_attention_workspace {
    char *memory; /* null while planning */
    int64_t partial_bytes;
} hk_attention_workspace;

/* Never less for more rows, heads, keys or splits. */
int64_t hk_partial_bytes_for(const hipkv_sparse_mla_args *args, const hk_attention_params *params);

/* One pass over the rows. It points to the choice and the parameters that it was scheduled with. */
typedef struct hk_attention_pass {
    const hk_attention_choice *choice;
    hk_attention_params *params;
    int64_t groups, line_groups, groups_a_launch;
} hk_attention_pass;

/* May refuse the call, so a call schedules all its passes before it launches anything. */
hk_attention_pass hk_schedule_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                                        const hk_attention_choice *c,
                                        hk_attention_workspace workspace,
                                        hk_attention_params *params);
void hk_launch_attention(hk_call *call, hk_attention_pass pass);

/* Claims the workspace, chooses and launches. */
void hk_run_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                      hk_attention_params *params);

#endif
