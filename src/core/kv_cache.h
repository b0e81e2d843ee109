/* Checking an ordinary cache, and describing its layout to kernels. */
#ifndef HK_CORE_KV_CACHE_H
#define HK_CORE_KV_CACHE_H

#include <hipkv/kv_cache.h>

#include "core/tensor.h"
#include "params/cache/kv_layout.h"

/* All zeros if it was refused. */
typedef struct hk_kv_cache {
    hipkv_kv_cache given;
    hk_kv_view keys, values;
    bool has_shared_scales, has_token_scales;
} hk_kv_cache;

/* Its data may be null unless the call has rows. */
hk_kv_cache hk_check_kv_cache(hk_call *call, const hipkv_kv_cache *cache, bool has_rows,
                              bool is_written);

#endif
