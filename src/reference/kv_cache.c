#include "reference/kv_cache.h"

#include <stdlib.h>

#include "reference/convert.h"
#include "reference/reference.h"

int32_t kv_width(const hipkv_kv_cache *cache, kv_half half) {
    return half == KV_VALUES && cache->value_dim ? cache->value_dim : cache->key_dim;
}

typedef struct kv_strides {
    int64_t page, row, head;
} kv_strides;

static int64_t given_or(int64_t given, int64_t dense) {
    return given ? given : dense;
}

static kv_strides strides_of(const hipkv_kv_cache *cache, kv_half half) {
    const int64_t heads = cache->num_heads * (cache->layout == HIPKV_KV_COMBINED ? 2 : 1);
    kv_strides strides;
    if (cache->layout == HIPKV_KV_NHD || cache->layout == HIPKV_KV_COMBINED) {
        strides.head = given_or(cache->head_stride, kv_width(cache, half));
        strides.row = given_or(cache->row_stride, heads * strides.head);
        strides.page = given_or(cache->page_stride, cache->page_size * strides.row);
    } else {
        strides.row = given_or(cache->row_stride, kv_width(cache, half));
        strides.head = given_or(cache->head_stride, cache->page_size * strides.row);
        strides.page = given_or(cache->page_stride, heads * strides.head);
    }
    return strides;
}

size_t kv_bytes(const hipkv_kv_cache *cache, kv_half half) {
    return (size_t)(cache->num_pages * strides_of(cache, half).page) *
           hipkv_dtype_size(cache->dtype);
}

char *kv_element(const hipkv_kv_cache *cache, kv_half half, int64_t slot, int64_t head,
                 int64_t column) {
    const kv_strides strides = strides_of(cache, half);
    const int64_t size = (int64_t)hipkv_dtype_size(cache->dtype), x = 16 / size;
    const int64_t rows = cache->page_size, row = slot % rows;
    const bool is_combined = cache->layout == HIPKV_KV_COMBINED;
    int64_t offset =
        slot / rows * strides.page + (is_combined ? 2 * head + half : head) * strides.head;
    if (cache->layout != HIPKV_KV_ROCM_PAGED && cache->layout != HIPKV_KV_SHUFFLED)
        offset += row * strides.row + column;
    else if (half == KV_KEYS)
        offset += (column / x * rows + row) * x + column % x;
    else if (cache->layout == HIPKV_KV_ROCM_PAGED)
        offset += column * rows + row;
    else
        offset += (row / x * kv_width(cache, half) + column) * x + row % x;
    return (char *)(half == KV_KEYS || is_combined ? cache->keys : cache->values) + offset * size;
}

char *kv_scale(const hipkv_kv_cache *cache, kv_half half, int64_t slot, int64_t head) {
    const hipkv_tensor *scales = half == KV_KEYS ? &cache->key_scales : &cache->value_scales;
    if (scales->rank == 3)
        return device_element(scales, slot / cache->page_size, head, slot % cache->page_size);
    return scales->rank ? device_element(scales, scales->shape[0] == 1 ? 0 : head, 0, 0) : NULL;
}

static hipkv_tensor new_scales(const hipkv_kv_cache *cache, kv_scale_kind kind) {
    const tensor_layout layout = (tensor_layout)random_below(LAYOUT_COUNT);
    if (kind == KV_NO_SCALES)
        return (hipkv_tensor){0};
    return fill_normal(
        kind == KV_TOKEN_SCALES
            ? NEW_TENSOR(HIPKV_FP32, layout, cache->num_pages, cache->num_heads, cache->page_size)
            : NEW_TENSOR(HIPKV_FP32, layout, kind == KV_ONE_SCALE ? 1 : cache->num_heads),
        1);
}

void allocate_kv_cache(hipkv_kv_cache *cache, kv_scale_kind scales, int misalignment) {
    const size_t offset = (size_t)misalignment * hipkv_dtype_size(cache->dtype);
    cache->keys = (char *)mirror_alloc(offset + kv_bytes(cache, KV_KEYS)) + offset;
    if (cache->layout != HIPKV_KV_COMBINED)
        cache->values = (char *)mirror_alloc(offset + kv_bytes(cache, KV_VALUES)) + offset;
    cache->key_scales = new_scales(cache, scales);
    cache->value_scales = new_scales(cache, scales);
}

/* The scales do not apply to rows of the cache's own type. */
static stored_number cache_number(const hipkv_kv_cache *cache, kv_half half, int64_t slot,
                                  int64_t head, int64_t column, hipkv_dtype row_dtype) {
    stored_number number = {.dtype = cache->dtype,
                            .is_scaled = cache->key_scales.rank && row_dtype != cache->dtype};
    if (slot >= 0) {
        number.host = mirror_host(kv_element(cache, half, slot, head, column));
        number.scale = get_scale((const float *)kv_scale(cache, half, slot, head));
    }
    return number;
}

static void write_head(const hipkv_kv_set_args *args, kv_half half, int64_t row, int64_t slot,
                       int64_t head) {
    const hipkv_kv_cache *cache = args->cache;
    const hipkv_tensor *tensor = half == KV_KEYS ? &args->keys : &args->values;
    const int width = kv_width(cache, half);
    stored_number *numbers = must_calloc((size_t)width, sizeof *numbers);
    for (int column = 0; column < width; column++)
        numbers[column] = tensor_number(tensor, row, head, column);
    if (cache->key_scales.rank == 3)
        write_number(HIPKV_FP32, mirror_host(kv_scale(cache, half, slot, head)),
                     scale_for_numbers(numbers, width, cache->dtype, args->scaling));
    for (int column = 0; column < width; column++)
        convert_number(numbers[column],
                       cache_number(cache, half, slot, head, column, tensor->dtype), args->flags);
    free(numbers);
}

REFERENCE(kv_set) {
    const hipkv_kv_cache *cache = args->cache;
    for (int64_t row = 0; row < count_live(args->live_count, args->slots.shape[0]); row++) {
        const int64_t slot = written_slot(&args->slots, args->flags, args->reserved_slot,
                                          cache->num_pages * cache->page_size, launch, row);
        for (int64_t head = 0; head < cache->num_heads && slot >= 0; head++) {
            write_head(args, KV_KEYS, row, slot, head);
            write_head(args, KV_VALUES, row, slot, head);
        }
    }
}

static void read_row(const hipkv_kv_cache *cache, kv_half half, int64_t slot,
                     const hipkv_tensor *tensor, int64_t row) {
    for (int64_t head = 0; head < cache->num_heads; head++)
        for (int column = 0; column < kv_width(cache, half); column++)
            convert_number(cache_number(cache, half, slot, head, column, tensor->dtype),
                           tensor_number(tensor, row, head, column), 0);
}

REFERENCE(kv_get) {
    const hipkv_kv_cache *cache = args->cache;
    const int64_t rows = (args->sequences ? &args->keys : &args->slots)->shape[0];
    for (int64_t row = 0; row < rows; row++) {
        const int64_t slot = row < count_live(args->live_count, rows)
                                 ? gathered_slot(&args->slots, args->sequences, cache->page_size,
                                                 cache->num_pages, launch, row, rows)
                                 : -1;
        read_row(cache, KV_KEYS, slot, &args->keys, row);
        read_row(cache, KV_VALUES, slot, &args->values, row);
    }
}
