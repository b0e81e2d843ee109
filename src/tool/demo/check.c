/* A row's expected result, with no page, table or cached byte of the run in it: the model makes the
 * row's keys again, and the references quantise them and attend to them. */
#include <math.h>
#include <stdlib.h>

#include "probes/model.h"
#include "reference/reference.h"
#include "tool/demo/demo.h"

typedef struct remade_keys {
    hipkv_cache cache;
    hipkv_keys keys;
} remade_keys;

static hipkv_tensor new_vector(int count) {
    return NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, count);
}

/* For the references. It has nothing for the model to fill yet. */
static demo_pass new_pass(const demo_layer *layer, int count) {
    demo_pass pass = {.requests = new_vector(count),
                      .positions = new_vector(count),
                      .slots = new_vector(count),
                      .state_slots = new_vector(count)};
    pass.rotation = rotation_at(layer, pass.positions);
    return pass;
}

/* Has the model make these tokens again, and brings `made`, which is the pass's, to its mirror. */
static void remake(const demo_layer *layer, const demo_pass *pass, int request,
                   const int32_t *positions, const hipkv_tensor *made) {
    const int64_t count = pass->positions.shape[0];
    for (int64_t i = 0; i < count; i++) {
        set_index(&pass->requests, i, 0, request);
        set_index(&pass->positions, i, 0, positions[i]);
    }
    const size_t bytes = (size_t)count * sizeof *positions;
    HIP_MUST(
        hipMemcpy(pass->requests.data, mirror_host(pass->requests.data), bytes, hipMemcpyDefault));
    HIP_MUST(hipMemcpy(pass->positions.data, positions, bytes, hipMemcpyDefault));
    run_model(layer, pass);
    mirror_download(made->data, (size_t)(count * made->strides[0]) * hipkv_dtype_size(made->dtype));
}

/* An empty cache, and `count` of its slots. */
static hipkv_tensor begin_keys(remade_keys *remade, const paged_cache *like, int count) {
    remade->cache = like->cache;
    remade->cache.page_size = count + 1;
    remade->cache.num_pages = 1;
    allocate_cache(&remade->cache, 0);
    const hipkv_tensor slots = fill_distinct(new_vector(count), count);
    remade->keys = HIPKV_MAKE(hipkv_keys, .cache = &remade->cache,
                              .slots = hipkv_tensor_2d(slots.data, HIPKV_INT32, 1, count));
    return slots;
}

/* Returns the first `heads` of their queries. */
static hipkv_tensor remake_tokens(remade_keys *remade, const demo_layer *layer, int request,
                                  const int32_t *positions, int count, int heads) {
    const demo_model *model = &layer->job->model;
    demo_pass pass = new_pass(layer, count);
    pass.slots = begin_keys(remade, &layer->tokens, count);
    pass.activations = allocate_unwatched(hipkv_tensor_3d(
        NULL, layer->dtype, count, FIRST_QUERY_HEAD + heads, model->nope_dim + model->rope_dim));
    remake(layer, &pass, request, positions, &pass.activations);
    const hipkv_mla_set_args write = write_args(layer, &pass, &remade->cache);
    reference_mla_set(&write, NULL);
    return queries_of(pass.activations);
}

/* Each from the tokens of its group and the one before, through a ring of the check's own. */
static void remake_compressed(remade_keys *remade, const demo_layer *layer, int request,
                              const int32_t *groups, int count) {
    const int ratio = layer->job->model.compression, span = 2 * ratio;
    const hipkv_tensor slots = begin_keys(remade, &layer->compressed, count);
    demo_compressor compressor = layer->row_compressor;
    const int64_t width = compressor.value_rings.shape[2];
    compressor.value_rings = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, span, width);
    compressor.gate_rings = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, span, width);
    demo_pass pass = new_pass(layer, span);
    pass.projections = allocate_unwatched(hipkv_tensor_2d(NULL, HIPKV_FP32, span, HK_PROJECTIONS));
    const hipkv_compress_args args = compress_args(&compressor, &pass, &remade->cache, pass.slots);
    for (int key = 0; key < count; key++) {
        int32_t positions[2 * HIPKV_MAX_KPOOL_SIZE];
        for (int i = 0; i < span; i++) {
            positions[i] = (groups[key] - 1) * ratio + i;
            set_index(&pass.state_slots, i, 0, i);
            set_index(&pass.slots, i, 0, i == span - 1 ? get_index(&slots, key, 0) : -1);
        }
        remake(layer, &pass, request, positions, &pass.projections);
        reference_compress(&args, NULL);
    }
}

static const int32_t *download_choices(const demo_pass *pass, int64_t row) {
    return mirror_download(device_element(&pass->choices, row, 0, 0),
                           (size_t)pass->choices.shape[1] * sizeof(int32_t));
}

bool has_planted_token(const demo_layer *layer, const demo_pass *pass, int64_t row) {
    const int32_t *choices = download_choices(pass, row);
    for (int64_t i = 0; i < pass->choices.shape[1]; i++)
        if (choices[i] == HK_PLANTED_POSITION / layer->job->model.compression)
            return true;
    return false;
}

void check_row(const demo_layer *layer, const demo_pass *pass, int64_t row, int request,
               int position, attention_error *error) {
    const demo_model *model = &layer->job->model;
    const int64_t width = pass->choices.shape[1];
    const int32_t *choices = download_choices(pass, row);
    int32_t *positions = must_calloc((size_t)(width + model->window), sizeof *positions);
    int count = 0;
    for (int64_t i = 0; i < width; i++)
        if (choices[i] >= 0)
            positions[count++] = choices[i];
    const int visible = (position + 1) / model->compression;
    if (count < (visible < model->top_k ? visible : model->top_k) ||
        (position >= HK_PLANTED_POSITION && !has_planted_token(layer, pass, row)))
        error->worst_head = INFINITY;

    attention_slice slice;
    remade_keys own, chosen, window;
    hipkv_sparse_mla_args *args = slice_attention(&slice, &pass->attention, row, 1);
    args->q = remake_tokens(&own, layer, request, &position, 1, model->heads);
    args->keys = &chosen.keys;
    hipkv_rotation rotation;
    if (model->window) {
        rotation = rotation_at(layer, NEW_INDICES(HIPKV_INT32, position));
        args->inverse_rotation = &rotation;
        remake_compressed(&chosen, layer, request, positions, count);
        for (count = 0; count < model->window && count <= position; count++)
            positions[count] = position - count;
        remake_tokens(&window, layer, request, positions, count, 0);
        args->extra_keys = &window.keys;
    } else {
        remake_tokens(&chosen, layer, request, positions, count, 0);
    }
    measure_sparse_mla_row(args, NULL, 0, error);
    free(positions);
}
