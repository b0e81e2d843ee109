/* Turns the planner's choice into a schedule, and launches it. */
#ifndef HK_OPS_ATTENTION_SCHEDULE_H
#define HK_OPS_ATTENTION_SCHEDULE_H

#include <hipkv/attention.h>

#include "core/call.h"
#include "params/attention/attention.h"

/* Of `args` it reads only the flags, the splits and the variant. */
void hk_run_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                      hk_attention_params *params);

#endif
