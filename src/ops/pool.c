#include <hipkv/pool.h>
#include <inttypes.h>

#include "core/tensor.h"
#include "kernels/pool_copy.h"

enum { MAX_LAYERS = 1 << 16 };
#define MAX_PAGE_BYTES (INT64_C(1) << 40)

/* One side of a call, as the caller gave it. */
typedef struct side_args {
    const char *pool_name, *indices_name;
    const hipkv_pool *pool;
    const hipkv_tensor *indices;
} side_args;

static int64_t page_bytes_of(const hipkv_pool *pool) {
    return pool->page_size * pool->row_bytes;
}

static int64_t layer_span_of(const hipkv_pool *pool) {
    return (hk_max(pool->num_pages, 1) - 1) * pool->page_stride + page_bytes_of(pool);
}

static char *layer_of(const hipkv_pool *pool, int32_t layer) {
    return pool->layers ? pool->layers[layer] : (char *)pool->data + layer * pool->layer_stride;
}

/* Fills in the usual strides, and refuses any that would make two pages overlap. */
static void check_strides(hk_call *call, const char *name, hipkv_pool *pool) {
    const int64_t page_bytes = page_bytes_of(pool), pages = hk_max(pool->num_pages, 1);
    if (!pool->page_stride)
        pool->page_stride = page_bytes;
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

/* Returns the pool with its defaults filled in; all zeros if it was refused. */
static hipkv_pool check_pool(hk_call *call, const char *name, const hipkv_pool *given,
                             bool has_pairs) {
    hipkv_pool pool;
    hk_read_struct(call, name, &pool, sizeof pool, given);
    pool.num_layers += !pool.num_layers;
    pool.page_size += !pool.page_size;
    hk_check_field(call, name, "flags", pool.flags, 0, 0);
    hk_check_field_size(call, name, "num_layers", pool.num_layers, 1, MAX_LAYERS);
    hk_check_field_size(call, name, "page_size", pool.page_size, 1, HIPKV_MAX_SLOTS);
    hk_check_field_size(call, name, "num_pages", pool.num_pages, 0,
                        HIPKV_MAX_SLOTS / pool.page_size);
    hk_check_field_size(call, name, "row_bytes", pool.row_bytes, 1,
                        MAX_PAGE_BYTES / pool.page_size);
    HK_REQUIRE(call, !pool.data || !pool.layers, "%s has both data and layers; expected one", name);
    if (!call->status)
        check_strides(call, name, &pool);
    const bool is_required = has_pairs && pool.num_pages > 0;
    if (!pool.layers)
        hk_check_pointer(call, name, pool.data, 1, is_required);
    for (int32_t i = 0; pool.layers && i < pool.num_layers && !call->status; i++)
        HK_REQUIRE(call, pool.layers[i] || !is_required || call->launch.plan,
                   "%s.layers[%" PRId32 "] is null; expected device or pinned memory", name, i);
    return call->status ? (hipkv_pool){0} : pool;
}

/* A kernel that touched pageable memory would end the process's GPU context. Where the runtime does
 * not even know the indices, its word is not taken. */
static void check_layer_end(hk_call *call, const hk_device *device, const char *name,
                            const hipkv_pool *pool, int32_t layer, bool is_last_byte) {
    const hk_memory memory =
        hk_platform_locate(layer_of(pool, layer) + (is_last_byte ? layer_span_of(pool) - 1 : 0));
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
static void check_reach(hk_call *call, const char *name, const hipkv_pool *pool) {
    const hk_device *device = hk_current_device(call);
    if (!device || call->launch.plan || pool->num_pages == 0)
        return;
    const int32_t together = pool->layers ? 1 : pool->num_layers;
    for (int32_t first = 0; first < pool->num_layers && !call->status; first += together) {
        check_layer_end(call, device, name, pool, first, false);
        check_layer_end(call, device, name, pool, first + together - 1, true);
    }
}

static void describe_side(hk_pool_side *side, const hipkv_pool *pool, bool moves_rows,
                          int32_t first_layer, int32_t layers) {
    const int32_t units_a_page = moves_rows ? pool->page_size : 1;
    side->units = hipkv_addressing_of(units_a_page, pool->page_stride, pool->row_bytes);
    side->num_units = (int32_t)(pool->num_pages * units_a_page);
    side->is_listed = pool->layers != NULL;
    side->layer_stride = pool->layer_stride;
    for (int32_t i = 0; i < (pool->layers ? layers : 1) && (pool->layers || pool->data); i++)
        side->layers[i] = layer_of(pool, first_layer + i);
}

/* Zeroes if `source` is null. */
static hipkv_status move(hk_call *call, bool moves_rows, const side_args *source,
                         const side_args *destination, const int32_t *live_count) {
    const hk_tensor to_indices = hk_check_tensor(
        call, destination->indices_name, destination->indices, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t pairs = to_indices.shape[0];
    const hipkv_pool to = check_pool(call, destination->pool_name, destination->pool, pairs > 0);
    hk_pool_copy_params params = {.pairs = hk_check_rows(call, pairs, live_count),
                                  .unit_bytes = moves_rows ? to.row_bytes : page_bytes_of(&to),
                                  .fault_kind = moves_rows ? HIPKV_FAULT_SLOT : HIPKV_FAULT_PAGE,
                                  .to.indices = to_indices.view};
    hipkv_pool from = {0};
    if (source) {
        params.from.indices = hk_check_tensor(call, source->indices_name, source->indices,
                                              HK_INDEX_TYPES, HK_SHAPE(pairs))
                                  .view;
        from = check_pool(call, source->pool_name, source->pool, pairs > 0);
        hk_check_field(call, "source", "num_layers", from.num_layers, to.num_layers, to.num_layers);
        hk_check_field(call, "source", moves_rows ? "row_bytes" : "page_size * row_bytes",
                       moves_rows ? from.row_bytes : page_bytes_of(&from), params.unit_bytes,
                       params.unit_bytes);
    }
    if (call->status || pairs == 0)
        return hk_end(call);
    const int64_t chunks = hk_max(hk_ceil_div(params.unit_bytes, HK_POOL_CHUNK_BYTES), 1);
    hk_check_limit(call, "the number of indices times num_layers", pairs * to.num_layers,
                   INT32_MAX / chunks);
    check_reach(call, destination->pool_name, &to);
    if (source)
        check_reach(call, source->pool_name, &from);

    params.chunks = hk_divisor_of(chunks);
    params.log2_lanes = hk_copy_log2_lanes(params.unit_bytes);
    const int32_t most = to.layers || from.layers ? HK_POOL_LISTED_LAYERS : to.num_layers;
    for (int32_t first = 0; first < to.num_layers && !call->status; first += most) {
        const int32_t layers = (int32_t)hk_min(most, to.num_layers - first);
        params.layers = hk_divisor_of(layers);
        describe_side(&params.to, &to, moves_rows, first, layers);
        if (source)
            describe_side(&params.from, &from, moves_rows, first, layers);
        hk_launch(call, &hk_pool_copy_kernel,
                  hk_copy_blocks(pairs * layers * chunks, params.log2_lanes), &params);
    }
    return hk_end(call);
}

#define SIDE(args, pool, indices) (&(side_args){#pool, #indices, (args).pool, &(args).indices})

hipkv_status hipkv_copy_pages(const hipkv_copy_pages_args *given, const hipkv_launch *launch) {
    hipkv_copy_pages_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    return move(&call, false, SIDE(args, source, source_pages),
                SIDE(args, destination, destination_pages), args.live_count);
}

hipkv_status hipkv_copy_rows(const hipkv_copy_rows_args *given, const hipkv_launch *launch) {
    hipkv_copy_rows_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    return move(&call, true, SIDE(args, source, source_slots),
                SIDE(args, destination, destination_slots), args.live_count);
}

hipkv_status hipkv_zero_pages(const hipkv_zero_pages_args *given, const hipkv_launch *launch) {
    hipkv_zero_pages_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    return move(&call, false, NULL, SIDE(args, pool, pages), args.live_count);
}
