#include "core/cache.h"

#include <float.h>
#include <inttypes.h>

enum { LOG2_MAX_ROW_WIDTH = 21, MAX_PART_WIDTH = 1 << (LOG2_MAX_ROW_WIDTH - 1) };

static void describe_plain_row(hk_call *call, const char *name, uint32_t allowed, hk_cache *cache) {
    const hipkv_cache *given = &cache->given;
    hk_check_dtype(call, name, given->dtype, allowed);
    hk_check_field_size(call, name, "nope_dim", given->nope_dim, 1, MAX_PART_WIDTH);
    hk_check_field_size(call, name, "rope_dim", given->rope_dim, 0, MAX_PART_WIDTH);
    if (call->status)
        return;
    hk_cache_view *view = &cache->view;
    view->width = given->nope_dim + given->rope_dim;
    view->log2_group_width = LOG2_MAX_ROW_WIDTH;
    cache->row_bytes = view->width * hk_dtype_bytes(given->dtype);
    if (HK_TYPE(given->dtype) & HK_FP8_TYPES) {
        view->code_width = view->width;
        view->code_dtype = given->dtype;
        view->scale_type = given->scale ? HK_SCALE_TENSOR : HK_SCALE_NONE;
        view->scales = (char *)given->scale;
    } else {
        view->dtype_16bit = given->dtype;
    }
}

static void describe_scaled_row(hk_call *call, const char *name, hk_cache *cache) {
    const hipkv_cache *given = &cache->given;
    const hk_format *format = cache->format;
    const hk_row_layout layout = hk_row_layout_of(format);
    hk_check_dtype(call, name, given->dtype, format->code_types);
    hk_check_supported(call, name, "nope_dim", given->nope_dim, 1, format->nope_dim,
                       format->nope_dim);
    hk_check_supported(call, name, "rope_dim", given->rope_dim, 0, format->rope_dim,
                       format->rope_dim);
    cache->view = (hk_cache_view){.width = format->nope_dim + format->rope_dim,
                                  .code_width = format->code_width,
                                  .code_dtype = given->dtype,
                                  .dtype_16bit = HIPKV_BF16,
                                  .offset_16bit = layout.offset_16bit,
                                  .scale_type = format->scale_type,
                                  .log2_group_width = __builtin_ctz((unsigned)format->group_width),
                                  .num_scales = (int16_t)layout.num_scales,
                                  .zero_bytes = (int16_t)format->zero_bytes};
    cache->row_bytes = layout.row_bytes;
}

/* Fills in the default strides, and refuses any that would make two slots overlap. */
static void check_strides(hk_call *call, const char *name, hk_cache *cache) {
    const int32_t page_scale_bytes = hk_row_layout_of(cache->format).page_scale_bytes;
    hipkv_cache *given = &cache->given;
    const int64_t size = hk_dtype_bytes(given->dtype), row = cache->row_bytes / size;
    const int64_t most = HK_MAX_SPAN_BYTES / size;
    if (!given->row_stride)
        given->row_stride = row;
    HK_SUPPORT(call, given->row_stride > 0 || row == 0,
               "%s.row_stride is %" PRId64 "; expected each row to follow the one before", name,
               given->row_stride);
    if (hk_has_dense_rows(cache->format))
        hk_check_supported(call, name, "row_stride", given->row_stride, row, row, row);
    else
        hk_check_field_size(call, name, "row_stride", given->row_stride, row,
                            most / given->page_size);
    if (call->status)
        return;
    const int64_t rows = given->page_size * given->row_stride;
    const int64_t scales = (int64_t)given->page_size * page_scale_bytes;
    if (!given->page_stride)
        given->page_stride =
            hk_default_page_stride(cache->format, given->page_size, given->row_stride * size) /
            size;
    const bool is_rows_first =
        given->page_stride >= row && given->page_size > 1 &&
        given->page_stride <= given->row_stride / hk_max(given->num_pages, 2);
    HK_SUPPORT(call, given->page_stride > 0 && !is_rows_first,
               "%s.page_stride is %" PRId64 "; expected each page to follow the one before", name,
               given->page_stride);
    hk_check_field_size(call, name, "page_stride", given->page_stride,
                        rows - given->row_stride + row + scales,
                        most / hk_max(given->num_pages, 1));
}

static void describe_addressing(hk_cache *cache) {
    const hipkv_cache *given = &cache->given;
    hk_cache_view *view = &cache->view;
    const int64_t size = hk_dtype_bytes(given->dtype);
    const int64_t page_stride = given->page_stride * size, row_stride = given->row_stride * size;
    view->data = given->data;
    view->rows = hipkv_addressing_of(given->page_size, page_stride, row_stride);
    view->num_slots = (int32_t)(given->num_pages * given->page_size);
    view->is_aligned = ((uintptr_t)given->data | (uint64_t)(page_stride | row_stride)) % 16 == 0;
    if (!hk_has_own_scales(cache->format) || !view->data)
        return;
    const hk_row_layout layout = hk_row_layout_of(cache->format);
    if (layout.page_scale_bytes) {
        view->scales = view->data + given->page_size * row_stride;
        view->scale_rows =
            hipkv_addressing_of(given->page_size, page_stride, layout.page_scale_bytes);
    } else {
        view->scales = view->data + layout.code_bytes;
        view->scale_rows = view->rows;
    }
}

static hk_cache check_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                            hipkv_format_family family, uint32_t allowed, bool has_rows) {
    hk_cache checked = {0};
    const hipkv_cache *given = &checked.given;
    hk_read_struct(call, name, &checked.given, sizeof checked.given, cache);
    checked.format = hk_check_format(call, name, given->format, family, given->page_size);
    const hk_cache refused = {.format = checked.format};
    hk_check_field_size(call, name, "page_size", given->page_size, 1, HIPKV_MAX_SLOTS);
    if (call->status)
        return refused;
    hk_check_field_size(call, name, "num_pages", given->num_pages, 0,
                        HIPKV_MAX_SLOTS / given->page_size);

    if (hk_has_own_scales(checked.format))
        describe_scaled_row(call, name, &checked);
    else
        describe_plain_row(call, name, allowed, &checked);
    HK_REQUIRE(call, !given->scale || checked.view.scale_type == HK_SCALE_TENSOR,
               "%s.scale is set; expected null, since only a plain fp8 cache has one", name);
    hk_check_pointer(call, "the cache's scale", given->scale, sizeof(float), false);
    hk_check_pointer(call, name, given->data, (size_t)hk_dtype_bytes(given->dtype),
                     has_rows && given->num_pages > 0);
    if (!call->status)
        check_strides(call, name, &checked);
    if (call->status)
        return refused;
    describe_addressing(&checked);
    return checked;
}

hk_cache hk_check_cache(hk_call *call, const char *name, const hipkv_cache *cache, uint32_t allowed,
                        bool has_rows) {
    return check_cache(call, name, cache, HIPKV_FAMILY_MLA, allowed, has_rows);
}

hk_cache hk_check_indexer_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                                bool has_rows) {
    return check_cache(call, name, cache, HIPKV_FAMILY_INDEXER, 0, has_rows);
}

int64_t hk_check_reserved_slot(hk_call *call, uint32_t flags, int64_t reserved_slot) {
    if (flags & HIPKV_WRITE_SKIP_RESERVED)
        return reserved_slot;
    HK_REQUIRE(call, reserved_slot == 0,
               "reserved_slot is %" PRId64 "; expected HIPKV_WRITE_SKIP_RESERVED with it",
               reserved_slot);
    return -1;
}

hipkv_scaling hk_check_scaling(hk_call *call, hipkv_scaling given, hipkv_dtype dtype,
                               float default_least_amax) {
    /* Bytes hold e2m1. */
    const float largest = dtype == HIPKV_UINT8 ? 6 : hk_largest_value(dtype);
    HK_REQUIRE(call, given.divisor == 0 || (given.divisor >= 2 && given.divisor <= largest),
               "scaling.divisor is %g; expected 2 to %g", given.divisor, largest);
    HK_REQUIRE(call, given.least_amax >= 0 && given.least_amax <= 1,
               "scaling.least_amax is %g; expected 0 to 1", given.least_amax);
    HK_REQUIRE(call, given.least_scale >= 0 && given.least_scale <= 1,
               "scaling.least_scale is %g; expected 0 to 1", given.least_scale);
    hk_check_range(call, "scaling.is_power_of_two", given.is_power_of_two, 0, 1);
    if (given.divisor == 0)
        given.divisor = dtype == HIPKV_FP8_E4M3_FNUZ ? 224 : largest;
    if (given.least_amax == 0)
        given.least_amax = default_least_amax;
    if (given.least_scale < FLT_MIN)
        given.least_scale = FLT_MIN;
    return given;
}
