#include <math.h>

#include "probes/model.h"
#include "tool/demo/demo.h"

enum { DIM = HIPKV_INDEXER_DIM };

void make_indexer(demo_layer *layer) {
    const demo_model *model = &layer->job->model;
    deal_shuffled_pages(&layer->indexer, layer->job, has_small_sizes() ? 16 : 64,
                        model->pool_size * model->compression);
    layer->indexer.cache = HIPKV_MAKE(hipkv_cache, .format = HIPKV_FORMAT_INDEXER,
                                      .dtype = HIPKV_FP8_E4M3, .nope_dim = DIM);
    allocate_pages(&layer->indexer);
    if (model->pool_size == 1)
        return;
    const hipkv_tensor ring =
        hipkv_tensor_3d(NULL, layer->dtype, layer->job->sequences, model->pool_size, DIM);
    layer->key_rings = allocate_unwatched(ring);
    layer->gate_rings = allocate_unwatched(ring);
    layer->gate_bias = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, model->pool_size, DIM), 1);
}

void make_indexer_pass(demo_pass *pass, const demo_layer *layer) {
    const demo_model *model = &layer->job->model;
    const int64_t rows = pass->positions.shape[0], heads = model->indexer_heads;
    indexer_pass *own = &pass->indexer;
    own->activations = allocate_unwatched(
        hipkv_tensor_3d(NULL, layer->dtype, rows, HK_INDEXER_FIRST_HEAD + heads, DIM));
    own->slots = allocate_unwatched(hipkv_tensor_1d(NULL, HIPKV_INT32, rows));
    own->keys =
        HIPKV_MAKE(hipkv_indexer_keys, .cache = &layer->indexer.cache,
                   .table = &layer->indexer.table, .positions = pass->positions,
                   .requests = pass->requests, .pool_size = model->pool_size * model->compression);
    own->select = HIPKV_MAKE(
        hipkv_select_args, .flags = model->compression > 1 ? HIPKV_INDEXER_KEEP_POOLS : 0,
        .query = allocate_unwatched(hipkv_tensor_3d(NULL, HIPKV_FP8_E4M3, rows, heads, DIM)),
        .weights = allocate_unwatched(hipkv_tensor_2d(NULL, HIPKV_FP32, rows, heads)),
        .keys = &own->keys, .kv_table = &layer->chosen_from->table,
        .k = model->top_k / model->pool_size, .slots = pass->chosen.slots, .tokens = pass->choices,
        .lengths = pass->chosen.lengths);
}

hipkv_tensor indexer_part(const indexer_pass *own, int part, int64_t width) {
    const hipkv_tensor *all = &own->activations;
    return (hipkv_tensor){device_element(all, 0, part, 0),
                          all->dtype,
                          2,
                          {all->shape[0], width},
                          {all->strides[0], 1}};
}

static void run_pooled_write(const demo_layer *layer, const demo_pass *pass) {
    must_succeed(hipkv_kpool_set(
        &HIPKV_MAKE(
            hipkv_kpool_set_args, .cache = &layer->indexer.cache, .table = &layer->indexer.table,
            .keys = indexer_part(&pass->indexer, HK_INDEXER_KEY, DIM),
            .gates = indexer_part(&pass->indexer, HK_INDEXER_GATE, DIM),
            .gate_bias = layer->gate_bias, .positions = pass->positions, .requests = pass->requests,
            .key_rings = layer->key_rings, .gate_rings = layer->gate_rings),
        &layer->launch));
}

static void run_plain_write(const demo_layer *layer, const demo_pass *pass) {
    const indexer_pass *own = &pass->indexer;
    run_index_to_slot(layer, pass, &layer->indexer.table, pass->positions, own->slots);
    must_succeed(
        hipkv_indexer_set(&HIPKV_MAKE(hipkv_indexer_set_args, .flags = HIPKV_INDEXER_HADAMARD,
                                      .cache = &layer->indexer.cache, .slots = own->slots,
                                      .keys = indexer_part(own, HK_INDEXER_KEY, DIM)),
                          &layer->launch));
}

void run_indexer(const demo_layer *layer, const demo_pass *pass) {
    const indexer_pass *own = &pass->indexer;
    const int heads = layer->job->model.indexer_heads;
    if (layer->job->model.pool_size > 1)
        run_pooled_write(layer, pass);
    else if (!layer->job->model.window)
        run_plain_write(layer, pass);
    hipkv_tensor query = own->activations;
    query.data = device_element(&query, 0, HK_INDEXER_FIRST_HEAD, 0);
    query.shape[1] = heads;
    must_succeed(hipkv_indexer_quantize(
        &HIPKV_MAKE(hipkv_indexer_quantize_args, .flags = HIPKV_INDEXER_HADAMARD, .query = query,
                    .weights = indexer_part(own, HK_INDEXER_WEIGHTS, heads),
                    .out = own->select.query, .out_weights = own->select.weights,
                    .weight_factor = 1 / sqrt(DIM * heads),
                    .rotation = layer->job->model.window ? &pass->rotation : NULL),
        &layer->launch));
    must_succeed(hipkv_select(&own->select, &layer->launch));
}
