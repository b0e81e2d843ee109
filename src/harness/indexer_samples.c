#include "harness/indexer_samples.h"

#include <string.h>

#include "harness/probe.h"
#include "reference/mxfp4.h"

enum { DIM = HIPKV_INDEXER_DIM, MOST = 3 };

hipkv_tensor fill_whole(hipkv_tensor tensor, int most) {
    for (int64_t i = 0; i < tensor.shape[0]; i++)
        for (int64_t j = 0; j < (tensor.rank > 1 ? tensor.shape[1] : 1); j++)
            for (int64_t k = 0; k < (tensor.rank > 2 ? tensor.shape[2] : 1); k++)
                set_value(&tensor, i, j, k, (double)(random_below(2 * most + 1) - most));
    return tensor;
}

/* One key, or one head of a query. Where mixed signs would not sum exactly, its elements share a
 * sign and none is zero: a product of two rows is then exact, or negative and so cut to zero. */
static void draw_row(double row[DIM]) {
    const bool is_mixed = sums_mixed_signs_exactly();
    const int sign = is_mixed || random_below(2) ? 1 : -1;
    for (int d = 0; d < DIM; d++)
        row[d] = (double)(is_mixed ? random_below(2 * MOST + 1) - MOST
                                   : sign * (1 + random_below(MOST)));
}

static hipkv_tensor fill_rows(hipkv_tensor rows) {
    double row[DIM];
    for (int64_t i = 0; i < rows.shape[0]; i++)
        for (int64_t head = 0; head < (rows.rank > 2 ? rows.shape[1] : 1); head++) {
            draw_row(row);
            for (int d = 0; d < rows.shape[rows.rank - 1]; d++)
                set_value(&rows, i, rows.rank > 2 ? head : d, rows.rank > 2 ? d : 0, row[d]);
        }
    return rows;
}

/* Each group has a scale of 1, 2 or 4. */
static void draw_mxfp4(const mxfp4_row *row) {
    double drawn[DIM];
    float values[DIM];
    draw_row(drawn);
    for (int d = 0; d < DIM; d++)
        values[d] = (float)drawn[d];
    write_mxfp4(row, values, (hipkv_scaling){.least_scale = 1});
    for (int i = MXFP4_CODES; i < MXFP4_BYTES; i++)
        *row->bytes[i] += (uint8_t)random_below(3);
}

static void fill_mxfp4(const hipkv_tensor *codes, const hipkv_tensor *scales) {
    for (int64_t i = 0; i < codes->shape[0]; i++)
        for (int64_t head = 0; head < (codes->rank > 2 ? codes->shape[1] : 1); head++) {
            const mxfp4_row row = mxfp4_in_tensors(codes, scales, i, head);
            draw_mxfp4(&row);
        }
}

hipkv_cache new_indexer_cache(hipkv_format format, hipkv_dtype dtype, int32_t page_size,
                              int64_t num_pages) {
    hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .format = format, .dtype = dtype, .page_size = page_size,
                   .num_pages = num_pages,
                   .nope_dim = is_mxfp4(format) ? DIM : (int32_t)layout_of(format).row);
    allocate_cache(&cache, 0);
    return cache;
}

static double draw_scale(void) {
    return 0.3 * (double)(1 + random_below(3));
}

void fill_indexer_key(const hipkv_cache *cache, int64_t slot) {
    double row[DIM];
    draw_row(row);
    for (int d = 0; d < cache->nope_dim; d++)
        write_number(cache->dtype, mirror_host(cache_element(cache, slot, d)), row[d]);
    write_number(HIPKV_FP32, mirror_host(cache_row_scales(cache, slot)), draw_scale());
}

hipkv_block_table new_shuffled_table(int32_t page_size, int64_t requests, int64_t columns) {
    const int64_t total = requests * columns;
    const hipkv_tensor pages = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, total), total);
    return HIPKV_MAKE(hipkv_block_table, .page_size = page_size,
                      .pages = hipkv_tensor_2d(pages.data, HIPKV_INT32, requests, columns));
}

void make_queries(indexer_sample *sample, hipkv_dtype dtype, tensor_layout layout, int64_t rows,
                  int64_t heads) {
    make_queries_of_width(sample, dtype, layout, rows, heads, DIM);
}

void make_queries_of_width(indexer_sample *sample, hipkv_dtype dtype, tensor_layout layout,
                           int64_t rows, int64_t heads, int64_t width) {
    if (dtype == HIPKV_UINT8) {
        sample->query = NEW_TENSOR(dtype, layout, rows, heads, MXFP4_CODES);
        sample->query_scales = NEW_TENSOR(dtype, layout, rows, heads, MXFP4_SCALES);
        fill_mxfp4(&sample->query, &sample->query_scales);
    } else {
        sample->query = fill_rows(NEW_TENSOR(dtype, layout, rows, heads, width));
        sample->query_scales = (hipkv_tensor){0};
    }
    sample->weights = fill_whole(NEW_TENSOR(HIPKV_FP32, layout, rows, heads), MOST);
}

void make_paged_keys(indexer_sample *sample, hipkv_format format, int32_t page_size,
                     int64_t requests, int64_t keys_each) {
    const int64_t columns = (keys_each + page_size - 1) / page_size;
    sample->cache = new_indexer_cache(format, sample->query.dtype, page_size, requests * columns);
    sample->keys = HIPKV_MAKE(hipkv_indexer_keys, .cache = &sample->cache, .table = &sample->table);
    if (format == HIPKV_FORMAT_INDEXER_MXFP4_CODES) {
        sample->scale_cache = new_indexer_cache(HIPKV_FORMAT_INDEXER_MXFP4_SCALES, HIPKV_UINT8,
                                                page_size, requests * columns);
        sample->keys.scale_cache = &sample->scale_cache;
    }
    for (int64_t slot = 0; slot < cache_slots(&sample->cache); slot++) {
        if (is_mxfp4(format)) {
            const mxfp4_row key = mxfp4_in_cache(&sample->cache, sample->keys.scale_cache, slot);
            draw_mxfp4(&key);
        } else {
            fill_indexer_key(&sample->cache, slot);
        }
    }
    sample->table = new_shuffled_table(page_size, requests, columns);
}

void make_ragged_keys(indexer_sample *sample, tensor_layout layout, int64_t count) {
    if (sample->query_scales.dtype) {
        sample->keys = HIPKV_MAKE(hipkv_indexer_keys,
                                  .data = NEW_TENSOR(HIPKV_UINT8, layout, count, MXFP4_CODES),
                                  .scales = NEW_TENSOR(HIPKV_UINT8, layout, count, MXFP4_SCALES));
        fill_mxfp4(&sample->keys.data, &sample->keys.scales);
        return;
    }
    sample->keys = HIPKV_MAKE(
        hipkv_indexer_keys,
        .data = fill_rows(NEW_TENSOR(sample->query.dtype, layout, count, sample->query.shape[2])),
        .scales = NEW_TENSOR(HIPKV_FP32, layout, count));
    for (int64_t i = 0; i < count; i++)
        set_value(&sample->keys.scales, i, 0, 0, draw_scale());
}

void make_keys_for_chunks(indexer_sample *sample, hipkv_format format, int64_t most) {
    enum { PAGE_SIZE = 256, KEYS = 1 << 20 };
    const int64_t rows = sample->query.shape[0];
    make_paged_keys(sample, format, PAGE_SIZE, 1, PAGE_SIZE);
    sample->table.pages = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 1, KEYS / PAGE_SIZE);
    memset(mirror_host(sample->table.pages.data), 0, sizeof(int32_t[KEYS / PAGE_SIZE]));
    sample->keys.ends = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows);
    sample->keys.requests = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows);
    for (int64_t row = 0; row < rows; row++) {
        set_index(&sample->keys.ends, row, 0, row ? random_below(most + 1) : KEYS);
        set_index(&sample->keys.requests, row, 0, row ? 0 : -1);
    }
}

hipkv_indexer_scores_args scores_args_for(const indexer_sample *sample, tensor_layout layout,
                                          int64_t width) {
    return HIPKV_MAKE(hipkv_indexer_scores_args, .query = sample->query, .weights = sample->weights,
                      .query_scales = sample->query_scales, .keys = &sample->keys,
                      .scores = NEW_TENSOR(HIPKV_FP32, layout, sample->query.shape[0], width));
}

hipkv_select_args select_args_for(const indexer_sample *sample, int32_t k, int64_t width) {
    return HIPKV_MAKE(hipkv_select_args, .query = sample->query, .weights = sample->weights,
                      .query_scales = sample->query_scales, .keys = &sample->keys, .k = k,
                      .tokens =
                          NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, sample->query.shape[0], width));
}

static hipkv_tensor new_gates(hipkv_dtype dtype, tensor_layout layout, int64_t rows) {
    const hipkv_tensor gates = NEW_TENSOR(dtype, layout, rows, DIM);
    for (int64_t i = 0; i < rows * DIM; i++)
        set_value(&gates, i / DIM, i % DIM, 0, random_below(3) ? 0 : -1024);
    return gates;
}

hipkv_kpool_set_args new_kpool_set(const hipkv_cache *cache, const hipkv_block_table *table,
                                   hipkv_dtype dtype, tensor_layout layout, hipkv_tensor requests,
                                   hipkv_tensor positions, int64_t pool_size, int64_t ring_size) {
    const int64_t rows = positions.shape[0], states = table->pages.shape[0];
    return HIPKV_MAKE(hipkv_kpool_set_args, .cache = cache, .table = table,
                      .keys = fill_whole(NEW_TENSOR(dtype, layout, rows, DIM), MOST),
                      .gates = new_gates(dtype, layout, rows),
                      .gate_bias = new_gates(HIPKV_FP32, layout, pool_size), .positions = positions,
                      .requests = requests,
                      .key_rings = fill_value(NEW_TENSOR(dtype, layout, states, ring_size, DIM), 0),
                      .gate_rings =
                          fill_value(NEW_TENSOR(dtype, layout, states, ring_size, DIM), 0));
}
