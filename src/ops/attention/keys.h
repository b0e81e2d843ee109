/* The check of a hipkv_keys. */
#ifndef HK_OPS_ATTENTION_KEYS_H
#define HK_OPS_ATTENTION_KEYS_H

#include <hipkv/attention.h>

#include "core/tensor.h"
#include "params/attention/attention.h"

typedef struct hk_key_names {
    const char *keys, *flags, *cache, *slots, *lengths, *indptr, *request_rows, *unions;
} hk_key_names;
#define HK_KEY_NAMES(keys)                                                                         \
    ((hk_key_names){keys, keys ".flags", keys ".cache", keys ".slots", keys ".lengths",            \
                    keys ".indptr", keys ".request_rows", keys ".unions"})

hipkv_keys hk_read_keys(hk_call *call, hk_key_names names, const hipkv_keys *given);

/* `cache` is the view of keys->cache. */
hk_key_list hk_check_key_list(hk_call *call, hk_key_names names, const hipkv_keys *keys,
                              hk_cache_view cache, int64_t rows);

/* `allowed` has HK_OUTPUT or HK_OPTIONAL. */
hk_tensor hk_check_unions(hk_call *call, const char *name, const hipkv_tensor *unions,
                          uint32_t allowed, int64_t rows);

#endif
