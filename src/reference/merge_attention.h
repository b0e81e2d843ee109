#ifndef HK_REFERENCE_MERGE_ATTENTION_H
#define HK_REFERENCE_MERGE_ATTENTION_H

#include "reference/access.h"

/* As MIRROR_RUN, but outputs may be off by one rounding and a little fp32 error. Afterwards the
 * mirrors hold the device's outputs. */
const char *mirror_run_merge_attention(const hipkv_merge_attention_args *args);

#endif
