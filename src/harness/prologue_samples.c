#include "harness/prologue_samples.h"

#include "harness/indexer_samples.h"
#include "reference/reference.h"

enum { ROWS = 6, HEADS = 3, POSITIONS = 5 };

/* Eighths, in pairs on both sides of a mean of the row's own. */
static hipkv_tensor new_rows(hipkv_dtype dtype, tensor_layout layout, int64_t width) {
    const hipkv_tensor rows = NEW_TENSOR(dtype, layout, ROWS, width);
    for (int row = 0; row < ROWS; row++) {
        const double mean = (double)(random_below(17) - 8) / 8;
        for (int64_t i = 0; i < (width + 1) / 2; i++) {
            const double offset = 2 * i + 1 == width ? 0 : (double)random_below(33) / 8;
            set_value(&rows, row, i, 0, mean + offset);
            set_value(&rows, row, width - 1 - i, 0, mean - offset);
        }
    }
    return rows;
}

static hipkv_norm new_rms_norm(hipkv_dtype dtype, tensor_layout layout, int64_t width) {
    return HIPKV_MAKE(hipkv_norm, .kind = HIPKV_NORM_RMS, .epsilon = 0.01,
                      .weight = fill_normal(NEW_TENSOR(dtype, layout, width), 1));
}

static void make_layer_norm(hipkv_norm *norm, tensor_layout layout) {
    norm->kind = HIPKV_NORM_LAYER;
    norm->bias = fill_normal(NEW_TENSOR(HIPKV_FP32, layout, norm->weight.shape[0]), 1);
}

static hipkv_rotation new_rotation(tensor_layout layout, int64_t width) {
    return HIPKV_MAKE(hipkv_rotation, .pairing = HIPKV_PAIRING_ADJACENT,
                      .positions = NEW_INDICES(HIPKV_INT64, 4, 0, 1, -1, POSITIONS, 2),
                      .cos_sin = fill_normal(NEW_TENSOR(HIPKV_FP32, layout, POSITIONS, width), 1));
}

static hipkv_tensor new_slots(void) {
    return NEW_INDICES(HIPKV_INT32, 15, -1, 0, 7, 8, 3);
}

void make_mla_prologue_sample(mla_prologue_sample *sample, const hipkv_cache *cache,
                              hipkv_dtype dtype, tensor_layout layout) {
    const int64_t nope = cache->nope_dim, rope = cache->rope_dim;
    hipkv_mla_set_args *args = &sample->args;
    sample->norm = new_rms_norm(dtype, layout, nope);
    *args = HIPKV_MAKE(hipkv_mla_set_args, .cache = cache, .slots = new_slots(),
                       .nope = new_rows(dtype, layout, nope), .norm = &sample->norm,
                       .live_count = new_count(ROWS - 1));
    if (!rope)
        return;
    sample->rotation = new_rotation(layout, rope);
    args->rotation = &sample->rotation;
    args->rope = fill_normal(NEW_TENSOR(dtype, layout, ROWS, rope), 1);
    args->query = fill_normal(NEW_TENSOR(dtype, layout, ROWS, HEADS, rope), 1);
    args->query_nope = fill_normal(NEW_TENSOR(dtype, layout, ROWS, HEADS, nope), 1);
    args->query_out = NEW_TENSOR(dtype, layout, ROWS, HEADS, nope + rope);
}

/* With no weight, as DeepSeek V4 has it, and then with one and into fp8. */
static const char *check_query_norm(hipkv_mla_set_args args, tensor_layout layout,
                                    const hipkv_launch *launch) {
    const int64_t width = args.query_out.shape[2];
    if (width > 512 || width % 32)
        return NULL;
    hipkv_norm norm = HIPKV_MAKE(hipkv_norm, .kind = HIPKV_NORM_RMS, .epsilon = 0.01);
    args.query_norm = &norm;
    fill_whole(args.query_nope, 9);
    fill_whole(args.query, 9);
    const char *problem = MIRROR_RUN(mla_set, &args, launch);
    norm = new_rms_norm(HIPKV_FP32, layout, width);
    hipkv_rotation halves = *args.rotation;
    halves.pairing = HIPKV_PAIRING_HALVES;
    args.rotation = &halves;
    args.query_scale = new_scale(0.004F);
    args.query_out = NEW_TENSOR(HIPKV_FP8_E4M3, layout, ROWS, HEADS, width);
    return problem ? problem : MIRROR_RUN(mla_set, &args, launch);
}

const char *check_mla_prologue(const hipkv_cache *cache, hipkv_dtype dtype, tensor_layout layout) {
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    mla_prologue_sample sample;
    make_mla_prologue_sample(&sample, cache, dtype, layout);
    hipkv_mla_set_args *args = &sample.args;
    const char *problem = MIRROR_RUN(mla_set, args, &launch);
    make_layer_norm(&sample.norm, layout);
    problem = problem ? problem : MIRROR_RUN(mla_set, args, &launch);
    if (problem || !args->rotation)
        return problem;

    problem = check_query_norm(*args, layout, &launch);
    args->norm = NULL;
    args->query_scale = new_scale(0.004F); /* at which some elements saturate */
    sample.rotation.pairing = HIPKV_PAIRING_HALVES;
    for (hipkv_dtype fp8 = HIPKV_FP8_E4M3; fp8 <= HIPKV_FP8_E4M3_FNUZ && !problem; fp8++) {
        args->query_out = NEW_TENSOR(fp8, layout, ROWS, HEADS, args->query_out.shape[2]);
        problem = MIRROR_RUN(mla_set, args, &launch);
    }
    args->norm = &sample.norm;
    args->rotation = NULL;
    args->query_scale = NULL;
    args->query = args->query_nope = args->query_out = (hipkv_tensor){0};
    return problem ? problem : MIRROR_RUN(mla_set, args, &launch);
}

const char *check_indexer_prologue(hipkv_dtype dtype, tensor_layout layout) {
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    const hipkv_cache cache = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 16, 1);
    hipkv_norm norm = new_rms_norm(HIPKV_FP32, layout, HIPKV_INDEXER_DIM);
    const hipkv_rotation rotation = new_rotation(layout, 64);
    hipkv_indexer_set_args args =
        HIPKV_MAKE(hipkv_indexer_set_args, .cache = &cache, .slots = new_slots(), .norm = &norm,
                   .keys = new_rows(dtype, layout, HIPKV_INDEXER_DIM));
    const char *problem = MIRROR_RUN(indexer_set, &args, &launch);
    make_layer_norm(&norm, layout);
    args.rotation = &rotation;
    args.flags = HIPKV_INDEXER_HADAMARD;
    problem = problem ? problem : MIRROR_RUN(indexer_set, &args, &launch);

    hipkv_indexer_quantize_args both = HIPKV_MAKE(
        hipkv_indexer_quantize_args,
        .query = fill_normal(NEW_TENSOR(dtype, layout, ROWS, HEADS, HIPKV_INDEXER_DIM), 1),
        .out = NEW_TENSOR(cache.dtype, layout, ROWS, HEADS, HIPKV_INDEXER_DIM),
        .out_weights = NEW_TENSOR(HIPKV_FP32, layout, ROWS, HEADS), .cache = &cache,
        .slots = args.slots, .keys = new_rows(dtype, layout, HIPKV_INDEXER_DIM));
    problem = problem ? problem : MIRROR_RUN(indexer_quantize, &both, &launch);
    both.flags = HIPKV_INDEXER_HADAMARD | HIPKV_WRITE_SKIP_RESERVED;
    both.norm = &norm;
    both.rotation = &rotation;
    both.scaling.is_power_of_two = true;
    return problem ? problem : MIRROR_RUN(indexer_quantize, &both, &launch);
}
