/* The layouts of ordinary caches, from their documented shapes. Addresses are the device's. */
#ifndef HK_REFERENCE_KV_CACHE_H
#define HK_REFERENCE_KV_CACHE_H

#include "harness/samples.h"

typedef enum { KV_KEYS, KV_VALUES, KV_HALVES } kv_half;
typedef enum { KV_NO_SCALES, KV_ONE_SCALE, KV_HEAD_SCALES, KV_TOKEN_SCALES } kv_scale_kind;

int32_t kv_width(const hipkv_kv_cache *cache, kv_half half);
size_t kv_bytes(const hipkv_kv_cache *cache, kv_half half);
char *kv_element(const hipkv_kv_cache *cache, kv_half half, int64_t slot, int64_t head,
                 int64_t column);
/* Null if the cache has no scales. */
char *kv_scale(const hipkv_kv_cache *cache, kv_half half, int64_t slot, int64_t head);

/* As allocate_cache. The scales are random. */
void allocate_kv_cache(hipkv_kv_cache *cache, kv_scale_kind scales, int misalignment);

#endif
