#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "probes/model.h"
#include "tool/demo/demo.h"

void must_succeed(hipkv_status status) {
    if (status == HIPKV_SUCCESS)
        return;
    fprintf(stderr, "%s\n", hipkv_last_error());
    exit(EXIT_FAILURE);
}

/* Each sequence gets pages for all its steps, and for the token that the last one advances to. */
static int64_t pages_for(const demo_job *job, int sequence, int page_tokens) {
    return (job->prompt_lengths[sequence] + job->steps) / page_tokens + 1;
}

void deal_shuffled_pages(paged_cache *paged, const demo_job *job, int page_size, int compression) {
    int64_t columns = 0, total = 0;
    for (int i = 0; i < job->sequences; i++) {
        const int64_t count = pages_for(job, i, page_size * compression);
        columns = count > columns ? count : columns;
        total += count;
    }
    int64_t *order = must_calloc((size_t)total, sizeof *order);
    random_distinct(order, total, total);
    const hipkv_tensor pages = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, job->sequences, columns);
    for (int i = 0, dealt = 0; i < job->sequences; i++)
        for (int64_t column = 0; column < columns; column++)
            set_index(&pages, i, column,
                      column < pages_for(job, i, page_size * compression) ? order[dealt++] : -1);
    free(order);
    paged->table = HIPKV_MAKE(hipkv_block_table, .pages = pages, .page_size = page_size,
                              .num_pages = (int32_t)total);
}

void allocate_pages(paged_cache *paged) {
    hipkv_cache *cache = &paged->cache;
    cache->page_size = paged->table.page_size;
    cache->num_pages = paged->table.num_pages;
    cache->data = mirror_alloc_unwatched(cache_bytes(cache));
    HIP_MUST(hipMemsetAsync(cache->data, 0xFF, cache_bytes(cache), NULL));
}

static void make_cache(paged_cache *paged, const demo_job *job, int compression) {
    deal_shuffled_pages(paged, job, job->model.page_size, compression);
    hipkv_cache *cache = &paged->cache;
    const bool has_own_format = compression > 1 && job->format.compressed_format;
    *cache = describe_cache(has_own_format ? job->format.compressed_format : job->format.format,
                            job->format.dtype, 0, 0);
    cache->nope_dim = job->model.nope_dim;
    cache->rope_dim = job->model.rope_dim;
    if (cache->format == HIPKV_FORMAT_PLAIN && hipkv_dtype_size(cache->dtype) == 1)
        cache->scale = new_scale(0.03F);
    allocate_pages(paged);
}

static hipkv_tensor new_vector(int64_t length) {
    return allocate_unwatched(hipkv_tensor_1d(NULL, HIPKV_INT32, length));
}

static hipkv_tensor new_matrix(int64_t rows, int64_t columns) {
    return allocate_unwatched(hipkv_tensor_2d(NULL, HIPKV_INT32, rows, columns));
}

void make_layer(demo_layer *layer, const demo_job *job) {
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    *layer = (demo_layer){
        .job = job,
        .dtype = job->format.dtype == HIPKV_FP16 ? HIPKV_FP16 : HIPKV_BF16,
        .chosen_from = job->model.window ? &layer->compressed : &layer->tokens,
        .sinks = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, job->model.heads), 1),
        .seq_lens = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, job->sequences),
        .sampled = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, job->sequences), 1 << 17),
        .next_tokens = new_vector(job->sequences),
        .launch = HIPKV_MAKE(hipkv_launch, .flags = HIPKV_LAUNCH_PDL, .stream = stream,
                             .fault = new_fault())};
    for (int i = 0; i < job->sequences; i++)
        set_index(&layer->seq_lens, i, 0, job->prompt_lengths[i]);
    make_cache(&layer->tokens, job, 1);
    if (job->model.window) {
        make_cache(&layer->compressed, job, job->model.compression);
        make_compressors(layer);
    }
    make_indexer(layer);
}

static hipkv_keys new_keys(const hipkv_cache *cache, int64_t rows, int width) {
    return HIPKV_MAKE(hipkv_keys, .cache = cache, .slots = new_matrix(rows, width),
                      .lengths = new_vector(rows));
}

hipkv_tensor queries_of(hipkv_tensor activations) {
    activations.data = device_element(&activations, 0, FIRST_QUERY_HEAD, 0);
    activations.shape[1] -= FIRST_QUERY_HEAD;
    return activations;
}

static void grow_workspace(hipkv_launch *launch, const hipkv_plan *plan) {
    if (plan->workspace_bytes <= launch->workspace_bytes)
        return;
    launch->workspace = mirror_alloc_unwatched(plan->workspace_bytes);
    launch->workspace_bytes = plan->workspace_bytes;
}

void make_pass(demo_pass *pass, demo_layer *layer, int64_t rows) {
    const demo_model *model = &layer->job->model;
    const int width = model->nope_dim + model->rope_dim;
    const int most_chosen = model->top_k + model->pool_size - 1; /* with kpool's tail */
    *pass = (demo_pass){.requests = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows),
                        .positions = new_vector(rows),
                        .slots = new_vector(rows),
                        .activations = allocate_unwatched(hipkv_tensor_3d(
                            NULL, layer->dtype, rows, FIRST_QUERY_HEAD + model->heads, width)),
                        .choices = new_matrix(rows, most_chosen),
                        .chosen = new_keys(&layer->chosen_from->cache, rows, most_chosen)};
    for (int64_t row = 0; row < rows; row++) /* as in decode; prefill makes its own */
        set_index(&pass->requests, row, 0, row);
    if (model->window) {
        pass->projections =
            allocate_unwatched(hipkv_tensor_2d(NULL, HIPKV_FP32, rows, HK_PROJECTIONS));
        pass->completed = new_vector(rows);
        pass->state_slots = new_vector(rows);
        pass->rotation = rotation_at(layer, pass->positions);
        pass->window = new_keys(&layer->tokens.cache, rows, model->window);
    }
    pass->attention =
        HIPKV_MAKE(hipkv_sparse_mla_args, .q = queries_of(pass->activations), .keys = &pass->chosen,
                   .extra_keys = model->window ? &pass->window : NULL, .sinks = layer->sinks,
                   .inverse_rotation = model->window ? &pass->rotation : NULL,
                   .out = allocate_unwatched(
                       hipkv_tensor_3d(NULL, layer->dtype, rows, model->heads, VALUE_WIDTH)),
                   .softmax_scale = 1 / sqrtf((float)width), .variant = layer->job->variant);
    make_indexer_pass(pass, layer);

    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    const hipkv_launch planning = HIPKV_MAKE(hipkv_launch, .plan = &plan);
    must_succeed(hipkv_select(&pass->indexer.select, &planning));
    grow_workspace(&layer->launch, &plan);
    must_succeed(hipkv_sparse_mla(&pass->attention, &planning));
    grow_workspace(&layer->launch, &plan);
    pass->kernel = plan.kernel;
}

/* `width` of the tensor's columns, from `first` on. */
static hipkv_tensor columns_of(hipkv_tensor tensor, int64_t first, int64_t width) {
    tensor.data = (char *)tensor.data + first * (int64_t)hipkv_dtype_size(tensor.dtype);
    tensor.shape[tensor.rank - 1] = width;
    return tensor;
}

hipkv_mla_set_args write_args(const demo_layer *layer, const demo_pass *pass,
                              const hipkv_cache *cache) {
    const hipkv_tensor *all = &pass->activations;
    hipkv_tensor keys = hipkv_tensor_2d(all->data, all->dtype, all->shape[0], all->shape[2]);
    keys.strides[0] = all->strides[0];
    hipkv_mla_set_args args =
        HIPKV_MAKE(hipkv_mla_set_args, .cache = cache, .slots = pass->slots,
                   .nope = columns_of(keys, 0, cache->nope_dim),
                   .rope = columns_of(keys, cache->nope_dim, cache->rope_dim));
    if (!layer->job->model.window)
        return args;
    args.rotation = &pass->rotation;
    args.query_norm = layer->job->model.is_v41 ? NULL : &layer->query_norm;
    args.query_out = queries_of(*all);
    args.query_nope = columns_of(args.query_out, 0, cache->nope_dim);
    args.query = columns_of(args.query_out, cache->nope_dim, cache->rope_dim);
    return args;
}

void run_index_to_slot(const demo_layer *layer, const demo_pass *pass,
                       const hipkv_block_table *table, hipkv_tensor indices, hipkv_tensor slots) {
    const int64_t rows = pass->positions.shape[0];
    must_succeed(hipkv_index_to_slot(
        &HIPKV_MAKE(hipkv_index_to_slot_args, .table = table, .requests = pass->requests,
                    .indices = hipkv_tensor_2d(indices.data, HIPKV_INT32, rows, 1),
                    .slots = hipkv_tensor_2d(slots.data, HIPKV_INT32, rows, 1)),
        &layer->launch));
}

static void run_window_slots(const demo_layer *layer, const demo_pass *pass) {
    must_succeed(
        hipkv_window_slots(&HIPKV_MAKE(hipkv_window_slots_args, .table = &layer->tokens.table,
                                       .positions = pass->positions, .requests = pass->requests,
                                       .slots = pass->window.slots, .counts = pass->window.lengths),
                           &layer->launch));
}

static void run_layer(const demo_layer *layer, const demo_pass *pass) {
    run_model(layer, pass);
    const hipkv_mla_set_args write = write_args(layer, pass, &layer->tokens.cache);
    must_succeed(hipkv_mla_set(&write, &layer->launch));
    if (layer->job->model.window) {
        run_compressors(layer, pass);
        run_window_slots(layer, pass);
    }
    run_indexer(layer, pass);
    must_succeed(hipkv_sparse_mla(&pass->attention, &layer->launch));
}

void run_prefill(const demo_layer *layer, const demo_pass *pass, hipkv_tensor query_indptr) {
    must_succeed(hipkv_slot_mapping(
        &HIPKV_MAKE(hipkv_slot_mapping_args, .table = &layer->tokens.table,
                    .seq_lens = layer->seq_lens, .query_indptr = query_indptr, .slots = pass->slots,
                    .positions = pass->positions, .requests = pass->requests),
        &layer->launch));
    run_layer(layer, pass);
}

void run_advance(const demo_layer *layer, const demo_pass *pass) {
    must_succeed(
        hipkv_advance_step(&HIPKV_MAKE(hipkv_advance_step_args, .table = &layer->tokens.table,
                                       .sampled = layer->sampled, .seq_lens = layer->seq_lens,
                                       .tokens = layer->next_tokens, .positions = pass->positions,
                                       .slots = pass->slots),
                           &layer->launch));
}

void run_decode_step(const demo_layer *layer, const demo_pass *pass) {
    run_layer(layer, pass);
    run_advance(layer, pass);
}
