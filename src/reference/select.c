#include <math.h>
#include <stdlib.h>

#include "reference/mxfp4.h"
#include "reference/selection.h"

enum { MOST_WIDTH = HIPKV_INDEXER_DIM };

static int64_t or_one(int64_t value) {
    return value ? value : 1;
}

/* How many of a sequence's first keys are this rank's. */
static int64_t count_owned(const hipkv_block_table *table, int64_t keys) {
    const int64_t run = or_one(table->interleave), round = run * or_one(table->world_size);
    int64_t owned = keys / round * run;
    for (int64_t key = keys / round * round; key < keys; key++)
        owned += table_local_position(table, key) >= 0;
    return owned;
}

static int64_t global_key(const hipkv_indexer_keys *keys, int64_t owned) {
    if (!keys->cache)
        return owned;
    const int64_t run = or_one(keys->table->interleave);
    return (owned / run * or_one(keys->table->world_size) + keys->table->rank) * run + owned % run;
}

row_keys keys_of_row(const hipkv_indexer_keys *keys, int64_t most_keys, int64_t rows, int64_t row,
                     const hipkv_launch *launch) {
    const int64_t entry = row / or_one(keys->rows_per_request), pool_size = or_one(keys->pool_size);
    const int64_t request = keys->requests.data ? get_index(&keys->requests, entry, 0) : entry;
    if (!is_in_range(request, keys->cache ? keys->table->pages.shape[0] : INT32_MAX, launch,
                     HIPKV_FAULT_REQUEST, row, 0))
        return (row_keys){.request = -1};
    const int64_t held =
        keys->cache ? keys->table->pages.shape[1] * keys->cache->page_size : keys->data.shape[0];
    const int64_t columns = held < most_keys ? held : most_keys;
    const int64_t tokens =
        token_end(&keys->ends, &keys->positions, rows, keys->rows_per_request, row);
    const int64_t end = keys->cache ? count_owned(keys->table, tokens / pool_size) : tokens;
    const int64_t start = keys->starts.data ? get_index(&keys->starts, entry, 0) : 0;
    return (row_keys){clip_range(start, end, columns, launch, row), request,
                      end > columns ? 0 : tokens % pool_size};
}

/* The key's values and, returned, its scale. */
static double read_key(const hipkv_indexer_keys *keys, int64_t row, int64_t request, int64_t key,
                       const hipkv_launch *launch, double *values) {
    const hipkv_cache *cache = keys->cache;
    if (keys->data.dtype == HIPKV_UINT8) {
        const mxfp4_row stored = mxfp4_in_tensors(&keys->data, &keys->scales, key, 0);
        read_mxfp4(&stored, values);
        return 1;
    }
    if (!cache) {
        for (int d = 0; d < keys->data.shape[1]; d++)
            values[d] = get_value(&keys->data, key, d, 0);
        return get_value(&keys->scales, key, 0, 0);
    }
    const hipkv_block_table table = table_of_cache(keys->table, cache->page_size, cache->num_pages);
    const int64_t slot = table_slot(&table, request, global_key(keys, key), launch, row, key);
    if (slot < 0)
        return NAN;
    if (is_mxfp4(cache->format)) {
        const mxfp4_row stored = mxfp4_in_cache(cache, keys->scale_cache, slot);
        read_mxfp4(&stored, values);
        return 1;
    }
    for (int d = 0; d < cache->nope_dim; d++)
        values[d] = read_number(cache->dtype, mirror_host(cache_element(cache, slot, d)));
    return cache_element_scale(cache, slot, 0);
}

hipkv_indexer_scores_args scoring_of(const hipkv_select_args *args) {
    return HIPKV_MAKE(hipkv_indexer_scores_args, .query = args->query, .weights = args->weights,
                      .query_scales = args->query_scales, .keys = args->keys,
                      .blocks = args->blocks, .block_size = args->block_size);
}

int64_t score_row(const hipkv_indexer_scores_args *args, int64_t row, row_keys seen,
                  const hipkv_launch *launch, candidate *scored) {
    const hipkv_tensor *query = &args->query;
    const int64_t width = args->query_scales.dtype ? MXFP4_WIDTH : query->shape[2];
    static _Thread_local double heads[HIPKV_MAX_INDEXER_HEADS][MOST_WIDTH],
        head_weights[HIPKV_MAX_INDEXER_HEADS];
    for (int64_t head = 0; head < query->shape[1]; head++) {
        head_weights[head] = get_value(&args->weights, row, head, 0);
        if (args->query_scales.dtype) {
            const mxfp4_row stored = mxfp4_in_tensors(query, &args->query_scales, row, head);
            read_mxfp4(&stored, heads[head]);
            continue;
        }
        for (int d = 0; d < width; d++)
            heads[head][d] = get_value(query, row, head, d);
    }
    const int64_t count = args->block_size ? args->blocks.shape[1] * args->block_size
                                           : seen.range.end - seen.range.start;
    for (int64_t i = 0; i < count; i++) {
        const int64_t index =
            args->block_size ? listed_key(&args->blocks, args->block_size, row, i, seen.range) : i;
        scored[i] = (candidate){-INFINITY, index};
        if (index < 0)
            continue;
        double key[MOST_WIDTH] = {0}, sum = 0;
        const double scale =
            read_key(args->keys, row, seen.request, seen.range.start + index, launch, key);
        for (int64_t head = 0; head < query->shape[1]; head++) {
            double dot = 0;
            for (int d = 0; d < width; d++)
                dot += heads[head][d] * key[d];
            sum += head_weights[head] * (dot > 0 ? dot : 0);
        }
        scored[i].score = (float)(sum * scale);
    }
    return count;
}

REFERENCE(indexer_scores) {
    const int64_t rows = args->scores.shape[0], width = args->scores.shape[1];
    candidate *scored = must_calloc((size_t)width + 1, sizeof *scored);
    for (int64_t row = 0; row < rows; row++) {
        row_keys seen = {0};
        if (row < count_live(args->live_count, rows))
            seen = keys_of_row(args->keys, args->block_size ? HIPKV_MAX_SCORES : width, rows, row,
                               launch);
        const int64_t count = score_row(args, row, seen, launch, scored);
        const int64_t first = args->block_size ? 0 : seen.range.start;
        for (int64_t column = 0; column < width; column++)
            if (column >= first && column < first + count && scored[column - first].index >= 0)
                set_value(&args->scores, row, column, 0, scored[column - first].score);
            else if (args->flags & HIPKV_INDEXER_FILL_REST)
                set_value(&args->scores, row, column, 0, -INFINITY);
    }
    free(scored);
}

/* Leaves k entries in `chosen`. */
static void choose_keys(const hipkv_select_args *args, const hipkv_launch *launch, int64_t row,
                        row_keys seen, candidate *chosen) {
    int64_t count = seen.range.end - seen.range.start;
    if (count > args->k || args->block_size ||
        (count && (args->flags & HIPKV_TOPK_BY_SCORE || args->top_scores.data))) {
        const hipkv_indexer_scores_args scoring = scoring_of(args);
        count = score_row(&scoring, row, seen, launch, chosen);
        force_keys(chosen, count, args->first_keys, args->latest_keys);
        count = choose_top(chosen, count, args->k, args->flags);
    } else {
        for (int64_t i = 0; i < count; i++)
            chosen[i].index = i;
    }
    for (int64_t i = count; i < args->k; i++)
        chosen[i] = (candidate){-INFINITY, -1};
}

static void write_tokens(const hipkv_select_args *args, const hipkv_launch *launch, int64_t row,
                         row_keys seen, const candidate *chosen) {
    const bool expands = !(args->flags & HIPKV_INDEXER_KEEP_POOLS);
    const int64_t pool_size = expands ? or_one(args->keys->pool_size) : 1;
    const int64_t length =
        (seen.range.end - seen.range.start) * pool_size + (expands ? seen.tail : 0);
    for (int64_t column = 0; column < (args->slots.data ? args->slots : args->tokens).shape[1];
         column++) {
        const int64_t pool = column / pool_size < args->k ? chosen[column / pool_size].index : -1;
        const int64_t token = expanded_token(pool, args->k, pool_size, length, column);
        if (args->tokens.data)
            set_index(&args->tokens, row, column, token);
        if (args->slots.data)
            set_index(&args->slots, row, column,
                      table_slot(args->kv_table, seen.request, token, launch, row, column));
    }
    if (args->lengths.data)
        set_index(&args->lengths, row, 0, expanded_count(args->k, pool_size, length));
}

REFERENCE(select) {
    const int64_t rows = args->query.shape[0];
    for (int64_t row = 0; row < rows; row++) {
        row_keys seen = {.request = -1};
        if (row < count_live(args->live_count, rows))
            seen = keys_of_row(args->keys, args->max_keys ? args->max_keys : INT64_MAX, rows, row,
                               launch);
        candidate *chosen = must_calloc(
            (size_t)(seen.range.end + args->blocks.shape[1] * args->block_size + args->k),
            sizeof *chosen);
        choose_keys(args, launch, row, seen, chosen);
        for (int64_t i = 0; i < args->k; i++) {
            if (args->top_keys.data)
                set_index(&args->top_keys, row, i,
                          chosen[i].index < 0 ? -1 : global_key(args->keys, chosen[i].index));
            if (args->top_scores.data)
                set_value(&args->top_scores, row, i, 0, chosen[i].score == 0 ? 0 : chosen[i].score);
        }
        write_tokens(args, launch, row, seen, chosen);
        free(chosen);
    }
}
