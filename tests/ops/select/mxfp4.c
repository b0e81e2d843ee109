#include "reference/mxfp4.h"

#include <math.h>

#include "harness/compress_samples.h"
#include "indexer_check.h"
#include "reference/pool.h"

TestSuite(mxfp4, .fini = mirror_free_all);

enum {
    FLAT = HIPKV_FORMAT_INDEXER_MXFP4,
    SHUFFLED = HIPKV_FORMAT_INDEXER_MXFP4_SHUFFLED,
    CODES = HIPKV_FORMAT_INDEXER_MXFP4_CODES,
    SCALES = HIPKV_FORMAT_INDEXER_MXFP4_SCALES
};

static int32_t any_page_size(hipkv_format format) {
    return (int32_t)(format == FLAT       ? ONE_OF(1, 3, 16, 64)
                     : format == SHUFFLED ? ONE_OF(32, 96)
                                          : ONE_OF(64, 128));
}

/* One key has ties, a negative zero, NaN and an infinity; a large group; zeros; and a tiny group.
 */
Test(mxfp4, writers_give_the_golden_bytes) {
    static const struct {
        hipkv_format format;
        int chunks[4], scales[4]; /* of row 37 */
    } layouts[] = {{FLAT, {2368, 2384, 2400, 2416}, {4244, 4245, 4246, 4247}},
                   {SHUFFLED, {2128, 2640, 3152, 3664}, {4234, 4298, 4235, 4299}},
                   {CODES, {592, 1616, 2640, 3664}, {22, 86, 150, 214}}};
    static const double first[] = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5,
                                   5,    6,    -0.1, -3,   NAN, -INFINITY};
    static const uint8_t codes[4][16] = {{0x20, 0x42, 0x64, 0x76, 0xD8, 0xF7}, {0xD1}, {0}, {0x01}};
    static const uint8_t scales[] = {127, 138, 1, 1};
    const hipkv_tensor keys = fill_value(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, DIM), 0);
    for (int d = 0; d < COUNT_OF(first); d++)
        set_value(&keys, 0, d, 0, first[d]);
    set_value(&keys, 0, 32, 0, 1024);
    set_value(&keys, 0, 33, 0, -6145);
    set_value(&keys, 0, 96, 0, 0x1p-127);
    for (int i = 0; i < COUNT_OF(layouts); i++) {
        const hipkv_cache cache = new_indexer_cache(layouts[i].format, HIPKV_UINT8, 64, 1);
        const hipkv_cache apart = new_indexer_cache(SCALES, HIPKV_UINT8, 64, 1);
        const hipkv_indexer_set_args args =
            HIPKV_MAKE(hipkv_indexer_set_args, .cache = &cache, .slots = INTS(37), .keys = keys,
                       .scale_cache = cache.format == CODES ? &apart : NULL);
        RUN(indexer_set, &args);
        const uint8_t *page = mirror_host(cache.data);
        const uint8_t *scale_page = args.scale_cache ? mirror_host(apart.data) : page;
        for (int group = 0; group < 4; group++) {
            cr_assert_arr_eq(page + layouts[i].chunks[group], codes[group], 16);
            cr_assert_eq(scale_page[layouts[i].scales[group]], scales[group]);
        }
    }
}

/* Each group has a size of its own, and few enough bits that many values tie. */
static hipkv_tensor fill_groups(hipkv_tensor rows) {
    const int64_t heads = rows.rank == 3 ? rows.shape[1] : 1;
    for (int64_t i = 0; i < rows.shape[0] * heads * 4; i++) {
        const int exponent =
            (int)(rows.dtype == HIPKV_FP16 ? random_below(20) - 16 : random_below(240) - 133);
        for (int64_t d = i % 4 * 32; d < i % 4 * 32 + 32; d++)
            set_value(&rows, i / 4 / heads, rows.rank == 3 ? i / 4 % heads : d,
                      rows.rank == 3 ? d : 0, ldexp((double)(random_below(61) - 30), exponent));
    }
    return rows;
}

Test(mxfp4, any_write_and_gather_agree_with_the_reference) {
    for (int seed = 0; seed < 18; seed++) {
        random_seed(seed);
        const hipkv_format format = FLAT + seed % 3;
        const int32_t page_size = any_page_size(format);
        hipkv_cache cache = new_indexer_cache(format, HIPKV_UINT8, page_size, 20);
        cache.page_stride = one_in(2) ? 0 : INT64_C(68) * page_size + ONE_OF(48, 5);
        allocate_cache(&cache, one_in(3));
        hipkv_cache apart = new_indexer_cache(SCALES, HIPKV_UINT8, page_size, 20);
        apart.page_stride = INT64_C(4) * page_size + seed;
        allocate_cache(&apart, one_in(3));
        const int64_t rows = 1 + random_below(19), heads = 1 + random_below(5);
        hipkv_indexer_set_args set = HIPKV_MAKE(
            hipkv_indexer_set_args, .cache = &cache, .scale_cache = format == CODES ? &apart : NULL,
            .slots = fill_distinct(any_vector(rows), cache_slots(&cache)),
            .keys = fill_groups(NEW_TENSOR(any_real_type(), any_layout(), rows, DIM)),
            .scaling = {.divisor = (float)ONE_OF(0, 0, 4), .least_scale = one_in(3) ? 1e-4F : 0},
            .live_count = any_live_count(rows));
        set_index(&set.slots, random_below(rows), 0, garbage(cache_slots(&cache)));
        RUN(indexer_set, &set);
        hipkv_indexer_quantize_args quantize = HIPKV_MAKE(
            hipkv_indexer_quantize_args, .scaling = set.scaling, .live_count = set.live_count,
            .query = fill_groups(NEW_TENSOR(any_real_type(), any_layout(), rows, heads, DIM)),
            .weights = fill_whole(NEW_TENSOR(HIPKV_BF16, any_layout(), rows, heads), 9),
            .weight_factor = 0.3, .out = NEW_TENSOR(HIPKV_UINT8, any_layout(), rows, heads, 64),
            .out_scales = NEW_TENSOR(HIPKV_UINT8, any_layout(), rows, heads, 4),
            .out_weights = NEW_TENSOR(HIPKV_FP32, any_layout(), rows, heads));
        if (seed % 2) {
            quantize.cache = set.cache;
            quantize.scale_cache = set.scale_cache;
            quantize.slots = set.slots;
            quantize.keys = fill_groups(set.keys);
        }
        RUN(indexer_quantize, &quantize);
        const hipkv_indexer_get_args get =
            HIPKV_MAKE(hipkv_indexer_get_args, .cache = &cache, .scale_cache = set.scale_cache,
                       .slots = set.slots, .keys = NEW_TENSOR(HIPKV_UINT8, any_layout(), rows, 64),
                       .scales = NEW_TENSOR(HIPKV_UINT8, any_layout(), rows, 4),
                       .live_count = any_live_count(rows));
        RUN(indexer_get, &get);
        mirror_free_all();
    }
}

Test(mxfp4, the_compressor_writes_each_layout) {
    FOR_EACH (hipkv_format, format, FLAT, SHUFFLED, CODES) {
        compress_sample sample;
        make_compress_sample(&sample,
                             (compress_shape){.format = HIPKV_FORMAT_INDEXER,
                                              .cache_dtype = HIPKV_FP8_E4M3,
                                              .ratio = format == FLAT ? 1 : 4,
                                              .flags = HIPKV_COMPRESS_ROUND_ROTATED,
                                              .state = format == FLAT ? NO_STATE : STATE_IN_PAGES,
                                              .page_size = format == FLAT ? 1 : 4,
                                              .most_tokens = 20,
                                              .dtype = format == CODES ? HIPKV_BF16 : HIPKV_FP32});
        const hipkv_cache apart = new_indexer_cache(SCALES, HIPKV_UINT8, 64, 1);
        sample.cache = new_indexer_cache(format, HIPKV_UINT8, 64, 1);
        sample.args.scale_cache = format == CODES ? &apart : NULL;
        next_compress_step(&sample, (int64_t[]){17, 4, 9});
        RUN(compress, &sample.args);
    }
}

static void make_any_keys(indexer_sample *sample, int seed, int64_t requests, int64_t most) {
    if (seed % 4 == 3) {
        make_ragged_keys(sample, any_layout(), most);
        sample->keys.starts = fill_drawn(any_vector(requests), most / 2 + 1, true);
    } else {
        make_paged_keys(sample, FLAT + seed % 4, any_page_size(FLAT + seed % 4), requests, most);
        fill_drawn(sample->table.pages, sample->cache.num_pages, seed % 3 == 0);
    }
    sample->keys.ends = fill_drawn(any_vector(requests), most + 1, seed % 3 == 0);
}

Test(mxfp4, any_scores_and_selection_agree_with_the_reference) {
    for (int seed = 0; seed < (has_small_sizes() ? 16 : 96); seed++) {
        random_seed(seed);
        const int64_t together = ONE_OF(1, 2, 5), requests = 1 + random_below(2);
        const int64_t rows = together * requests, most = 1 + random_below(700);
        indexer_sample sample;
        make_queries(&sample, HIPKV_UINT8, any_layout(), rows, ONE_OF(3, 32, 33, 64));
        make_any_keys(&sample, seed, requests, most);
        sample.keys.rows_per_request = (int32_t)together;
        hipkv_indexer_scores_args scores = scores_args_for(&sample, any_layout(), most);
        scores.live_count = any_live_count(rows);
        run_scores(&scores);
        hipkv_select_args select = select_args_for(&sample, 20, 20);
        select.top_scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, rows, 20);
        select.blocks = fill_drawn(any_matrix(rows, 9), most / 8 + 1, true);
        select.block_size = 8;
        RUN(select, &select);
        mirror_free_all();
    }
}

Test(mxfp4, later_chunks_score_it_too) {
    indexer_sample sample;
    make_queries(&sample, HIPKV_UINT8, LAYOUT_DENSE, 60, 4);
    make_keys_for_chunks(&sample, SHUFFLED, 40);
    const hipkv_select_args args = select_args_for(&sample, 8, 8);
    RUN(select, &args);
}

/* Key n has only element n, and the query is 2^-100 throughout its group, or its negative. */
Test(mxfp4, every_code_decodes_exactly_under_far_scales) {
    static const double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    static const int exponents[] = {-20, 0, 60, 125};
    indexer_sample sample;
    make_queries(&sample, HIPKV_UINT8, LAYOUT_DENSE, 1, 2);
    make_ragged_keys(&sample, LAYOUT_DENSE, DIM + 1);
    sample.keys.ends = INTS(DIM + 1);
    uint8_t *query = mirror_host(sample.query.data), *codes = mirror_host(sample.keys.data.data);
    uint8_t *scales = mirror_host(sample.keys.scales.data);
    memset(query, 0x22, 64);
    memset(query + 64, 0xAA, 64);
    memset(mirror_host(sample.query_scales.data), 127 - 100, 8);
    set_value(&sample.weights, 0, 0, 0, 1);
    set_value(&sample.weights, 0, 1, 0, -1);
    for (int n = 0; n < DIM; n++) {
        const int code = (n + n / 16) % 16;
        /* Its zeros have its sign, since RDNA 3 sums products of mixed signs inexactly. */
        memset(&codes[(size_t)n * 64], code < 8 ? 0 : 0x88, 64);
        codes[n * 64 + n / 2] |= (uint8_t)(code << n % 2 * 4);
        scales[n * 4 + n / 32] = (uint8_t)(127 + exponents[n / 32]);
    }
    scales[DIM * 4 + 2] = 255;
    const hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, DIM + 1);
    mirror_upload();
    ASSERT_SUCCESS(hipkv_indexer_scores(&args, NULL));
    const float *scores = mirror_download(args.scores.data, sizeof(float[DIM + 1]));
    for (int n = 0; n < DIM; n++) {
        const int code = (n + n / 16) % 16;
        const double size = ldexp(magnitudes[code % 8], exponents[n / 32] - 100);
        cr_assert_eq(scores[n], code < 8 ? size : -size, "key %d scores %g", n, scores[n]);
    }
    cr_assert_eq(scores[DIM], 0, "a NaN scale counts as 0");
}

/* Gives one group a greater scale and codes of 0, so that the row's other groups still count. */
static void raise_a_scale(const hipkv_tensor *codes, const hipkv_tensor *scales, int64_t row,
                          int exponent) {
    const int64_t group = random_below(4);
    memset((uint8_t *)mirror_host(codes->data) + 64 * row + 16 * group, 0, 16);
    uint8_t *own = (uint8_t *)mirror_host(scales->data) + 4 * row;
    memset(own, 127, 4);
    own[group] = (uint8_t)(127 + exponent);
}

/* Hopper folds scales within 26 binades into fp8 codes, and mends all other scores in bf16. */
Test(mxfp4, scores_stay_exact_however_far_a_rows_scales_lie_apart) {
    static const struct {
        int of_keys, of_a_head, of_weights;
    } exponents[] = {{26, 26, 0}, {27, 1, 0},  {13, 27, 0}, {100, 0, 0},
                     {128, 0, 0}, {0, 128, 0}, {0, 0, -90}, {0, 0, 108}};
    const int64_t rows = has_small_sizes() ? 3 : 70, count = has_small_sizes() ? 40 : 20000;
    for (int seed = 0; seed < COUNT_OF(exponents); seed++) {
        random_seed(seed);
        const int64_t heads = seed % 2 ? 33 : 4;
        indexer_sample sample;
        make_queries(&sample, HIPKV_UINT8, LAYOUT_DENSE, rows, heads);
        make_ragged_keys(&sample, LAYOUT_DENSE, count);
        sample.keys.ends = fill_drawn(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows), count, false);
        set_index(&sample.keys.ends, 1, 0, count);
        for (int i = 0; i < 5; i++)
            raise_a_scale(&sample.keys.data, &sample.keys.scales, i ? random_below(count) : 0,
                          exponents[seed].of_keys);
        raise_a_scale(&sample.query, &sample.query_scales, heads + 2, exponents[seed].of_a_head);
        for (int64_t head = 0; head < heads; head++)
            set_value(&sample.weights, 1, head, 0,
                      ldexp(get_value(&sample.weights, 1, head, 0), exponents[seed].of_weights));
        hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, count);
        run_scores(&args);
        args = scores_args_for(&sample, LAYOUT_DENSE, 32);
        args.blocks = fill_drawn(any_matrix(rows, 4), 3, true);
        args.block_size = 8;
        run_scores(&args);
        mirror_free_all();
    }
}

/* One product is 2^16 and 96 more are 1, which a sum of 14 bits would lose. */
Test(mxfp4, sixteen_bit_products_keep_whole_sums) {
    indexer_sample sample;
    make_queries(&sample, HIPKV_UINT8, LAYOUT_DENSE, 1, 1);
    make_ragged_keys(&sample, LAYOUT_DENSE, 1);
    sample.keys.ends = INTS(1);
    FOR_EACH (hipkv_tensor *, codes, &sample.query, &sample.keys.data) {
        memset(mirror_host(codes->data), 0x22, 64);
        memcpy(mirror_host(codes->data), (uint8_t[16]){2}, 16);
    }
    FOR_EACH (hipkv_tensor *, scales, &sample.query_scales, &sample.keys.scales)
        memcpy(mirror_host(scales->data), (uint8_t[]){135, 127, 127, 127}, 4);
    set_value(&sample.weights, 0, 0, 0, 1);
    hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 1);
    args.flags = HIPKV_INDEXER_FP16_PRODUCTS;
    run_scores(&args);
    cr_assert_eq(get_value(&args.scores, 0, 0, 0), 65536 + 96);
}

static hipkv_pool new_pool(hipkv_format format) {
    hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .format = format, .num_layers = 2, .num_pages = 20,
                                 .page_size = any_page_size(format),
                                 .row_bytes = layout_of(format).row + layout_of(format).scales);
    allocate_pool(&pool, (pool_layout)random_below(3), ONE_OF(0, 5, 16), false);
    return pool;
}

Test(mxfp4, rows_move_with_their_scales) {
    static const hipkv_format pairs[][2] = {
        {FLAT, FLAT}, {FLAT, SHUFFLED}, {SHUFFLED, FLAT}, {CODES, CODES}, {SCALES, SCALES}};
    for (int i = 0; i < 2 * COUNT_OF(pairs); i++) {
        const hipkv_pool from = new_pool(pairs[i / 2][0]), to = new_pool(pairs[i / 2][1]);
        const hipkv_copy_rows_args args = HIPKV_MAKE(
            hipkv_copy_rows_args, .flags = i % 2 ? HIPKV_COPY_OVERLAPPING : 0,
            .source = i % 2 ? &to : &from, .destination = &to,
            .source_slots = fill_drawn(any_vector(20), from.num_pages * from.page_size, true),
            .destination_slots = fill_distinct(any_vector(20), to.num_pages * to.page_size));
        RUN(copy_rows, &args);
    }
}

Test(mxfp4, bad_arguments_are_named) {
    indexer_sample sample;
    make_queries(&sample, HIPKV_UINT8, LAYOUT_DENSE, 1, 2);
    make_paged_keys(&sample, CODES, 64, 1, 64);
    sample.keys.ends = INTS(64);
    const hipkv_cache flat = new_indexer_cache(FLAT, HIPKV_UINT8, 64, 1);
    const hipkv_cache longer = new_indexer_cache(SCALES, HIPKV_UINT8, 64, 2);
    const hipkv_cache odd = new_indexer_cache(SHUFFLED, HIPKV_UINT8, 48, 1);
    const hipkv_indexer_set_args set = HIPKV_MAKE(
        hipkv_indexer_set_args, .cache = &sample.cache, .scale_cache = &sample.scale_cache,
        .slots = INTS(0), .keys = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 1, DIM));
    ASSERT_CHANGE_REFUSED(indexer_set, set, bad.scale_cache = NULL, ARGUMENT,
                          "scale_cache is null");
    ASSERT_CHANGE_REFUSED(indexer_set, set, bad.scale_cache = &flat, ARGUMENT,
                          "scale_cache.format");
    ASSERT_CHANGE_REFUSED(indexer_set, set, bad.scale_cache = &longer, ARGUMENT, "num_pages is 2");
    ASSERT_CHANGE_REFUSED(indexer_set, set, bad.cache = &flat, ARGUMENT, "scale_cache is set");
    ASSERT_CHANGE_REFUSED(indexer_set, set, bad.cache = &longer, ARGUMENT, "only scales");
    ASSERT_CHANGE_REFUSED(indexer_set, set, bad.cache = &odd, ARGUMENT, "a multiple of 32");
    ASSERT_CHANGE_REFUSED(indexer_set, set, bad.scaling.divisor = 448, ARGUMENT, "expected 2 to 6");
    const hipkv_kpool_set_args pooling =
        new_kpool_set(&flat, &sample.table, HIPKV_BF16, LAYOUT_DENSE, INTS(0), INTS(0), 4, 4);
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "MXFP4", hipkv_kpool_set(&pooling, NULL));

    const hipkv_indexer_scores_args scores = scores_args_for(&sample, LAYOUT_DENSE, 64);
    ASSERT_CHANGE_REFUSED(indexer_scores, scores, bad.query_scales.shape[2] = 1, ARGUMENT,
                          "query_scales has shape");
    ASSERT_CHANGE_REFUSED(indexer_scores, scores, bad.query_scales = (hipkv_tensor){0}, UNSUPPORTED,
                          "query_scales");

    /* fp8 keys of 64 elements have 68 bytes too. */
    const hipkv_pool fp4 = new_pool(FLAT), fp8 = new_pool(HIPKV_FORMAT_INDEXER_64);
    const hipkv_copy_rows_args copy =
        HIPKV_MAKE(hipkv_copy_rows_args, .source = &fp4, .destination = &fp8,
                   .source_slots = INTS(0), .destination_slots = INTS(0));
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "source.format", hipkv_copy_rows(&copy, NULL));
    sample.cache = new_indexer_cache(HIPKV_FORMAT_INDEXER_64, HIPKV_FP8_E4M3, 64, 1);
    sample.keys.scale_cache = NULL;
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "query_scales is set",
                   hipkv_indexer_scores(&scores, NULL));
}
