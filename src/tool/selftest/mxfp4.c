#include "reference/mxfp4.h"
#include "harness/compress_samples.h"
#include "harness/indexer_samples.h"
#include "tool/selftest/selftest.h"

enum { ROWS = 2, HEADS = 40, KEYS = 300 };

static const char *check_writers(const indexer_sample *sample) {
    const hipkv_indexer_quantize_args quantize = HIPKV_MAKE(
        hipkv_indexer_quantize_args, .cache = &sample->cache,
        .scale_cache = sample->keys.scale_cache, .slots = NEW_INDICES(HIPKV_INT32, 113, 6),
        .keys = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, ROWS, MXFP4_WIDTH), 1),
        .query = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, ROWS, HEADS, MXFP4_WIDTH), 1),
        .out = sample->query, .out_scales = sample->query_scales, .out_weights = sample->weights);
    RETURN_PROBLEM(MIRROR_RUN(indexer_quantize, &quantize, NULL));
    const hipkv_indexer_set_args set = HIPKV_MAKE(
        hipkv_indexer_set_args, .cache = quantize.cache, .scale_cache = quantize.scale_cache,
        .slots = NEW_INDICES(HIPKV_INT32, 6, 64), .keys = quantize.keys);
    RETURN_PROBLEM(MIRROR_RUN(indexer_set, &set, NULL));
    const hipkv_indexer_get_args get = HIPKV_MAKE(
        hipkv_indexer_get_args, .cache = quantize.cache, .scale_cache = quantize.scale_cache,
        .slots = quantize.slots, .keys = NEW_TENSOR(HIPKV_UINT8, LAYOUT_DENSE, ROWS, MXFP4_CODES),
        .scales = NEW_TENSOR(HIPKV_UINT8, LAYOUT_DENSE, ROWS, MXFP4_SCALES));
    return MIRROR_RUN(indexer_get, &get, NULL);
}

static const char *check_compressor(const indexer_sample *keys) {
    compress_sample sample;
    make_compress_sample(&sample, (compress_shape){.format = HIPKV_FORMAT_INDEXER,
                                                   .cache_dtype = HIPKV_FP8_E4M3,
                                                   .ratio = 4,
                                                   .flags = HIPKV_COMPRESS_ROUND_ROTATED,
                                                   .page_size = 4,
                                                   .most_tokens = 20,
                                                   .dtype = HIPKV_FP32});
    sample.cache = keys->cache;
    sample.args.scale_cache = keys->keys.scale_cache;
    next_compress_step(&sample, (int64_t[]){5, 0, 4});
    return MIRROR_RUN(compress, &sample.args, NULL);
}

/* Each layout is scored by another kernel: the usual one, the general one, and that for blocks. */
static const char *selftest_mxfp4(void) {
    for (int i = 0; i < 3; i++) {
        indexer_sample sample;
        make_queries(&sample, HIPKV_UINT8, LAYOUT_DENSE, ROWS, HEADS);
        make_paged_keys(&sample, HIPKV_FORMAT_INDEXER_MXFP4 + i, 64, 1, KEYS);
        sample.keys.ends = NEW_INDICES(HIPKV_INT32, KEYS);
        sample.keys.rows_per_request = ROWS;
        hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, KEYS);
        if (i == 1)
            args.scores = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, ROWS, KEYS);
        if (i == 2) {
            args.blocks =
                fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS, KEYS / 6), KEYS / 3);
            args.block_size = 6;
        }
        RETURN_PROBLEM(MIRROR_RUN(indexer_scores, &args, NULL));
        if (i == 0) {
            const hipkv_select_args select = select_args_for(&sample, 16, 16);
            const hipkv_launch launch = NEW_LAUNCH(select, &select);
            RETURN_PROBLEM(MIRROR_RUN(select, &select, &launch));
        }
        RETURN_PROBLEM(check_writers(&sample));
        RETURN_PROBLEM(check_compressor(&sample));
    }
    return NULL;
}

const selftest mxfp4_selftests[] = {SELFTEST(mxfp4), {0}};
