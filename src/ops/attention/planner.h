/* Choosing attention's kernel and schedule. */
#ifndef HK_OPS_ATTENTION_PLANNER_H
#define HK_OPS_ATTENTION_PLANNER_H

#include <hipkv/attention.h>

#include "core/call.h"
#include "params/attention/kernels.h"

/* Never less for more rows, heads, keys or splits. */
size_t hk_attention_workspace_bytes(const hipkv_sparse_mla_args *args,
                                    const hk_attention_params *params);

/* Fills in the schedule, with num_rows the most that one launch may take, and lays out the
 * workspace. Returns the main kernel, or null after a failure. */
hk_kernel *hk_plan_attention(hk_call *call, const hipkv_sparse_mla_args *args, char *workspace,
                             hk_attention_params *params);

#endif
