#include "harness/indexer_samples.h"
#include "tool/selftest/selftest.h"

/* Between them they reach every kernel of every target. */
static const struct {
    hipkv_format format;
    hipkv_dtype dtype;
} caches[] = {{HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3},
              {HIPKV_FORMAT_INDEXER_SHUFFLED, HIPKV_FP8_E4M3_FNUZ},
              {HIPKV_FORMAT_INDEXER_64, HIPKV_FP8_E4M3},
              {HIPKV_FORMAT_INDEXER_32, HIPKV_FP8_E4M3_FNUZ}};

static const char *selftest_indexer_cache(void) {
    for (int i = 0; i < COUNT_OF(caches); i++) {
        const hipkv_dtype dtype = caches[i].dtype;
        const hipkv_cache cache = new_indexer_cache(caches[i].format, dtype, 32, 2);
        const int width = cache.nope_dim;
        const hipkv_rotation rotation = HIPKV_MAKE(
            hipkv_rotation, .pairing = HIPKV_PAIRING_HALVES,
            .positions = NEW_INDICES(HIPKV_INT32, 1, 0, 1),
            .cos_sin = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 2, width / 2), 1));
        const hipkv_indexer_set_args set =
            HIPKV_MAKE(hipkv_indexer_set_args, .flags = i ? HIPKV_INDEXER_HADAMARD : 0,
                       .rotation = i ? &rotation : NULL, .cache = &cache,
                       .slots = NEW_INDICES(HIPKV_INT64, 63, -1, 17),
                       .keys = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 3, width), 1));
        RETURN_PROBLEM(MIRROR_RUN(indexer_set, &set, NULL));
        hipkv_indexer_get_args get =
            HIPKV_MAKE(hipkv_indexer_get_args, .cache = &cache, .slots = set.slots,
                       .keys = NEW_TENSOR(dtype, LAYOUT_DENSE, 3, width),
                       .scales = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 3));
        RETURN_PROBLEM(MIRROR_RUN(indexer_get, &get, NULL));
        const hipkv_block_table table = new_shuffled_table(32, 1, 2);
        const hipkv_sequences sequences =
            HIPKV_MAKE(hipkv_sequences, .table = &table, .indptr = NEW_INDICES(HIPKV_INT32, 0, 2),
                       .starts = NEW_INDICES(HIPKV_INT32, 31));
        get.slots = (hipkv_tensor){0};
        get.sequences = &sequences;
        RETURN_PROBLEM(MIRROR_RUN(indexer_get, &get, NULL));
        const hipkv_indexer_quantize_args quantize =
            HIPKV_MAKE(hipkv_indexer_quantize_args, .flags = set.flags,
                       .query = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 9, width), 1),
                       .weights = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 9), 1),
                       .out = NEW_TENSOR(dtype, LAYOUT_DENSE, 2, 9, width),
                       .out_weights = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 2, 9),
                       .scaling.is_power_of_two = i % 2, .rotation = set.rotation);
        RETURN_PROBLEM(MIRROR_RUN(indexer_quantize, &quantize, NULL));
    }
    return NULL;
}

static const char *selftest_indexer_scores(void) {
    for (int i = 0; i < COUNT_OF(caches); i++) {
        indexer_sample sample;
        make_queries_of_width(&sample, caches[i].dtype, LAYOUT_DENSE, 3, i ? 20 : 64,
                              layout_of(caches[i].format).row);
        make_ragged_keys(&sample, LAYOUT_DENSE, 300);
        sample.keys.starts = NEW_INDICES(HIPKV_INT32, 0, 7, 290);
        sample.keys.ends = NEW_INDICES(HIPKV_INT32, 280, 281, 300);
        hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 300);
        args.flags = HIPKV_INDEXER_FILL_REST;
        if (i >= 2)
            args.scores = NEW_TENSOR(i % 2 ? HIPKV_FP16 : HIPKV_BF16, LAYOUT_DENSE, 3, 300);
        RETURN_PROBLEM(MIRROR_RUN(indexer_scores, &args, NULL));
    }
    return NULL;
}

/* Two rows for a long request and for a short one, with pools of four. */
static const char *selftest_select(void) {
    enum { K = 16, WIDTH = 4 * K + 3 };
    for (int i = 0; i < COUNT_OF(caches); i++) {
        indexer_sample sample;
        make_queries_of_width(&sample, caches[i].dtype, LAYOUT_DENSE, 4, i ? 64 : 32,
                              layout_of(caches[i].format).row);
        make_paged_keys(&sample, caches[i].format, 16, 2, 300);
        if (i % 2)
            sample.keys.positions = NEW_INDICES(HIPKV_INT32, 1199, 5);
        else
            sample.keys.ends = NEW_INDICES(HIPKV_INT32, 1200, 6);
        sample.keys.rows_per_request = 2;
        sample.keys.pool_size = 4;
        const hipkv_block_table kv_table = new_shuffled_table(640, 2, 2);
        hipkv_select_args args = select_args_for(&sample, K, WIDTH);
        args.kv_table = &kv_table;
        args.first_keys = args.latest_keys = i / 2;
        args.slots = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 4, WIDTH);
        args.lengths = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 4);
        const hipkv_launch launch = NEW_LAUNCH(select, &args);
        RETURN_PROBLEM(MIRROR_RUN(select, &args, &launch));
    }
    return NULL;
}

static const char *selftest_select_in_chunks(void) {
    hipkv_launch launch = {0};
    for (int i = 0; i < 2; i++) {
        indexer_sample sample;
        make_queries(&sample, caches[i].dtype, LAYOUT_DENSE, 60, 4);
        make_keys_for_chunks(&sample, caches[i].format, 40);
        const hipkv_select_args args = select_args_for(&sample, 8, 8);
        if (i == 0)
            launch = NEW_LAUNCH(select, &args);
        RETURN_PROBLEM(MIRROR_RUN(select, &args, &launch));
    }
    return NULL;
}

static const char *selftest_kpool(void) {
    const hipkv_cache cache = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 4, 4);
    const hipkv_block_table table = new_shuffled_table(4, 2, 2);
    hipkv_kpool_set_args set =
        new_kpool_set(&cache, &table, HIPKV_BF16, LAYOUT_DENSE,
                      NEW_INDICES(HIPKV_INT32, 1, 1, 1, 1, 1, 1, 1, -1, 0),
                      NEW_INDICES(HIPKV_INT32, 14, 15, 16, 17, 18, 19, 20, 0, 3), 4, 4);
    fill_whole(set.key_rings, 3);
    RETURN_PROBLEM(MIRROR_RUN(kpool_set, &set, NULL));
    /* Pools of two have exact sums of squares. */
    const hipkv_norm norm = HIPKV_MAKE(
        hipkv_norm, .kind = HIPKV_NORM_RMS, .epsilon = 0.01,
        .weight = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, HIPKV_INDEXER_DIM), 1));
    const hipkv_rotation rotation =
        HIPKV_MAKE(hipkv_rotation, .positions = NEW_INDICES(HIPKV_INT32, 0, 1, 2, 0, 1),
                   .turns_last = 1, .pairing = HIPKV_PAIRING_ADJACENT,
                   .cos_sin = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 3, 64), 1));
    set = new_kpool_set(&cache, &table, HIPKV_BF16, LAYOUT_DENSE,
                        NEW_INDICES(HIPKV_INT32, 0, 0, 0, 1, 1), rotation.positions, 2, 2);
    set.states = NEW_INDICES(HIPKV_INT32, 1, 0);
    set.norm = &norm;
    set.rotation = &rotation;
    RETURN_PROBLEM(MIRROR_RUN(kpool_set, &set, NULL));
    hipkv_kpool_expand_args expand =
        HIPKV_MAKE(hipkv_kpool_expand_args,
                   .pools = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 2, 3), 3),
                   .ends = NEW_INDICES(HIPKV_INT32, 15, 100), .pool_size = 4,
                   .tokens = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 2, 16));
    RETURN_PROBLEM(MIRROR_RUN(kpool_expand, &expand, NULL));
    expand.positions = expand.ends;
    expand.ends = (hipkv_tensor){0};
    expand.lengths = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 2);
    return MIRROR_RUN(kpool_expand, &expand, NULL);
}

const selftest indexer_selftests[] = {SELFTEST(indexer_cache), SELFTEST(indexer_scores),
                                      SELFTEST(select),        SELFTEST(select_in_chunks),
                                      SELFTEST(kpool),         {0}};
