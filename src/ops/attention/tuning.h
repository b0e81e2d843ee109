/* What `hipkv tune` needs to fit the planner's own model. The library exports it for the command
 * and the tests of the same build, and it is no part of the ABI. */
#ifndef HK_OPS_ATTENTION_TUNING_H
#define HK_OPS_ATTENTION_TUNING_H

#include <stdio.h>

#include "ops/attention/planner.h"

/* Of the current device. Null after a failure. */
HIPKV_API const hk_costs *hipkv_private_built_in_costs(void);

/* As hipkv_load_cost_table reads them. The locale must be "C". */
HIPKV_API void hipkv_private_write_costs(FILE *file, const hk_costs *costs);

/* Such as "16-bit keys, 1 to 16 heads". */
HIPKV_API const char *hipkv_private_class_name(int call_class);

/* A call's last pass over its keys, as it would be launched. */
typedef struct hk_attention_trace {
    hk_attention_params params;
    hk_attention_choice choice;
    int call_class;
} hk_attention_trace;

/* Each plan of attention on this thread then fills *trace, until this is called with null. */
HIPKV_API void hipkv_private_trace_attention(hk_attention_trace *trace);

/* The time that the planner would expect of that same schedule, if these were its costs. */
HIPKV_API float hipkv_private_estimate_ns(const hk_attention_trace *trace, const hk_costs *costs);

#endif
