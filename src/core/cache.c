#include "core/cache.h"

#include <float.h>
#include <inttypes.h>

enum { MAX_ROW_WIDTH = 1 << 20 };

/* A row is nope_dim e4m3, then row_scale_bytes of scales, then rope_dim bf16. After a page's rows
 * come page_scale_bytes of scales for each, and a usual page is padded to page_multiple bytes. */
typedef struct scaled_format {
    int32_t nope_dim, rope_dim;
    hk_scale_kind scale_kind;
    int32_t row_scale_bytes, page_scale_bytes, page_multiple;
} scaled_format;

static const scaled_format scaled_formats[] = {
    [HIPKV_FORMAT_PLAIN] = {.page_multiple = 1},
    [HIPKV_FORMAT_DEEPSEEK_V32] = {512, 64, HK_SCALE_FP32_PER_128, 16, 0, 1},
    [HIPKV_FORMAT_DEEPSEEK_V4] = {448, 64, HK_SCALE_E8M0_PER_64, 0, 8, 576},
    [HIPKV_FORMAT_INDEXER] = {128, 0, HK_SCALE_FP32_PER_128, 0, 4, 1},
    [HIPKV_FORMAT_INDEXER_SHUFFLED] = {128, 0, HK_SCALE_FP32_PER_128, 0, 4, 1},
};

static int32_t row_bytes_of(const scaled_format *format) {
    return format->nope_dim + format->row_scale_bytes + 2 * format->rope_dim;
}

static int64_t padded_scale_bytes(const scaled_format *format, int64_t page_size) {
    return hk_ceil_div(page_size * format->page_scale_bytes, format->page_multiple) *
           format->page_multiple;
}

static void check_whole_tiles(hk_call *call, const char *name, hipkv_format format,
                              int32_t page_size) {
    HK_REQUIRE(call, format != HIPKV_FORMAT_INDEXER_SHUFFLED || page_size % 16 == 0,
               "%s.page_size is %" PRId32 "; expected a multiple of 16 in the shuffled format",
               name, page_size);
}

static void describe_plain_row(hk_call *call, const char *name, uint32_t allowed, hk_cache *cache) {
    const hipkv_cache *given = &cache->given;
    hk_check_dtype(call, name, given->dtype, allowed);
    hk_check_field_size(call, name, "nope_dim", given->nope_dim, 1, MAX_ROW_WIDTH);
    hk_check_field_size(call, name, "rope_dim", given->rope_dim, 0, MAX_ROW_WIDTH);
    if (call->status)
        return;
    hk_cache_view *view = &cache->view;
    view->width = given->nope_dim + given->rope_dim;
    cache->row_bytes = view->width * hk_dtype_bytes(given->dtype);
    if (HK_TYPE(given->dtype) & HK_FP8_TYPES) {
        view->fp8_width = view->width;
        view->fp8_dtype = given->dtype;
        view->scale_kind = given->scale ? HK_SCALE_TENSOR : HK_SCALE_NONE;
        view->scales = (char *)given->scale;
    } else {
        view->dtype_16bit = given->dtype;
    }
}

static void describe_scaled_row(hk_call *call, const char *name, const scaled_format *format,
                                hk_cache *cache) {
    const hipkv_cache *given = &cache->given;
    hk_check_dtype(call, name, given->dtype, HK_E4M3_TYPES);
    hk_check_supported(call, name, "nope_dim", given->nope_dim, 1, format->nope_dim,
                       format->nope_dim);
    hk_check_supported(call, name, "rope_dim", given->rope_dim, 0, format->rope_dim,
                       format->rope_dim);
    cache->view = (hk_cache_view){.width = format->nope_dim + format->rope_dim,
                                  .fp8_width = format->nope_dim,
                                  .fp8_dtype = given->dtype,
                                  .dtype_16bit = HIPKV_BF16,
                                  .offset_16bit = format->nope_dim + format->row_scale_bytes,
                                  .scale_kind = format->scale_kind};
    cache->row_bytes = row_bytes_of(format);
}

/* Fills in the usual strides, and refuses any that would make two slots overlap. */
static void check_strides(hk_call *call, const char *name, const scaled_format *format,
                          hk_cache *cache) {
    hipkv_cache *given = &cache->given;
    const int64_t size = hk_dtype_bytes(given->dtype), row = cache->row_bytes / size;
    const int64_t most = HK_MAX_SPAN_BYTES / size;
    if (!given->row_stride)
        given->row_stride = row;
    HK_SUPPORT(call, given->row_stride > 0,
               "%s.row_stride is %" PRId64 "; expected each row to follow the one before", name,
               given->row_stride);
    if (format->page_scale_bytes)
        hk_check_supported(call, name, "row_stride", given->row_stride, row, row, row);
    else
        hk_check_field_size(call, name, "row_stride", given->row_stride, row,
                            most / given->page_size);
    if (call->status)
        return;
    const int64_t rows = given->page_size * given->row_stride;
    const int64_t scales = (int64_t)given->page_size * format->page_scale_bytes;
    if (!given->page_stride)
        given->page_stride = rows + padded_scale_bytes(format, given->page_size);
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

static void describe_addressing(const scaled_format *format, hk_cache *cache) {
    const hipkv_cache *given = &cache->given;
    hk_cache_view *view = &cache->view;
    const int64_t size = hk_dtype_bytes(given->dtype);
    const int64_t page_stride = given->page_stride * size, row_stride = given->row_stride * size;
    view->data = given->data;
    view->rows = hipkv_addressing_of(given->page_size, page_stride, row_stride);
    view->num_slots = (int32_t)(given->num_pages * given->page_size);
    view->is_aligned = ((uintptr_t)given->data | (uint64_t)(page_stride | row_stride)) % 16 == 0;
    if (format->row_scale_bytes && view->data) {
        view->scales = view->data + format->nope_dim;
        view->scale_rows = view->rows;
    } else if (format->page_scale_bytes && view->data) {
        view->scales = view->data + given->page_size * row_stride;
        view->scale_rows =
            hipkv_addressing_of(given->page_size, page_stride, format->page_scale_bytes);
    }
}

static hk_cache check_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                            hipkv_format first_format, hipkv_format last_format, uint32_t allowed,
                            bool has_rows) {
    hk_cache checked = {0};
    const hipkv_cache *given = &checked.given;
    hk_read_struct(call, name, &checked.given, sizeof checked.given, cache);
    hk_check_supported(call, name, "format", given->format, INT32_MIN, first_format, last_format);
    hk_check_field_size(call, name, "page_size", given->page_size, 1, HIPKV_MAX_SLOTS);
    if (call->status)
        return (hk_cache){0};
    hk_check_field_size(call, name, "num_pages", given->num_pages, 0,
                        HIPKV_MAX_SLOTS / given->page_size);

    const scaled_format *format = &scaled_formats[given->format];
    if (given->format == HIPKV_FORMAT_PLAIN)
        describe_plain_row(call, name, allowed, &checked);
    else
        describe_scaled_row(call, name, format, &checked);
    HK_REQUIRE(call, !given->scale || checked.view.scale_kind == HK_SCALE_TENSOR,
               "%s.scale is set; expected null, since only a plain fp8 cache has one", name);
    hk_check_pointer(call, "the cache's scale", given->scale, sizeof(float), false);
    hk_check_pointer(call, name, given->data, (size_t)hk_dtype_bytes(given->dtype),
                     has_rows && given->num_pages > 0);
    if (!call->status)
        check_strides(call, name, format, &checked);
    if (call->status)
        return (hk_cache){0};
    describe_addressing(format, &checked);
    return checked;
}

hk_cache hk_check_cache(hk_call *call, const char *name, const hipkv_cache *cache, uint32_t allowed,
                        bool has_rows) {
    return check_cache(call, name, cache, HIPKV_FORMAT_PLAIN, HIPKV_FORMAT_DEEPSEEK_V4, allowed,
                       has_rows);
}

hk_cache hk_check_indexer_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                                bool has_rows) {
    const hk_cache checked = check_cache(call, name, cache, HIPKV_FORMAT_INDEXER,
                                         HIPKV_FORMAT_INDEXER_SHUFFLED, 0, has_rows);
    check_whole_tiles(call, name, checked.given.format, checked.given.page_size);
    return checked;
}

hk_format_bytes hk_check_format_bytes(hk_call *call, const char *name, hipkv_format format,
                                      int32_t page_size) {
    hk_check_supported(call, name, "format", format, INT32_MIN, HIPKV_FORMAT_PLAIN,
                       HIPKV_FORMAT_INDEXER_SHUFFLED);
    check_whole_tiles(call, name, format, page_size);
    if (call->status)
        return (hk_format_bytes){0};
    const scaled_format *scaled = &scaled_formats[format];
    const int32_t apart = scaled->page_scale_bytes;
    return (hk_format_bytes){row_bytes_of(scaled) + apart, apart,
                             padded_scale_bytes(scaled, page_size) - (int64_t)page_size * apart};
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
                               float usual_least_amax) {
    const float largest = hk_largest_value(dtype);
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
        given.least_amax = usual_least_amax;
    if (given.least_scale < FLT_MIN)
        given.least_scale = FLT_MIN;
    return given;
}
