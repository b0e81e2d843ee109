#include <stdlib.h>

#include "reference/reference.h"

/* Turns a row of positions into slots, in place, and writes their count. */
static void map_positions(const hipkv_index_to_slot_args *args, const hipkv_launch *launch,
                          int64_t row, int64_t *entries, int64_t count) {
    int64_t valid = 0;
    for (int64_t column = 0; column < count; column++) {
        const int64_t request = args->requests.rank ? get_index(&args->requests, row, 0) : row;
        const int64_t slot = table_slot(args->table, request, entries[column], launch, row, column);
        entries[column] = -1;
        if (slot >= 0)
            entries[args->flags & HIPKV_SLOTS_COMPACT ? valid : column] = slot;
        valid += slot >= 0;
    }
    if (args->counts.rank)
        set_index(&args->counts, row, 0, valid);
}

REFERENCE(index_to_slot) {
    const int64_t rows = args->indices.shape[0], width = args->indices.shape[1];
    int64_t *entries = must_calloc((size_t)width, sizeof *entries);
    for (int64_t row = 0; row < rows; row++) {
        const bool is_live = row < count_live(args->live_count, rows),
                   is_ragged = args->indptr.rank;
        int64_t begin = 0, length = is_ragged ? 0 : width;
        if (is_ragged && is_live) {
            begin = get_index(&args->indptr, row, 0);
            const int64_t end = get_index(&args->indptr, row + 1, 0);
            if (begin >= 0 && end > begin &&
                is_in_range(end, args->slots.shape[0] + 1, launch, HIPKV_FAULT_LENGTH, row, 0))
                length = end - begin;
        }
        const int64_t mapped = !is_live ? 0 : length < width ? length : width;
        for (int64_t column = 0; column < mapped; column++)
            entries[column] = get_index(&args->indices, row, column);
        map_positions(args, launch, row, entries, mapped);
        for (int64_t column = 0; column < length; column++)
            set_index(&args->slots, is_ragged ? begin + column : row, column,
                      column < mapped ? entries[column] : -1);
    }
    free(entries);
}

REFERENCE(window_slots) {
    const hipkv_index_to_slot_args mapping = {.flags = args->flags,
                                              .table = args->table,
                                              .requests = args->requests,
                                              .counts = args->counts};
    const int64_t rows = args->slots.shape[0], width = args->slots.shape[1];
    int64_t *entries = must_calloc((size_t)width, sizeof *entries);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t position =
            row < count_live(args->live_count, rows) ? get_index(&args->positions, row, 0) : -1;
        const bool is_real = is_in_range(position, INT32_MAX, launch, HIPKV_FAULT_POSITION, row, 0);
        int64_t tokens = is_real ? position + 1 : 0;
        if (is_real && args->ends.rank) {
            const int64_t end = get_index(&args->ends, row, 0);
            tokens = is_in_range(end, INT32_MAX, launch, HIPKV_FAULT_POSITION, row, 0) ? end : 0;
        }
        const int64_t compression = args->compression ? args->compression : 1;
        const int64_t start = args->starts.rank ? get_index(&args->starts, row, 0) : 0;
        const int64_t seen = tokens / compression;
        const int64_t offered = seen - (start > 0 ? start / compression : 0);
        const int64_t length = offered < width ? offered : width;
        for (int64_t column = 0; column < width; column++)
            entries[column] = column < length ? seen - length + column : -1;
        map_positions(&mapping, launch, row, entries, is_real ? width : 0);
        for (int64_t column = 0; column < width; column++)
            set_index(&args->slots, row, column, entries[column]);
    }
    free(entries);
}

REFERENCE(kpool_fit) {
    (void)launch;
    const int64_t rows = args->indices.shape[0], width = args->indices.shape[1];
    const int64_t topk = args->topk_tokens;
    for (int64_t row = 0; row < rows && width > topk; row++) {
        int64_t history = 0, tail = 0;
        for (int64_t c = 0; c < width && row < count_live(args->live_count, rows); c++)
            *(c < topk ? &history : &tail) += get_index(&args->indices, row, c) >= 0;
        const int64_t keep = history < topk - tail ? history : topk - tail;
        for (int64_t c = 0; c < topk; c++)
            set_index(&args->out, row, c,
                      c < keep          ? get_index(&args->indices, row, c)
                      : c < keep + tail ? get_index(&args->indices, row, topk + c - keep)
                                        : -1);
    }
}

REFERENCE(row_offsets) {
    /* The cache may have no memory, so its rows are measured from one that has. */
    hipkv_cache cache = *args->cache;
    cache.data = args->offsets.data;
    const int64_t rows = args->slots.shape[0], size = (int64_t)hipkv_dtype_size(cache.dtype);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t slot =
            row < count_live(args->live_count, rows) ? get_index(&args->slots, row, 0) : -1;
        const bool is_real =
            is_in_range(slot, cache_slots(&cache), launch, HIPKV_FAULT_SLOT, row, 0);
        set_index(&args->offsets, row, 0,
                  is_real ? (cache_row(&cache, slot) - (char *)cache.data) / size : -1);
    }
}
