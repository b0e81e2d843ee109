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

/* The first `parts` rows of these tokens' activations, in mirrors. */
static hipkv_tensor remake(const demo_layer *layer, int request, const int32_t *positions,
                           int count, int parts) {
    const demo_model *model = &layer->job->model;
    const demo_pass pass = {
        .requests = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, count),
        .positions = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, count),
        .activations = allocate_unwatched(
            hipkv_tensor_3d(NULL, layer->dtype, count, parts, model->nope_dim + model->rope_dim))};
    for (int i = 0; i < count; i++)
        set_index(&pass.requests, i, 0, request);
    const size_t bytes = (size_t)count * sizeof *positions;
    HIP_MUST(
        hipMemcpy(pass.requests.data, mirror_host(pass.requests.data), bytes, hipMemcpyDefault));
    HIP_MUST(hipMemcpy(pass.positions.data, positions, bytes, hipMemcpyDefault));
    run_model(layer, &pass);
    mirror_download(pass.activations.data,
                    (size_t)(count * pass.activations.strides[0]) * hipkv_dtype_size(layer->dtype));
    return pass.activations;
}

static const hipkv_keys *remake_keys(remade_keys *remade, const demo_layer *layer, int request,
                                     const int32_t *positions, int count, int key) {
    remade->cache = layer->tokens.cache;
    remade->cache.page_size = count + 1;
    remade->cache.num_pages = 1;
    allocate_cache(&remade->cache, 0);
    const hipkv_tensor slots = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, count), count);
    const hipkv_mla_set_args write = write_args(
        &remade->cache, slots, remake(layer, request, positions, count, FIRST_QUERY_HEAD), key);
    reference_mla_set(&write, NULL);
    remade->keys = HIPKV_MAKE(hipkv_keys, .cache = &remade->cache,
                              .slots = hipkv_tensor_2d(slots.data, HIPKV_INT32, 1, count));
    return &remade->keys;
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
        if (choices[i] >= 0) /* a compressed row comes from the token that completes it */
            positions[count++] = (choices[i] + 1) * model->compression - 1;
    const int visible = (position + 1) / model->compression;
    if (count < (visible < model->top_k ? visible : model->top_k) ||
        (position >= HK_PLANTED_POSITION && !has_planted_token(layer, pass, row)))
        error->worst_head = INFINITY;

    attention_slice slice;
    remade_keys chosen, window;
    hipkv_sparse_mla_args *args = slice_attention(&slice, &pass->attention, row, 1);
    args->q = queries_of(remake(layer, request, &position, 1, FIRST_QUERY_HEAD + model->heads));
    args->keys = remake_keys(&chosen, layer, request, positions, count,
                             model->window ? COMPRESSED_KEY : TOKEN_KEY);
    if (model->window) {
        for (count = 0; count < model->window && count <= position; count++)
            positions[count] = position - count;
        args->extra_keys = remake_keys(&window, layer, request, positions, count, TOKEN_KEY);
    }
    measure_sparse_mla_row(args, NULL, 0, error);
    free(positions);
}
