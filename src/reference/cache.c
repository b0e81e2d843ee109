#include "reference/cache.h"

#include <math.h>

format_layout layout_of(hipkv_format format) {
    static const format_layout layouts[] = {
        [HIPKV_FORMAT_DEEPSEEK_V32] =
            {.row = 656, .rope_at = 528, .scales_at = 512, .scales = 16, .group_width = 128},
        [HIPKV_FORMAT_DEEPSEEK_V4] = {.row = 576,
                                      .rope_at = 448,
                                      .scales = 8,
                                      .group_width = 64,
                                      .has_e8m0 = true,
                                      .least_amax = 1e-4F,
                                      .page_multiple = 576},
        [HIPKV_FORMAT_INDEXER] = {.row = 128, .scales = 4, .group_width = 128},
        [HIPKV_FORMAT_INDEXER_SHUFFLED] = {.row = 128, .scales = 4, .group_width = 128},
        [HIPKV_FORMAT_INDEXER_64] = {.row = 64, .scales = 4, .group_width = 64},
        [HIPKV_FORMAT_INDEXER_32] = {.row = 32, .scales = 4, .group_width = 32},
        [HIPKV_FORMAT_INDEXER_MXFP4] = {.row = 64, .scales = 4},
        [HIPKV_FORMAT_INDEXER_MXFP4_SHUFFLED] = {.row = 64, .scales = 4},
        [HIPKV_FORMAT_INDEXER_MXFP4_CODES] = {.row = 64},
        [HIPKV_FORMAT_INDEXER_MXFP4_SCALES] = {.scales = 4},
        [HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE] = {.row = 528,
                                               .scales_at = 512,
                                               .scales = 16,
                                               .group_width = 128},
        [HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE] =
            {.row = 656, .scales_at = 512, .scales = 16, .zeros = 128, .group_width = 128},
        [HIPKV_FORMAT_DEEPSEEK_V41] = {.row = 528,
                                       .scales_at = 512,
                                       .scales = 16,
                                       .group_width = 32,
                                       .has_e8m0 = true,
                                       .least_amax = 1e-4F},
        [HIPKV_FORMAT_DEEPSEEK_V41_SPLIT] = {.row = 512,
                                             .scales = 16,
                                             .group_width = 32,
                                             .has_e8m0 = true,
                                             .least_amax = 1e-4F,
                                             .page_multiple = 512},
        [HIPKV_FORMAT_DEEPSEEK_V41_FP4] =
            {.row = 288, .scales_at = 256, .scales = 32, .group_width = 16, .has_e2m1 = true},
        [HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT] = {
            .row = 256, .scales = 32, .group_width = 16, .has_e2m1 = true, .page_multiple = 256}};
    return layouts[format];
}

int64_t padded_page(hipkv_format format, int64_t bytes) {
    const int64_t multiple = layout_of(format).page_multiple;
    return multiple ? (bytes + multiple - 1) / multiple * multiple : bytes;
}

int64_t cache_slots(const hipkv_cache *cache) {
    return cache->num_pages * cache->page_size;
}

size_t cache_row_bytes(const hipkv_cache *cache) {
    if (cache->format != HIPKV_FORMAT_PLAIN)
        return (size_t)layout_of(cache->format).row;
    return (size_t)(cache->nope_dim + cache->rope_dim) * hipkv_dtype_size(cache->dtype);
}

size_t cache_bytes_apart(const hipkv_cache *cache) {
    const format_layout layout = layout_of(cache->format);
    return layout.scales_at ? 0 : (size_t)layout.scales;
}

int cache_scaled_columns(const hipkv_cache *cache) {
    if (cache->format == HIPKV_FORMAT_PLAIN)
        return 0;
    return cache->nope_dim + (layout_of(cache->format).rope_at ? 0 : cache->rope_dim);
}

static int64_t row_stride_bytes(const hipkv_cache *cache) {
    return cache->row_stride ? cache->row_stride * (int64_t)hipkv_dtype_size(cache->dtype)
                             : (int64_t)cache_row_bytes(cache);
}

static int64_t page_stride_bytes(const hipkv_cache *cache) {
    if (cache->page_stride)
        return cache->page_stride * (int64_t)hipkv_dtype_size(cache->dtype);
    const int64_t apart = (int64_t)cache_bytes_apart(cache);
    return padded_page(cache->format, cache->page_size * (row_stride_bytes(cache) + apart));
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
    const format_layout layout = layout_of(cache->format);
    if (layout.scales_at)
        return cache_row(cache, slot) + layout.scales_at;
    return page_of(cache, slot) + layout.row * cache->page_size +
           slot % cache->page_size * layout.scales;
}

hipkv_dtype cache_element_dtype(const hipkv_cache *cache, int column) {
    const bool is_scaled = column < cache_scaled_columns(cache);
    return cache->format != HIPKV_FORMAT_PLAIN && !is_scaled ? HIPKV_BF16 : cache->dtype;
}

char *cache_element(const hipkv_cache *cache, int64_t slot, int column) {
    const int64_t t = slot % cache->page_size, d = column;
    if (cache->format == HIPKV_FORMAT_INDEXER_SHUFFLED)
        return page_of(cache, slot) + t / 16 * 2048 + d / 16 * 256 + t % 16 * 16 + d % 16;
    char *row = cache_row(cache, slot);
    if (layout_of(cache->format).has_e2m1)
        return row + column / 2;
    if (cache->format == HIPKV_FORMAT_PLAIN || column < cache_scaled_columns(cache))
        return row + (size_t)column * hipkv_dtype_size(cache->dtype);
    return row + layout_of(cache->format).rope_at + INT64_C(2) * (column - cache->nope_dim);
}

float cache_element_scale(const hipkv_cache *cache, int64_t slot, int column) {
    const format_layout layout = layout_of(cache->format);
    if (!layout.group_width)
        return get_scale(cache->scale);
    if (column >= cache_scaled_columns(cache))
        return 1;
    const uint8_t *scales = mirror_host(cache_row_scales(cache, slot));
    const int group = column / layout.group_width;
    if (layout.has_e2m1)
        return (float)read_number(HIPKV_FP8_E4M3, scales + group);
    if (!layout.has_e8m0)
        return (float)read_number(HIPKV_FP32, scales + group * sizeof(float));
    return scales[group] == 255 ? NAN : ldexpf(1, scales[group] - 127);
}

void set_cache_scale(const hipkv_cache *cache, int64_t slot, int group, float scale) {
    const format_layout layout = layout_of(cache->format);
    uint8_t *scales = mirror_host(cache_row_scales(cache, slot));
    if (layout.has_e2m1)
        write_number(HIPKV_FP8_E4M3, scales + group, scale);
    else if (layout.has_e8m0)
        scales[group] = (uint8_t)(127 + ilogbf(scale));
    else
        write_number(HIPKV_FP32, scales + group * sizeof(float), scale);
}

double cache_code(const hipkv_cache *cache, int64_t slot, int column) {
    const uint8_t *element = mirror_host(cache_element(cache, slot, column));
    return layout_of(cache->format).has_e2m1
               ? read_e2m1(element, column)
               : read_number(cache_element_dtype(cache, column), element);
}

void set_cache_code(const hipkv_cache *cache, int64_t slot, int column, double value) {
    uint8_t *element = mirror_host(cache_element(cache, slot, column));
    if (layout_of(cache->format).has_e2m1)
        write_e2m1(element, column, value);
    else
        write_number(cache_element_dtype(cache, column), element, value);
}

float cache_value(const hipkv_cache *cache, int64_t slot, int column) {
    return (float)cache_code(cache, slot, column) * cache_element_scale(cache, slot, column);
}
