/* The checks that sparse and dense attention share. */
#ifndef HK_OPS_ATTENTION_QUERIES_H
#define HK_OPS_ATTENTION_QUERIES_H

#include <hipkv/attention.h>

#include "core/cache.h"
#include "params/attention/attention.h"

/* This comes first, since `out` gives the call its rows, heads and type. */
hk_attention_params hk_check_attention_output(hk_call *call, const hipkv_sparse_mla_args *args);

hk_cache hk_check_attention_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                                  const hk_attention_params *params);

/* And all else in `args` but the keys. */
void hk_check_attention_queries(hk_call *call, const hipkv_sparse_mla_args *args,
                                const hipkv_cache *cache, hk_attention_params *params);

#endif
