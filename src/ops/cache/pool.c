#include "core/pool.h"

#include <inttypes.h>

#include "params/cache/pool_copy.h"

/* One side of a call, as the caller gave it. */
typedef struct side_args {
    const char *pool_name, *indices_name;
    const hipkv_pool *pool;
    const hipkv_tensor *indices;
} side_args;

static hk_pool check_side(hk_call *call, const side_args *side, bool moves_rows, int64_t pairs) {
    const hk_pool pool = hk_check_pool(call, side->pool_name, side->pool, pairs > 0);
    /* The gaps between rows may hold other layers. */
    HK_SUPPORT(call,
               moves_rows ||
                   hk_pool_page_bytes(&pool.given) == pool.given.page_size * pool.given.row_bytes,
               "%s.row_stride is %" PRId32 "; expected no gaps between the rows of a whole page",
               side->pool_name, pool.given.row_stride);
    return pool;
}

static bool is_shuffled(const hk_pool *pool) {
    return pool->format->shuffled_rows > 0;
}

static void check_alike(hk_call *call, const hk_pool *source, const hk_pool *destination,
                        bool moves_rows) {
    const hipkv_pool *from = &source->given, *to = &destination->given;
    if (call->status)
        return;
    hk_check_field(call, "source", "num_layers", from->num_layers, to->num_layers, to->num_layers);
    if (moves_rows) {
        hk_check_field(call, "source", "row_bytes", from->row_bytes, to->row_bytes, to->row_bytes);
    } else {
        const int64_t bytes = hk_pool_page_bytes(to);
        hk_check_field(call, "source", "page_size * row_bytes", hk_pool_page_bytes(from), bytes,
                       bytes);
    }
    /* A pool with no format may hold whole pages of any. */
    const bool rows_differ =
        source->scale_bytes != destination->scale_bytes ||
        (from->format && to->format && source->format->family == HIPKV_FAMILY_MLA) ||
        hk_has_mxfp4(source->format) != hk_has_mxfp4(destination->format);
    if (moves_rows ? rows_differ : from->format && to->format)
        HK_SUPPORT(call, from->format == to->format,
                   "source.format is %" PRId32 "; expected %" PRId32, from->format, to->format);
}

static void describe_side(hk_pool_side *side, const hk_pool *checked, bool moves_rows,
                          int32_t first_layer, int32_t layers) {
    const hipkv_pool *pool = &checked->given;
    const int32_t units_a_page = moves_rows ? pool->page_size : 1;
    side->units = hipkv_addressing_of(units_a_page, pool->page_stride, checked->row_stride);
    side->num_units = (int32_t)(pool->num_pages * units_a_page);
    side->is_listed = pool->layers != NULL;
    side->layer_stride = pool->layer_stride;
    for (int32_t i = 0; i < (pool->layers ? layers : 1) && (pool->layers || pool->data); i++)
        side->layers[i] = hk_pool_layer(pool, first_layer + i);
}

static hk_pool_format format_of(const hk_pool *pool) {
    const int32_t page_size = pool->given.page_size;
    return (hk_pool_format){
        hipkv_addressing_of(page_size, pool->given.page_stride, pool->scale_bytes),
        page_size * pool->row_stride, pool->format->shuffled_rows};
}

/* Cuts a unit into chunks, and returns how many they are. */
static int64_t plan_chunks(hk_pool_move_params *p, const hk_pool *from, const hk_pool *to,
                           bool moves_rows) {
    p->chunk_bytes = HK_POOL_CHUNK_BYTES;
    p->scale_bytes = moves_rows ? to->scale_bytes : 0;
    p->copy.unit_bytes =
        moves_rows ? to->given.row_bytes - p->scale_bytes : hk_pool_page_bytes(&to->given);
    p->is_mxfp4 = moves_rows && hk_has_mxfp4(to->format);
    if (p->scale_bytes || p->is_mxfp4) {
        p->from = format_of(from);
        p->to = format_of(to);
        if (p->is_mxfp4 || is_shuffled(from) || is_shuffled(to))
            p->chunk_bytes = HK_SHUFFLED_CHUNK_BYTES;
    }
    p->copy.log2_lanes = hk_copy_log2_lanes(hk_min(hk_max(p->copy.unit_bytes, 1), p->chunk_bytes));
    const int64_t scale_chunks = p->is_mxfp4 ? p->scale_bytes : p->scale_bytes > 0;
    const int64_t chunks = hk_ceil_div(p->copy.unit_bytes, p->chunk_bytes) + scale_chunks;
    p->copy.chunks = hk_divisor_of(chunks);
    return chunks;
}

/* One pass over all layers. `from` is null for zeroing. */
static void launch_layers(hk_call *call, hk_pool_move_params *p, const hk_pool *from,
                          const hk_pool *to, bool moves_rows, char *stash) {
    hk_pool_copy_params *copy = &p->copy;
    const int32_t all = to->given.num_layers;
    const int32_t most =
        to->given.layers || (from && from->given.layers) ? HK_POOL_LISTED_LAYERS : all;
    for (int32_t first = 0; first < all && !call->status; first += most) {
        const int32_t layers = (int32_t)hk_min(most, all - first);
        copy->layers = hk_divisor_of(layers);
        describe_side(&copy->to, to, moves_rows, first, layers);
        if (from)
            describe_side(&copy->from, from, moves_rows, first, layers);
        p->stash = stash ? stash + first * copy->pairs.count * p->stash_stride : NULL;
        const int64_t blocks =
            hk_copy_blocks(copy->pairs.count * layers * copy->chunks.value, copy->log2_lanes);
        if (p->scale_bytes || p->is_mxfp4 || p->stash_stride)
            hk_launch(call, &hk_pool_move_kernel, blocks, p);
        else
            hk_launch(call, &hk_pool_copy_kernel, blocks, copy);
    }
}

/* Zeroes if `source` is null. */
static hipkv_status move(hk_call *call, bool moves_rows, uint32_t flags, const side_args *source,
                         const side_args *destination, const int32_t *live_count) {
    const hk_tensor to_indices = hk_check_tensor(
        call, destination->indices_name, destination->indices, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t pairs = to_indices.shape[0];
    const hk_pool to = check_side(call, destination, moves_rows, pairs);
    hk_pool_move_params p = {
        .copy = {.pairs = hk_check_rows(call, pairs, live_count),
                 .fault_kind = moves_rows ? HIPKV_FAULT_SLOT : HIPKV_FAULT_PAGE,
                 .to.indices = to_indices.view}};
    hk_pool from = {0};
    if (source) {
        p.copy.from.indices =
            hk_check_index_vector(call, source->indices_name, source->indices, 0, pairs);
        from = check_side(call, source, moves_rows, pairs);
        check_alike(call, &from, &to, moves_rows);
    }
    if (call->status || pairs == 0)
        return hk_end(call);
    const int64_t units = pairs * to.given.num_layers;
    hk_check_limit(call, "the number of indices times num_layers", units,
                   INT32_MAX / plan_chunks(&p, &from, &to, moves_rows));
    hk_check_pool_reach(call, destination->pool_name, &to.given);
    if (source)
        hk_check_pool_reach(call, source->pool_name, &from.given);

    char *stash = NULL;
    if (flags & HIPKV_COPY_OVERLAPPING && !call->status) {
        p.stash_stride = hk_ceil_div(p.copy.unit_bytes + p.scale_bytes, 16) * 16;
        stash = hk_claim_workspace(call, (size_t)(units * p.stash_stride));
        p.writes_stash = true;
        launch_layers(call, &p, &from, &to, moves_rows, stash);
        p.writes_stash = false;
        p.reads_stash = true;
    }
    launch_layers(call, &p, source ? &from : NULL, &to, moves_rows, stash);
    return hk_end(call);
}

#define SIDE(args, pool, indices) (&(side_args){#pool, #indices, (args).pool, &(args).indices})

hipkv_status hipkv_copy_pages(const hipkv_copy_pages_args *given, const hipkv_launch *launch) {
    hipkv_copy_pages_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_COPY_OVERLAPPING, launch);
    return move(&call, false, args.flags, SIDE(args, source, source_pages),
                SIDE(args, destination, destination_pages), args.live_count);
}

hipkv_status hipkv_copy_rows(const hipkv_copy_rows_args *given, const hipkv_launch *launch) {
    hipkv_copy_rows_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_COPY_OVERLAPPING, launch);
    return move(&call, true, args.flags, SIDE(args, source, source_slots),
                SIDE(args, destination, destination_slots), args.live_count);
}

hipkv_status hipkv_zero_pages(const hipkv_zero_pages_args *given, const hipkv_launch *launch) {
    hipkv_zero_pages_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    return move(&call, false, 0, NULL, SIDE(args, pool, pages), args.live_count);
}
