/* Top-k and select against a sort, on rows of several segments with special scores in any share. */
#include <math.h>

#include "indexer_check.h"

TestSuite(selection_properties, .fini = mirror_free_all);

enum { SEGMENT = 32768, SHORT_SEGMENT = 16384 };

typedef enum { NOT_A_NUMBER, INFINITE, ZERO, TIED, NEGATIVE, POSITIVE, KINDS } score_kind;

static double draw_score(score_kind kind) {
    const double sign = one_in(2) ? 1 : -1;
    switch (kind) {
    case NOT_A_NUMBER: return copysign(NAN, sign);
    case INFINITE: return sign * INFINITY;
    case ZERO: return sign * 0;
    case TIED: return (double)random_below(3) - 2;
    default: return (kind == NEGATIVE ? -1 : 1) * (float)fabs(random_normal());
    }
}

/* A row is a few runs. Each has its own shares, and a share may be anything from none to nearly
 * all. Half of the runs hardly have a number, so that their segments cannot fill k places. */
typedef struct score_source {
    int64_t width, left_in_run, shares[KINDS], total;
} score_source;

static double next_score(score_source *source) {
    if (source->left_in_run-- == 0) {
        source->left_in_run = random_below(source->width + 1);
        source->total = 0;
        for (int kind = 0; kind < KINDS; kind++) {
            const int64_t share =
                kind == NOT_A_NUMBER ? ONE_OF(1, 1 << 20) : ONE_OF(0, 0, 1, 30, 1000);
            source->total += source->shares[kind] = share;
        }
    }
    int kind = 0;
    for (int64_t drawn = random_below(source->total); drawn >= source->shares[kind]; kind++)
        drawn -= source->shares[kind];
    return draw_score((score_kind)kind);
}

static void run_topk(const hipkv_topk_args *args) {
    const hipkv_launch launch = NEW_LAUNCH(topk, args);
    ASSERT_AGREES(topk, args, &launch);
}

Test(selection_properties, negative_scores_beat_the_padding_of_a_segment_of_nan) {
    hipkv_topk_args args = HIPKV_MAKE(hipkv_topk_args, .indices = BLANK_INTS(1, 4),
                                      .scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, 40000));
    for (int i = 0; i < 40000; i++)
        set_value(&args.scores, 0, i, 0, i < 20000 ? NAN : -1);
    run_topk(&args);
    ASSERT_HOLDS(args.indices, 20000, 20001, 20002, 20003);
}

static void check_topk(int64_t width, int64_t rows, int64_t k) {
    hipkv_topk_args args = HIPKV_MAKE(
        hipkv_topk_args, .flags = one_in(2) ? HIPKV_TOPK_BY_SCORE : 0,
        .scores = NEW_TENSOR(HIPKV_FP32, any_layout(), rows, width), .indices = any_matrix(rows, k),
        .top_scores = optional(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, rows, k)));
    if (one_in(3))
        args.ids = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows, width);
    for (int64_t row = 0; row < rows; row++) {
        score_source scores = {.width = width}, ids = {.width = width};
        for (int64_t i = 0; i < width; i++) {
            set_value(&args.scores, row, i, 0, next_score(&scores));
            if (args.ids.data)
                set_index(&args.ids, row, i, isnan(next_score(&ids)) ? -1 : width - i);
        }
    }
    run_topk(&args);
    mirror_free_all();
}

Test(selection_properties, topk_on_both_sides_of_each_segment_boundary) {
    for (int seed = 0; seed < (has_small_sizes() ? 1 : 5); seed++) {
        random_seed(seed);
        FOR_EACH (int64_t, boundary, SHORT_SEGMENT, SEGMENT, 2 * SEGMENT, 3 * SEGMENT)
            FOR_EACH (int64_t, width, boundary - 1, boundary, boundary + 1)
                check_topk(width, 4, ONE_OF(1, 4, 512, 2048, HIPKV_MAX_TOPK));
        /* The winners of so many parts fill a segment, or more. */
        FOR_EACH (int64_t, past, 0, 1)
            check_topk(SEGMENT / HIPKV_MAX_TOPK * SEGMENT + past, 2, HIPKV_MAX_TOPK);
    }
}

/* Every product is 1, so a key's score is its scale. */
static void check_select(int64_t keys, int32_t k) {
    indexer_sample sample;
    make_queries(&sample, any_e4m3(), LAYOUT_DENSE, 1, 1);
    fill_value(sample.query, 1);
    fill_value(sample.weights, 1.0 / DIM);
    sample.cache = new_indexer_cache(HIPKV_FORMAT_INDEXER, sample.query.dtype, 64, keys / 64 + 1);
    sample.table = new_shuffled_table(64, 1, sample.cache.num_pages);
    sample.keys = HIPKV_MAKE(hipkv_indexer_keys, .cache = &sample.cache, .table = &sample.table,
                             .ends = NEW_INDICES(HIPKV_INT64, keys));
    score_source scores = {.width = keys};
    for (int64_t key = 0; key < keys; key++) {
        const int64_t slot = table_slot(&sample.table, 0, key, NULL, 0, 0);
        memset(mirror_host(cache_row(&sample.cache, slot)),
               (int)encode_number(sample.cache.dtype, 1), DIM);
        write_number(HIPKV_FP32, mirror_host(cache_row_scales(&sample.cache, slot)),
                     next_score(&scores));
    }
    hipkv_select_args args = select_args_for(&sample, k, k);
    args.flags = one_in(2) ? HIPKV_TOPK_BY_SCORE : 0;
    args.kv_table = &sample.table;
    args.slots = BLANK_INTS(1, k);
    args.lengths = BLANK_INTS(1);
    RUN(select, &args);
    mirror_free_all();
}

Test(selection_properties, select_on_both_sides_of_each_segment_boundary) {
    for (int seed = 0; seed < (has_small_sizes() ? 1 : 5); seed++) {
        random_seed(seed);
        FOR_EACH (int64_t, boundary, SHORT_SEGMENT, SEGMENT, 2 * SEGMENT)
            FOR_EACH (int64_t, keys, boundary - 1, boundary, boundary + 1)
                check_select(keys, (int32_t)ONE_OF(4, 512, 2048, HIPKV_MAX_TOPK));
    }
}
