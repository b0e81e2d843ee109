#include "core/kv_cache.h"

enum { MAX_HEADS = 1 << 16, MAX_HEAD_WIDTH = 1 << 16, RUN_BYTES = 16 };

/* The dimensions of a page that are laid out so far, from the innermost on, in elements. */
typedef struct nest {
    int64_t span;         /* from the first element to the last */
    int64_t dense_stride; /* of the next dimension */
} nest;

/* Adds a dimension, and returns its stride in bytes. Refuses one that would cause overlap. */
static int64_t add_dimension(hk_call *call, const hipkv_kv_cache *cache, nest *inner,
                             const char *name, int64_t given_stride, int64_t count) {
    const int64_t size = hk_dtype_bytes(cache->dtype), extent = hk_max(count, 1);
    const int64_t stride = given_stride ? given_stride : inner->dense_stride;
    hk_check_field_size(call, "cache", name, stride, inner->span,
                        HK_MAX_SPAN_BYTES / size / extent);
    if (call->status)
        return 0;
    *inner = (nest){inner->span + (extent - 1) * stride, extent * stride};
    return stride * size;
}

/* The layouts with an x, in which a head's rows and columns are one dense tile. Returns the stride
 * of a row. */
static int64_t describe_tile(hk_call *call, const hipkv_kv_cache *cache, bool is_values,
                             hk_kv_view *view) {
    const int64_t size = hk_dtype_bytes(cache->dtype), run = RUN_BYTES / size;
    hk_check_field(call, "cache", "row_stride", cache->row_stride, 0, 0);
    if (!is_values) {
        HK_REQUIRE(call, view->width % run == 0,
                   "cache.key_dim is %d; expected a multiple of %d in this layout", view->width,
                   (int)run);
        view->column_run_gap = (int64_t)(cache->page_size - 1) * RUN_BYTES;
        return RUN_BYTES;
    }
    if (cache->layout == HIPKV_KV_ROCM_PAGED) {
        view->column_stride = cache->page_size * size;
        return size;
    }
    HK_REQUIRE(call, cache->page_size % run == 0,
               "cache.page_size is %d; expected a multiple of %d in this layout", cache->page_size,
               (int)run);
    view->column_stride = RUN_BYTES;
    view->row_run_gap = (int64_t)(view->width - 1) * RUN_BYTES;
    return size;
}

static hk_kv_view describe_half(hk_call *call, const hipkv_kv_cache *cache, bool is_values) {
    const int64_t size = hk_dtype_bytes(cache->dtype), rows = cache->page_size;
    const bool is_combined = cache->layout == HIPKV_KV_COMBINED;
    const bool is_heads_first = !is_combined && cache->layout != HIPKV_KV_NHD;
    hk_kv_view view = {.data = is_values && !is_combined ? cache->values : cache->keys,
                       .column_stride = size,
                       .log2_run = __builtin_ctzll(RUN_BYTES / size),
                       .page_size = cache->page_size,
                       .width = is_values ? cache->value_dim : cache->key_dim,
                       .dtype = cache->dtype};
    nest inner = {view.width, view.width};
    int64_t row_stride = 0;
    if (cache->layout == HIPKV_KV_HND) {
        row_stride = add_dimension(call, cache, &inner, "row_stride", cache->row_stride, rows);
    } else if (is_heads_first) {
        row_stride = describe_tile(call, cache, is_values, &view);
        inner.span = inner.dense_stride = view.width * rows;
    }
    view.head_stride = add_dimension(call, cache, &inner, "head_stride", cache->head_stride,
                                     cache->num_heads << is_combined);
    if (!is_heads_first)
        row_stride = add_dimension(call, cache, &inner, "row_stride", cache->row_stride, rows);
    const int64_t page_stride =
        add_dimension(call, cache, &inner, "page_stride", cache->page_stride, cache->num_pages);

    if (is_combined && is_values && view.data)
        view.data += view.head_stride;
    view.head_stride <<= is_combined;
    view.rows = hipkv_addressing_of(cache->page_size, page_stride, row_stride);
    view.is_packed =
        view.column_stride == size &&
        ((uintptr_t)view.data | (uint64_t)(page_stride | row_stride | view.head_stride)) % 16 == 0;
    return view;
}

/* Both have the shape of key_scales. */
static hk_view check_scales(hk_call *call, const char *name, const hipkv_kv_cache *cache,
                            const hipkv_tensor *scales, bool is_written) {
    if (cache->key_scales.rank == 3)
        return hk_check_tensor(call, name, scales,
                               HK_TYPE(HIPKV_FP32) | (is_written ? HK_OUTPUT : 0),
                               HK_SHAPE(cache->num_pages, cache->num_heads, cache->page_size))
            .view;
    const int64_t count = cache->key_scales.shape[0] == 1 ? 1 : cache->num_heads;
    const hk_view shared =
        hk_check_tensor(call, name, scales, HK_TYPE(HIPKV_FP32), HK_SHAPE(count)).view;
    return (hk_view){.data = shared.data, .strides = {0, shared.strides[0]}, .dtype = HIPKV_FP32};
}

static void check_geometry(hk_call *call, const hipkv_kv_cache *cache) {
    hk_check_supported(call, "cache", "layout", cache->layout, 1, HIPKV_KV_NHD, HIPKV_KV_COMBINED);
    hk_check_dtype(call, "cache", cache->dtype, HK_FLOAT_TYPES);
    hk_check_field_size(call, "cache", "page_size", cache->page_size, 1, HIPKV_MAX_SLOTS);
    hk_check_field_size(call, "cache", "num_pages", cache->num_pages, 0,
                        HIPKV_MAX_SLOTS / hk_max(cache->page_size, 1));
    hk_check_field_size(call, "cache", "num_heads", cache->num_heads, 1, MAX_HEADS);
    hk_check_field_size(call, "cache", "key_dim", cache->key_dim, 1, MAX_HEAD_WIDTH);
    hk_check_field_size(call, "cache", "value_dim", cache->value_dim, 1, MAX_HEAD_WIDTH);
    if (cache->layout != HIPKV_KV_COMBINED)
        return;
    hk_check_field(call, "cache", "value_dim", cache->value_dim, cache->key_dim, cache->key_dim);
    HK_REQUIRE(call, !cache->values, "cache.values is set; expected null in the combined layout");
}

hk_kv_cache hk_check_kv_cache(hk_call *call, const hipkv_kv_cache *cache, bool has_rows,
                              bool is_written) {
    hk_kv_cache checked = {0};
    hipkv_kv_cache *given = &checked.given;
    hk_read_struct(call, "cache", given, sizeof *given, cache);
    if (!given->value_dim)
        given->value_dim = given->key_dim;
    check_geometry(call, given);
    const size_t size = (size_t)hk_dtype_bytes(given->dtype);
    const bool needs_data = has_rows && given->num_pages > 0;
    hk_check_pointer(call, "cache.keys", given->keys, size, needs_data);
    hk_check_pointer(call, "cache.values", given->values, size,
                     needs_data && given->layout != HIPKV_KV_COMBINED);
    if (call->status)
        return (hk_kv_cache){0};

    checked.keys = describe_half(call, given, false);
    checked.values = describe_half(call, given, true);
    if (hk_is_given(&given->key_scales) || hk_is_given(&given->value_scales)) {
        HK_REQUIRE(call, size == 1, "cache has scales; expected none, since it is not fp8");
        checked.has_token_scales = given->key_scales.rank == 3;
        checked.has_shared_scales = !checked.has_token_scales;
        checked.keys.scales =
            check_scales(call, "cache.key_scales", given, &given->key_scales, is_written);
        checked.values.scales =
            check_scales(call, "cache.value_scales", given, &given->value_scales, is_written);
    }
    return call->status ? (hk_kv_cache){0} : checked;
}
