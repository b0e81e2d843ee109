/* Checking a cache, and describing its format to kernels. */
#ifndef HK_CORE_CACHE_H
#define HK_CORE_CACHE_H

#include "core/formats.h"

/* All zeros but its format if it was refused. */
typedef struct hk_cache {
    hipkv_cache given; /* with the strides filled in */
    const hk_format *format;
    hk_cache_view view;
    int32_t row_bytes; /* without the scales that a page keeps apart from its rows */
} hk_cache;

/* `allowed` is the set of types that a plain cache may have. Its data may be null unless the call
 * has rows. */
hk_cache hk_check_cache(hk_call *call, const char *name, const hipkv_cache *cache, uint32_t allowed,
                        bool has_rows);

/* The same for the indexer's formats, which no other operation takes. */
hk_cache hk_check_indexer_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                                bool has_rows);

/* The slot that a writer skips, from its HIPKV_WRITE_* flags, or -1. */
int64_t hk_check_reserved_slot(hk_call *call, uint32_t flags, int64_t reserved_slot);

/* The formula with its defaults filled in, for fp8 of this type. */
hipkv_scaling hk_check_scaling(hk_call *call, hipkv_scaling given, hipkv_dtype dtype,
                               float default_least_amax);

#endif
