#include "reference/dense_mla.h"

#include "harness/samples.h"
#include "reference/block_table.h"

typedef struct query {
    int64_t request; /* -1 for a row past the last */
    int64_t later;   /* how many of the request's queries follow it */
} query;

static query query_of(const hipkv_dense_mla_args *args, const hipkv_launch *launch, int64_t row) {
    const int64_t rows = args->out.shape[0];
    const int64_t requests = args->seq_lens.shape[0] + args->last_page_lens.shape[0];
    for (int64_t request = 0; request < count_live(args->live_count, requests); request++) {
        const int64_t end = args->query_indptr.dtype
                                ? get_index(&args->query_indptr, request + 1, 0)
                                : (request + 1) * (rows / requests);
        if (row >= end)
            continue;
        if (end > rows)
            note_fault(launch, HIPKV_FAULT_LENGTH, request, 0);
        return (query){request, (end > rows ? rows : end) - 1 - row};
    }
    return (query){-1, 0};
}

/* A table of one row, with only this request's pages. */
static hipkv_block_table pages_of(const hipkv_dense_mla_args *args, const hipkv_launch *launch,
                                  int64_t request) {
    hipkv_block_table table =
        table_of_cache(args->table, args->cache->page_size, args->cache->num_pages);
    int64_t start = 0, end = table.pages.shape[1];
    if (args->page_indptr.dtype) {
        start = get_index(&args->page_indptr, request, 0);
        end = get_index(&args->page_indptr, request + 1, 0);
    }
    if (start < 0 || start > end || end > table.pages.shape[1]) {
        note_fault(launch, HIPKV_FAULT_LENGTH, request, 0);
        start = end = 0;
    }
    table.pages.data =
        device_element(&table.pages, args->page_indptr.dtype ? 0 : request, start, 0);
    table.pages.shape[1] = end - start;
    return table;
}

int64_t list_dense_keys(const hipkv_dense_mla_args *args, const hipkv_launch *launch, int64_t row,
                        int32_t *slots) {
    const query q = query_of(args, launch, row);
    if (q.request < 0)
        return 0;
    const hipkv_block_table table = pages_of(args, launch, q.request);
    const int64_t capacity = table.pages.shape[1] * table.page_size;
    int64_t length =
        get_index(args->seq_lens.dtype ? &args->seq_lens : &args->last_page_lens, q.request, 0);
    length = length < 0 ? 0 : length > INT32_MAX ? INT32_MAX : length;
    if (!args->seq_lens.dtype)
        length = capacity ? capacity - table.page_size + length : 0;
    for (int64_t position = 0; position < length; position++)
        if (table_local_position(&table, position) >= capacity) {
            note_fault(launch, HIPKV_FAULT_LENGTH, q.request, 0);
            break;
        }

    const int64_t end = args->flags & HIPKV_DENSE_MLA_NON_CAUSAL ? length : length - q.later;
    int64_t count = 0;
    for (int64_t position = args->window && end > args->window ? end - args->window : 0;
         position < end; position++) {
        const int64_t local = table_local_position(&table, position);
        if (local >= capacity)
            break;
        const int64_t slot =
            table_slot(&table, 0, position, launch, q.request, local / table.page_size);
        if (slot >= 0 && slots)
            slots[count] = (int32_t)slot;
        count += slot >= 0;
    }
    return count;
}

hipkv_sparse_mla_args as_sparse_mla(const hipkv_dense_mla_args *args, const hipkv_keys *keys) {
    return HIPKV_MAKE(hipkv_sparse_mla_args, .flags = args->flags & ~HIPKV_DENSE_MLA_NON_CAUSAL,
                      .q = args->q, .q_rope = args->q_rope, .q_scale = args->q_scale, .keys = keys,
                      .sinks = args->sinks, .out = args->out, .lse = args->lse,
                      .max_logit = args->max_logit, .softmax_scale = args->softmax_scale);
}

hipkv_keys list_dense_rows(const hipkv_dense_mla_args *args) {
    const int64_t rows = args->out.shape[0];
    hipkv_keys keys =
        HIPKV_MAKE(hipkv_keys, .cache = args->cache,
                   .indptr = allocate_unwatched(hipkv_tensor_1d(NULL, HIPKV_INT64, rows + 1)));
    int64_t *indptr = mirror_host(keys.indptr.data);
    indptr[0] = 0;
    for (int64_t row = 0; row < rows; row++)
        indptr[row + 1] = indptr[row] + list_dense_keys(args, NULL, row, NULL);
    keys.slots = allocate_unwatched(hipkv_tensor_1d(NULL, HIPKV_INT32, indptr[rows] + 1));
    for (int64_t row = 0; row < rows; row++)
        list_dense_keys(args, NULL, row, host_element(&keys.slots, indptr[row], 0, 0));
    return keys;
}

const char *dense_mla_difference(const hipkv_dense_mla_args *args, const hipkv_keys *keys,
                                 const hipkv_launch *launch) {
    for (int64_t row = 0; row < args->out.shape[0]; row++)
        list_dense_keys(args, launch, row, NULL);
    const hipkv_sparse_mla_args listed = as_sparse_mla(args, keys);
    return sparse_mla_difference(&listed, launch);
}

const char *add_dense_mla_workspace(const hipkv_dense_mla_args *args, hipkv_launch *launch) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    if (hipkv_dense_mla(args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)) != HIPKV_SUCCESS)
        return hipkv_last_error();
    add_spoilt_workspace(plan.workspace_bytes, launch);
    return NULL;
}

const char *mirror_run_dense_mla(const hipkv_dense_mla_args *args, hipkv_launch *launch) {
    const char *refusal = add_dense_mla_workspace(args, launch);
    if (refusal)
        return refusal;
    const hipkv_keys keys = list_dense_rows(args);
    const hipkv_sparse_mla_args listed = as_sparse_mla(args, &keys);
    upload_with_spoilt_outputs(&listed);
    if (hipkv_dense_mla(args, launch) != HIPKV_SUCCESS)
        return hipkv_last_error();
    return dense_mla_difference(args, &keys, launch);
}
