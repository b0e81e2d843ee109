/* Attention whose rows share keys. */
#ifndef HK_OPS_ATTENTION_SHARED_KEYS_H
#define HK_OPS_ATTENTION_SHARED_KEYS_H

#include "ops/attention/schedule.h"

typedef struct hk_sharing {
    bool is_wanted;
    int64_t request_rows;
    hk_view unions[2]; /* those that the caller kept */
} hk_sharing;

void hk_run_shared_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                             const hk_sharing *sharing, hk_attention_params *params);

#endif
