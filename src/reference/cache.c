#include "reference/cache.h"

#include <math.h>

static bool is_indexer(const hipkv_cache *cache) {
    return cache->format == HIPKV_FORMAT_INDEXER || cache->format == HIPKV_FORMAT_INDEXER_SHUFFLED;
}

int64_t cache_slots(const hipkv_cache *cache) {
    return cache->num_pages * cache->page_size;
}

size_t cache_row_bytes(const hipkv_cache *cache) {
    switch (cache->format) {
    case HIPKV_FORMAT_DEEPSEEK_V32: return 656;
    case HIPKV_FORMAT_DEEPSEEK_V4: return 576;
    default: return (size_t)(cache->nope_dim + cache->rope_dim) * hipkv_dtype_size(cache->dtype);
    }
}

static int64_t row_stride_bytes(const hipkv_cache *cache) {
    return cache->row_stride ? cache->row_stride * (int64_t)hipkv_dtype_size(cache->dtype)
                             : (int64_t)cache_row_bytes(cache);
}

static int64_t page_stride_bytes(const hipkv_cache *cache) {
    if (cache->page_stride)
        return cache->page_stride * (int64_t)hipkv_dtype_size(cache->dtype);
    if (cache->format == HIPKV_FORMAT_DEEPSEEK_V4)
        return (INT64_C(584) * cache->page_size + 575) / 576 * 576;
    return cache->page_size * (is_indexer(cache) ? 132 : row_stride_bytes(cache));
}

size_t cache_bytes(const hipkv_cache *cache) {
    return (size_t)(cache->num_pages * page_stride_bytes(cache));
}

static char *page_of(const hipkv_cache *cache, int64_t slot) {
    return (char *)cache->data + slot / cache->page_size * page_stride_bytes(cache);
}

char *cache_row(const hipkv_cache *cache, int64_t slot) {
    return page_of(cache, slot) + slot % cache->page_size * row_stride_bytes(cache);
}

char *cache_row_scales(const hipkv_cache *cache, int64_t slot) {
    if (cache->format == HIPKV_FORMAT_DEEPSEEK_V32)
        return cache_row(cache, slot) + 512;
    if (is_indexer(cache))
        return page_of(cache, slot) + INT64_C(128) * cache->page_size + slot % cache->page_size * 4;
    return page_of(cache, slot) + INT64_C(576) * cache->page_size + slot % cache->page_size * 8;
}

hipkv_dtype cache_element_dtype(const hipkv_cache *cache, int column) {
    const bool is_rope = column >= cache->nope_dim;
    return cache->format != HIPKV_FORMAT_PLAIN && is_rope ? HIPKV_BF16 : cache->dtype;
}

char *cache_element(const hipkv_cache *cache, int64_t slot, int column) {
    const int64_t t = slot % cache->page_size, d = column;
    if (cache->format == HIPKV_FORMAT_INDEXER_SHUFFLED)
        return page_of(cache, slot) + t / 16 * 2048 + d / 16 * 256 + t % 16 * 16 + d % 16;
    char *row = cache_row(cache, slot);
    if (cache->format == HIPKV_FORMAT_PLAIN || column < cache->nope_dim)
        return row + (size_t)column * hipkv_dtype_size(cache->dtype);
    const int64_t rope = cache->format == HIPKV_FORMAT_DEEPSEEK_V32 ? 528 : 448;
    return row + rope + INT64_C(2) * (column - cache->nope_dim);
}

float cache_element_scale(const hipkv_cache *cache, int64_t slot, int column) {
    if (cache->format == HIPKV_FORMAT_PLAIN)
        return get_scale(cache->scale);
    if (column >= cache->nope_dim)
        return 1;
    const uint8_t *scales = mirror_host(cache_row_scales(cache, slot));
    if (cache->format != HIPKV_FORMAT_DEEPSEEK_V4)
        return (float)read_number(HIPKV_FP32, scales + column / 128 * sizeof(float));
    return scales[column / 64] == 255 ? NAN : ldexpf(1, scales[column / 64] - 127);
}

float cache_value(const hipkv_cache *cache, int64_t slot, int column) {
    const void *element = mirror_host(cache_element(cache, slot, column));
    return (float)read_number(cache_element_dtype(cache, column), element) *
           cache_element_scale(cache, slot, column);
}
