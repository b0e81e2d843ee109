#include "harness/dense_samples.h"

#include <math.h>
#include <stdlib.h>

static int count_requests(const dense_shape *shape) {
    int count = DENSE_SAMPLE_REQUESTS;
    while (count > 1 && !shape->requests[count - 1].length && !shape->requests[count - 1].queries)
        count--;
    return count;
}

static void make_pages(dense_sample *sample, const dense_shape *shape, int requests) {
    const hipkv_dtype dtype = shape->queries.index_dtype ? shape->queries.index_dtype : HIPKV_INT32;
    const tensor_layout layout = shape->queries.layout;
    hipkv_dense_mla_args *args = &sample->args;
    const int page_size = shape->page_size ? shape->page_size : 16;
    int64_t columns = 0, rows = 0;
    bool is_even = true;
    args->seq_lens = NEW_TENSOR(dtype, layout, requests);
    args->query_indptr = NEW_TENSOR(dtype, layout, requests + 1);
    set_index(&args->query_indptr, 0, 0, 0);
    for (int r = 0; r < requests; r++) {
        const dense_request request = shape->requests[r];
        if (request.length / page_size >= columns)
            columns = request.length / page_size + 1;
        is_even &= request.queries == shape->requests[0].queries;
        set_index(&args->seq_lens, r, 0, request.length);
        set_index(&args->query_indptr, r + 1, 0, rows += request.queries);
    }
    if (is_even && !shape->queries.rows)
        args->query_indptr = (hipkv_tensor){0};

    hipkv_cache *cache = &sample->cache;
    cache->page_size = page_size;
    cache->num_pages = requests * columns;
    cache->page_stride =
        layout == LAYOUT_DENSE ? 0 : page_size * 672 + (layout == LAYOUT_MISALIGNED);
    allocate_cache(cache, layout == LAYOUT_MISALIGNED);
    hipkv_tensor pages =
        fill_distinct(NEW_TENSOR(dtype, layout, 1, cache->num_pages), cache->num_pages);
    if (shape->has_page_indptr) {
        args->page_indptr = NEW_TENSOR(dtype, layout, requests + 1);
        for (int r = 0; r <= requests; r++)
            set_index(&args->page_indptr, r, 0, r * columns);
    } else {
        pages.shape[0] = requests;
        pages.shape[1] = columns;
        pages.strides[0] = columns * pages.strides[1];
    }
    sample->table = HIPKV_MAKE(hipkv_block_table, .pages = pages, .world_size = shape->world_size,
                               .rank = shape->rank, .interleave = shape->interleave);
}

static void fill_seen_rows(const dense_sample *sample) {
    const int64_t capacity = cache_slots(&sample->cache);
    int32_t *slots = must_calloc((size_t)capacity, sizeof *slots);
    bool *is_seen = must_calloc((size_t)capacity, sizeof *is_seen);
    for (int64_t row = 0; row < sample->args.out.shape[0]; row++)
        for (int64_t i = list_dense_keys(&sample->args, NULL, row, slots); i > 0; i--)
            is_seen[slots[i - 1]] = true;
    for (int64_t slot = 0; slot < capacity; slot++)
        if (is_seen[slot])
            fill_cache_row(&sample->cache, slot);
        else
            set_cache_row(&sample->cache, slot, NAN);
    free(slots);
    free(is_seen);
}

void make_dense_sample(dense_sample *sample, dense_shape shape) {
    const int requests = count_requests(&shape);
    attention_shape queries = shape.queries;
    for (int r = 0; r < requests; r++)
        queries.rows += shape.requests[r].queries;
    attention_sample sparse;
    make_attention_sample(&sparse, queries);
    const hipkv_sparse_mla_args *given = &sparse.args;
    sample->cache = sparse.cache;
    sample->launch = sparse.launch;
    sample->args = HIPKV_MAKE(
        hipkv_dense_mla_args,
        .flags = given->flags | (shape.is_non_causal ? HIPKV_DENSE_MLA_NON_CAUSAL : 0),
        .q = given->q, .q_rope = given->q_rope, .q_scale = given->q_scale, .cache = &sample->cache,
        .table = &sample->table, .window = shape.window, .sinks = given->sinks, .out = given->out,
        .lse = given->lse, .max_logit = given->max_logit, .softmax_scale = given->softmax_scale);
    make_pages(sample, &shape, requests);
    fill_seen_rows(sample);
}
