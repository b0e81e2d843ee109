/* Checks that the indexer's operations share. */
#ifndef HK_CORE_INDEXER_H
#define HK_CORE_INDEXER_H

#include <hipkv/indexer.h>

#include "core/convert.h"
#include "core/ranges.h"
#include "params/select/indexer.h"

/* Of a cache that hk_check_indexer_cache has checked. */
hk_key_view hk_key_view_of(const hk_cache *cache);

/* That of its keys or heads. A tensor of another rank is left to the check of its shape. */
int32_t hk_check_indexer_width(hk_call *call, const char *name, const hipkv_tensor *tensor,
                               int rank);

hipkv_scaling hk_check_indexer_scaling(hk_call *call, hipkv_scaling given, hipkv_dtype dtype);

/* Rows are cut at `most_keys`, or where the table or the keys end. */
hk_visible_keys hk_check_visible_keys(hk_call *call, const hipkv_indexer_keys *keys, int64_t rows,
                                      int64_t most_keys);

#endif
