#include <math.h>

#include "probes/model.h"
#include "tool/demo/demo.h"

#define EPSILON 1e-6

static demo_compressor new_compressor(const demo_job *job, int width, int first_column) {
    const int ratio = job->model.compression;
    const bool is_v41 = job->model.is_v41;
    const hipkv_tensor rings =
        hipkv_tensor_3d(NULL, HIPKV_FP32, job->sequences, 2 * ratio, is_v41 ? width : 2 * width);
    const hipkv_tensor weight = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, width);
    for (int i = 0; i < width; i++)
        set_value(&weight, i, 0, 0, 1 + random_normal() / 8);
    return (demo_compressor){
        .first_column = first_column,
        .ratio = ratio,
        .flags = is_v41 ? HIPKV_COMPRESS_ROUND_NORMED
                        : HIPKV_COMPRESS_OVERLAP | HIPKV_COMPRESS_ROUND_ROTATED,
        .gate_bias = is_v41
                         ? (hipkv_tensor){0}
                         : fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, ratio, 2 * width), 1),
        .value_rings = allocate_unwatched(rings),
        .gate_rings = allocate_unwatched(rings),
        .norm =
            HIPKV_MAKE(hipkv_norm, .kind = HIPKV_NORM_RMS, .weight = weight, .epsilon = EPSILON)};
}

static hipkv_tensor new_angles(int64_t positions, int pairs) {
    const hipkv_tensor cos_sin = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, positions, 2 * pairs);
    for (int pair = 0; pair < pairs; pair++) {
        const double frequency = pow(160000, -(double)pair / pairs);
        for (int64_t position = 0; position < positions; position++) {
            set_value(&cos_sin, position, pair, 0, cos((double)position * frequency));
            set_value(&cos_sin, position, pairs + pair, 0, sin((double)position * frequency));
        }
    }
    return cos_sin;
}

void make_compressors(demo_layer *layer) {
    const demo_job *job = layer->job;
    const int64_t positions = layer->tokens.table.pages.shape[1] * job->model.page_size;
    const int ring_size = 2 * job->model.compression;
    layer->row_compressor = new_compressor(job, job->model.nope_dim + job->model.rope_dim, 0);
    layer->key_compressor = new_compressor(job, HIPKV_INDEXER_DIM, HK_FIRST_KEY_PROJECTION);
    layer->cos_sin = new_angles(positions, job->model.rope_dim / 2);
    layer->query_norm = HIPKV_MAKE(hipkv_norm, .kind = HIPKV_NORM_RMS, .epsilon = EPSILON);
    /* A table that gives a request the same page in every column maps its tokens to a ring. */
    hipkv_tensor rings =
        NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, job->sequences, positions / ring_size);
    for (int64_t i = 0; i < job->sequences * rings.shape[1]; i++)
        set_index(&rings, i / rings.shape[1], i % rings.shape[1], i / rings.shape[1]);
    layer->ring_table = HIPKV_MAKE(hipkv_block_table, .pages = rings, .page_size = ring_size);
}

hipkv_rotation rotation_at(const demo_layer *layer, hipkv_tensor positions) {
    return HIPKV_MAKE(hipkv_rotation, .pairing = HIPKV_PAIRING_ADJACENT, .turns_last = 1,
                      .positions = positions, .cos_sin = layer->cos_sin);
}

hipkv_compress_args compress_args(const demo_compressor *compressor, const demo_pass *pass,
                                  const hipkv_cache *cache, hipkv_tensor slots) {
    hipkv_tensor values = pass->projections;
    values.data = device_element(&values, 0, compressor->first_column, 0);
    values.shape[1] = compressor->value_rings.shape[2];
    hipkv_tensor gates = values;
    gates.data = device_element(&values, 0, values.shape[1], 0);
    return HIPKV_MAKE(hipkv_compress_args,
                      .flags = compressor->flags | (pass->is_decode ? HIPKV_COMPRESS_DECODE : 0),
                      .ratio = compressor->ratio, .values = values, .gates = gates,
                      .gate_bias = compressor->gate_bias, .positions = pass->positions,
                      .value_states = compressor->value_rings,
                      .gate_states = compressor->gate_rings, .state_slots = pass->state_slots,
                      .norm = &compressor->norm, .rotation = &pass->rotation, .cache = cache,
                      .slots = slots);
}

/* V4.1 projects each compressed row to its key, so there is nothing left to pool. */
static hipkv_compress_args projected_key_args(const demo_layer *layer, const demo_pass *pass) {
    return HIPKV_MAKE(
        hipkv_compress_args, .flags = HIPKV_COMPRESS_ROUND_NORMED | HIPKV_COMPRESS_ROUND_ROTATED,
        .ratio = layer->key_compressor.ratio,
        .values = indexer_part(&pass->indexer, HK_INDEXER_KEY, HIPKV_INDEXER_DIM),
        .positions = pass->positions, .norm = &layer->key_compressor.norm,
        .rotation = &pass->rotation, .cache = &layer->indexer.cache, .slots = pass->indexer.slots);
}

void run_compressors(const demo_layer *layer, const demo_pass *pass) {
    run_index_to_slot(layer, pass, &layer->ring_table, pass->positions, pass->state_slots);
    run_index_to_slot(layer, pass, &layer->indexer.table, pass->completed, pass->indexer.slots);
    run_index_to_slot(layer, pass, &layer->compressed.table, pass->completed, pass->completed);
    const hipkv_compress_args rows =
        compress_args(&layer->row_compressor, pass, &layer->compressed.cache, pass->completed);
    must_succeed(hipkv_compress(&rows, &layer->launch));
    hipkv_compress_args keys = layer->job->model.is_v41
                                   ? projected_key_args(layer, pass)
                                   : compress_args(&layer->key_compressor, pass,
                                                   &layer->indexer.cache, pass->indexer.slots);
    keys.flags |= HIPKV_INDEXER_HADAMARD;
    must_succeed(hipkv_compress(&keys, &layer->launch));
}
