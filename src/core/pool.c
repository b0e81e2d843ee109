#include "core/pool.h"

#include <inttypes.h>

enum { MAX_LAYERS = 1 << 16 };
#define MAX_PAGE_BYTES (INT64_C(1) << 40)

static int64_t row_stride_of(const hipkv_pool *pool) {
    return pool->row_stride ? pool->row_stride : pool->row_bytes;
}

int64_t hk_pool_page_bytes(const hipkv_pool *pool) {
    return (pool->page_size - 1) * row_stride_of(pool) + pool->row_bytes;
}

static int64_t layer_span_of(const hipkv_pool *pool) {
    return (hk_max(pool->num_pages, 1) - 1) * pool->page_stride + hk_pool_page_bytes(pool);
}

char *hk_pool_layer(const hipkv_pool *pool, int32_t layer) {
    return pool->layers ? pool->layers[layer] : (char *)pool->data + layer * pool->layer_stride;
}

/* Fills in the default strides, and refuses any that would make two pages overlap. */
static void check_strides(hk_call *call, const char *name, hipkv_pool *pool,
                          int64_t default_page_stride) {
    const int64_t page_bytes = hk_pool_page_bytes(pool), pages = hk_max(pool->num_pages, 1);
    if (!pool->page_stride)
        pool->page_stride = default_page_stride;
    hk_check_field_size(call, name, "page_stride", pool->page_stride, page_bytes,
                        HK_MAX_SPAN_BYTES / pages);
    if (pool->layers)
        hk_check_field(call, name, "layer_stride", pool->layer_stride, 0, 0);
    if (pool->layers || call->status)
        return;
    if (!pool->layer_stride)
        pool->layer_stride = pages * pool->page_stride;
    hk_check_field_size(call, name, "layer_stride", pool->layer_stride, page_bytes,
                        HK_MAX_SPAN_BYTES / pool->num_layers);
    if (call->status)
        return;
    const int64_t page_span = (pool->num_layers - 1) * pool->layer_stride + page_bytes;
    HK_REQUIRE(call, pool->layer_stride >= layer_span_of(pool) || pool->page_stride >= page_span,
               "%s has layer_stride %" PRId64 " and page_stride %" PRId64
               "; expected its layers not to overlap",
               name, pool->layer_stride, pool->page_stride);
}

static void check_rows(hk_call *call, const char *name, const hipkv_pool *pool,
                       const hk_format *format) {
    if (call->status)
        return;
    const hk_row_layout layout = hk_row_layout_of(format);
    const int32_t row_bytes = layout.row_bytes + layout.page_scale_bytes;
    const int64_t most = MAX_PAGE_BYTES / pool->page_size;
    hk_check_field_size(call, name, "row_bytes", pool->row_bytes, 1, most);
    if (row_bytes)
        hk_check_supported(call, name, "row_bytes", pool->row_bytes, 1, row_bytes, row_bytes);
    hk_check_supported(call, name, "row_stride", row_stride_of(pool), pool->row_bytes,
                       pool->row_bytes, hk_has_dense_rows(format) ? pool->row_bytes : most);
}

hk_pool hk_check_pool(hk_call *call, const char *name, const hipkv_pool *given, bool has_pairs) {
    hipkv_pool pool;
    hk_read_struct(call, name, &pool, sizeof pool, given);
    pool.num_layers += !pool.num_layers;
    pool.page_size += !pool.page_size;
    hk_check_field(call, name, "flags", pool.flags, 0, 0);
    hk_check_field_size(call, name, "num_layers", pool.num_layers, 1, MAX_LAYERS);
    hk_check_field_size(call, name, "page_size", pool.page_size, 1, HIPKV_MAX_SLOTS);
    hk_check_field_size(call, name, "num_pages", pool.num_pages, 0,
                        HIPKV_MAX_SLOTS / pool.page_size);
    const hk_format *format = hk_check_format(call, name, pool.format, 0, pool.page_size);
    const hk_row_layout layout = hk_row_layout_of(format);
    check_rows(call, name, &pool, format);
    HK_REQUIRE(call, !pool.data || !pool.layers, "%s has both data and layers; expected one", name);
    if (call->status)
        return (hk_pool){0};
    const int64_t row_stride = row_stride_of(&pool) - layout.page_scale_bytes;
    check_strides(call, name, &pool, hk_default_page_stride(format, pool.page_size, row_stride));
    const bool is_required = has_pairs && pool.num_pages > 0;
    if (!pool.layers)
        hk_check_pointer(call, name, pool.data, 1, is_required);
    for (int32_t i = 0; pool.layers && i < pool.num_layers && !call->status; i++)
        HK_REQUIRE(call, pool.layers[i] || !is_required || call->launch.plan,
                   "%s.layers[%" PRId32 "] is null; expected device or pinned memory", name, i);
    if (call->status)
        return (hk_pool){0};
    return (hk_pool){pool, format, row_stride, layout.page_scale_bytes};
}

/* A kernel that touched pageable memory would end the process's GPU context. Where the runtime does
 * not even know the indices, its word is not taken. */
static void check_layer_end(hk_call *call, const hk_device *device, const char *name,
                            const hipkv_pool *pool, int32_t layer, bool is_last_byte) {
    const hk_memory memory = hk_platform_locate(hk_pool_layer(pool, layer) +
                                                (is_last_byte ? layer_span_of(pool) - 1 : 0));
    if (memory.kind == HK_MEMORY_DEVICE && memory.device != device->index)
        hk_fail(call, HIPKV_ERROR_WRONG_DEVICE,
                "layer %" PRId32 " of %s is on device %d; the current device is %d", layer, name,
                memory.device, device->index);
    if (memory.kind == HK_MEMORY_PAGEABLE &&
        hk_platform_locate(call->witness).kind != HK_MEMORY_PAGEABLE)
        hk_fail(call, HIPKV_ERROR_WRONG_DEVICE,
                "layer %" PRId32 " of %s %s in pageable memory; expected device or pinned memory",
                layer, name, is_last_byte ? "ends" : "starts");
}

/* An allocation's two ends stand for the whole. Each listed layer is an allocation. */
void hk_check_pool_reach(hk_call *call, const char *name, const hipkv_pool *pool) {
    const hk_device *device = hk_current_device(call);
    if (!device || call->launch.plan || pool->num_pages == 0)
        return;
    const int32_t together = pool->layers ? 1 : pool->num_layers;
    for (int32_t first = 0; first < pool->num_layers && !call->status; first += together) {
        check_layer_end(call, device, name, pool, first, false);
        check_layer_end(call, device, name, pool, first + together - 1, true);
    }
}
