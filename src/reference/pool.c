#include "reference/pool.h"

#include <string.h>

#include "reference/reference.h"
#include "reference/samples.h"

static int32_t layers_of(const hipkv_pool *pool) {
    return pool->num_layers ? pool->num_layers : 1;
}

static int64_t page_size_of(const hipkv_pool *pool) {
    return pool->page_size ? pool->page_size : 1;
}

char *pool_row(const hipkv_pool *pool, int32_t layer, int64_t slot) {
    const int64_t rows = page_size_of(pool);
    const int64_t page_stride = pool->page_stride ? pool->page_stride : rows * pool->row_bytes;
    const int64_t layer_stride =
        pool->layer_stride ? pool->layer_stride : pool->num_pages * page_stride;
    char *start = pool->layers ? pool->layers[layer] : (char *)pool->data + layer * layer_stride;
    return start + slot / rows * page_stride + slot % rows * pool->row_bytes;
}

void allocate_pool(hipkv_pool *pool, pool_layout layout, int64_t gap, bool is_pinned) {
    const int64_t page = gap + pool->page_size * pool->row_bytes, layer = pool->num_pages * page;
    const size_t bytes = (size_t)(pool->num_layers * layer);
    char *start = is_pinned ? twin_alloc_pinned(bytes) : twin_alloc(bytes);
    random_bytes(twin_host(start), bytes);
    pool->page_stride = layout == POOL_PAGE_FIRST ? pool->num_layers * page : gap ? page : 0;
    pool->layer_stride = layout == POOL_PAGE_FIRST ? page : 0;
    if (layout != POOL_LISTED) {
        pool->data = start + gap;
        return;
    }
    void **layers = twin_host(twin_alloc_unwatched((size_t)pool->num_layers * sizeof *layers));
    for (int32_t i = 0; i < pool->num_layers; i++)
        layers[i] = start + gap + (pool->num_layers - 1 - i) * layer;
    pool->layers = layers;
}

REFERENCE(copy_pages) {
    const hipkv_pool *from = args->source, *to = args->destination;
    for (int64_t i = 0; i < count_live(args->live_count, args->source_pages.shape[0]); i++) {
        const int64_t source = get_index(&args->source_pages, i, 0);
        const int64_t page = get_index(&args->destination_pages, i, 0);
        const bool has_source =
            is_in_range(source, from->num_pages, launch, HIPKV_FAULT_PAGE, i, 0);
        if (is_in_range(page, to->num_pages, launch, HIPKV_FAULT_PAGE, i, 1) && has_source)
            for (int32_t layer = 0; layer < layers_of(to); layer++)
                memmove(twin_host(pool_row(to, layer, page * page_size_of(to))),
                        twin_host(pool_row(from, layer, source * page_size_of(from))),
                        (size_t)(page_size_of(to) * to->row_bytes));
    }
}

REFERENCE(copy_rows) {
    const hipkv_pool *from = args->source, *to = args->destination;
    const int64_t from_slots = from->num_pages * page_size_of(from);
    const int64_t to_slots = to->num_pages * page_size_of(to);
    for (int64_t i = 0; i < count_live(args->live_count, args->source_slots.shape[0]); i++) {
        const int64_t source = get_index(&args->source_slots, i, 0);
        const int64_t slot = get_index(&args->destination_slots, i, 0);
        const bool has_source = is_in_range(source, from_slots, launch, HIPKV_FAULT_SLOT, i, 0);
        if (is_in_range(slot, to_slots, launch, HIPKV_FAULT_SLOT, i, 1) && has_source)
            for (int32_t layer = 0; layer < layers_of(to); layer++)
                memmove(twin_host(pool_row(to, layer, slot)),
                        twin_host(pool_row(from, layer, source)), (size_t)to->row_bytes);
    }
}

REFERENCE(zero_pages) {
    const hipkv_pool *pool = args->pool;
    for (int64_t i = 0; i < count_live(args->live_count, args->pages.shape[0]); i++) {
        const int64_t page = get_index(&args->pages, i, 0);
        if (is_in_range(page, pool->num_pages, launch, HIPKV_FAULT_PAGE, i, 0))
            for (int32_t layer = 0; layer < layers_of(pool); layer++)
                memset(twin_host(pool_row(pool, layer, page * page_size_of(pool))), 0,
                       (size_t)(page_size_of(pool) * pool->row_bytes));
    }
}
