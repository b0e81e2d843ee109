/* The cache formats, from their documented layouts. Addresses are the device's. */
#ifndef HK_REFERENCE_CACHE_H
#define HK_REFERENCE_CACHE_H

#include "reference/access.h"

int64_t cache_slots(const hipkv_cache *cache);
size_t cache_bytes(const hipkv_cache *cache);
size_t cache_row_bytes(const hipkv_cache *cache);
char *cache_row(const hipkv_cache *cache, int64_t slot);

/* Where a row keeps its scales: 16 bytes in the V3.2 format, 8 in V4, 4 in the indexer's. */
char *cache_row_scales(const hipkv_cache *cache, int64_t slot);

/* Where an element is stored, as what, and under which scale. */
char *cache_element(const hipkv_cache *cache, int64_t slot, int column);
hipkv_dtype cache_element_dtype(const hipkv_cache *cache, int column);
float cache_element_scale(const hipkv_cache *cache, int64_t slot, int column);

/* The element times its scale, in fp32. */
float cache_value(const hipkv_cache *cache, int64_t slot, int column);

#endif
