/* Checking a pool. */
#ifndef HK_CORE_POOL_H
#define HK_CORE_POOL_H

#include <hipkv/pool.h>

#include "core/cache.h"

/* All zeros if it was refused. */
typedef struct hk_pool {
    hipkv_pool given; /* with its defaults filled in, except row_stride */
    const hk_format *format;
    int64_t row_stride;  /* without the scales that a page keeps apart from its rows */
    int32_t scale_bytes; /* of those, for each row */
} hk_pool;

hk_pool hk_check_pool(hk_call *call, const char *name, const hipkv_pool *given, bool has_pairs);

/* Whether the current device can use the pool's memory. */
void hk_check_pool_reach(hk_call *call, const char *name, const hipkv_pool *pool);

/* From a page's first byte to its last. */
int64_t hk_pool_page_bytes(const hipkv_pool *pool);

char *hk_pool_layer(const hipkv_pool *pool, int32_t layer);

#endif
