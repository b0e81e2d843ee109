#include "reference/pool.h"

#include <stdlib.h>
#include <string.h>

#include "harness/samples.h"
#include "reference/mxfp4.h"
#include "reference/reference.h"

static int32_t layers_of(const hipkv_pool *pool) {
    return pool->num_layers ? pool->num_layers : 1;
}

static int64_t page_size_of(const hipkv_pool *pool) {
    return pool->page_size ? pool->page_size : 1;
}

static int64_t row_stride_of(const hipkv_pool *pool) {
    return pool->row_stride ? pool->row_stride : pool->row_bytes;
}

static int64_t default_page_stride(const hipkv_pool *pool) {
    return padded_page(pool->format, page_size_of(pool) * row_stride_of(pool));
}

char *pool_row(const hipkv_pool *pool, int32_t layer, int64_t slot) {
    const int64_t rows = page_size_of(pool);
    const int64_t page_stride = pool->page_stride ? pool->page_stride : default_page_stride(pool);
    const int64_t layer_stride =
        pool->layer_stride ? pool->layer_stride : pool->num_pages * page_stride;
    char *start = pool->layers ? pool->layers[layer] : (char *)pool->data + layer * layer_stride;
    return start + slot / rows * page_stride + slot % rows * row_stride_of(pool);
}

/* Byte i of a row, whose scales count as its last. */
static char *row_byte(const hipkv_pool *pool, int32_t layer, int64_t slot, int64_t i) {
    const int64_t rows = page_size_of(pool), t = slot % rows;
    char *page = pool_row(pool, layer, slot - t);
    if (is_mxfp4(pool->format))
        return page + mxfp4_offset(pool->format, rows, t, i);
    const format_layout layout = layout_of(pool->format);
    if (pool->format == HIPKV_FORMAT_PLAIN || layout.scales_at)
        return page + t * row_stride_of(pool) + i;
    const int64_t body = layout.row;
    if (i >= body)
        return page + rows * body + t * (pool->row_bytes - body) + i - body;
    if (pool->format == HIPKV_FORMAT_INDEXER_SHUFFLED)
        return page + t / 16 * 2048 + i / 16 * 256 + t % 16 * 16 + i % 16;
    return page + t * body + i;
}

void allocate_pool(hipkv_pool *pool, pool_layout layout, int64_t gap, bool is_pinned) {
    const int64_t page = gap + default_page_stride(pool), layer = pool->num_pages * page;
    const size_t bytes = (size_t)(pool->num_layers * layer);
    char *start = is_pinned ? mirror_alloc_pinned(bytes) : mirror_alloc(bytes);
    random_bytes(mirror_host(start), bytes);
    pool->page_stride = layout == POOL_PAGE_FIRST ? pool->num_layers * page : gap ? page : 0;
    pool->layer_stride = layout == POOL_PAGE_FIRST ? page : 0;
    if (layout != POOL_LISTED) {
        pool->data = start + gap;
        return;
    }
    void **layers = mirror_host(mirror_alloc_unwatched((size_t)pool->num_layers * sizeof *layers));
    for (int32_t i = 0; i < pool->num_layers; i++)
        layers[i] = start + gap + (pool->num_layers - 1 - i) * layer;
    pool->layers = layers;
}

/* Between a page or row of all layers and `held`. */
static void transfer(const hipkv_pool *pool, bool is_page, int64_t index, char *held, int64_t bytes,
                     bool is_write) {
    /* No format splits a row inside a run of this many bytes. */
    const int64_t run = is_page || !pool->format ? bytes : is_mxfp4(pool->format) ? 1 : 4;
    for (int32_t layer = 0; layer < layers_of(pool); layer++)
        for (int64_t i = 0; i < bytes; i += run, held += run) {
            char *stored = mirror_host(is_page ? pool_row(pool, layer, index * page_size_of(pool))
                                               : row_byte(pool, layer, index, i));
            memcpy(is_write ? stored : held, is_write ? held : stored, (size_t)run);
        }
}

/* Reads every source, and then writes every destination. That is right with or without overlap. */
static void copy_pairs(const hipkv_pool *from, const hipkv_tensor *sources, const hipkv_pool *to,
                       const hipkv_tensor *destinations, bool is_page, const int32_t *live_count,
                       const hipkv_launch *launch) {
    const int64_t pairs = count_live(live_count, sources->shape[0]);
    const int64_t bytes = (is_page ? page_size_of(to) : 1) * to->row_bytes;
    const int64_t from_bound = from->num_pages * (is_page ? 1 : page_size_of(from));
    const int64_t to_bound = to->num_pages * (is_page ? 1 : page_size_of(to));
    const hipkv_fault_kind kind = is_page ? HIPKV_FAULT_PAGE : HIPKV_FAULT_SLOT;
    char *held = must_calloc((size_t)pairs + 1, (size_t)(layers_of(to) * bytes));
    for (int is_write = 0; is_write <= 1; is_write++)
        for (int64_t i = 0; i < pairs; i++) {
            const int64_t source = get_index(sources, i, 0), target = get_index(destinations, i, 0);
            const bool has_source = is_in_range(source, from_bound, launch, kind, i, 0);
            if (is_in_range(target, to_bound, launch, kind, i, 1) && has_source)
                transfer(is_write ? to : from, is_page, is_write ? target : source,
                         held + i * layers_of(to) * bytes, bytes, is_write);
        }
    free(held);
}

REFERENCE(copy_pages) {
    copy_pairs(args->source, &args->source_pages, args->destination, &args->destination_pages, true,
               args->live_count, launch);
}

REFERENCE(copy_rows) {
    copy_pairs(args->source, &args->source_slots, args->destination, &args->destination_slots,
               false, args->live_count, launch);
}

REFERENCE(zero_pages) {
    const hipkv_pool *pool = args->pool;
    for (int64_t i = 0; i < count_live(args->live_count, args->pages.shape[0]); i++) {
        const int64_t page = get_index(&args->pages, i, 0);
        if (is_in_range(page, pool->num_pages, launch, HIPKV_FAULT_PAGE, i, 0))
            for (int32_t layer = 0; layer < layers_of(pool); layer++)
                memset(mirror_host(pool_row(pool, layer, page * page_size_of(pool))), 0,
                       (size_t)(page_size_of(pool) * pool->row_bytes));
    }
}
