#include <math.h>

#include "indexer_check.h"

TestSuite(indexer_cache, .fini = mirror_free_all);

static hipkv_indexer_set_args new_set(const hipkv_cache *cache, hipkv_tensor slots) {
    return HIPKV_MAKE(
        hipkv_indexer_set_args, .cache = cache, .slots = slots,
        .keys =
            fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, slots.shape[0], cache->nope_dim), 1));
}

static hipkv_indexer_get_args new_get(const hipkv_cache *cache, hipkv_tensor slots,
                                      tensor_layout layout) {
    return HIPKV_MAKE(hipkv_indexer_get_args, .cache = cache, .slots = slots,
                      .keys = NEW_TENSOR(cache->dtype, layout, slots.shape[0], cache->nope_dim),
                      .scales = NEW_TENSOR(HIPKV_FP32, layout, slots.shape[0]));
}

static hipkv_indexer_quantize_args new_quantize(hipkv_dtype from, hipkv_dtype to, int64_t rows,
                                                int64_t heads, int64_t width) {
    const int64_t shape[] = {rows, heads, width};
    return HIPKV_MAKE(hipkv_indexer_quantize_args, .query = any_tensor(from, 3, shape),
                      .out = any_tensor(to, 3, shape),
                      .out_weights = any_tensor(HIPKV_FP32, 2, shape));
}

/* Some positions are padding, or past the table. */
static hipkv_rotation any_rotation(int64_t rows, int64_t width) {
    const int64_t shape[] = {7, 16 * (1 + random_below(width / 16))};
    return HIPKV_MAKE(hipkv_rotation, .pairing = (hipkv_pairing)ONE_OF(1, 2),
                      .positions = fill_drawn(any_vector(rows), shape[0], true),
                      .cos_sin = fill_normal(any_tensor(any_real_type(), 2, shape), 1),
                      .turns_last = one_in(2));
}

/* Every row holds 448, so its scale is 1 and its codes are known. Tokens and columns step them
 * differently, or a transposed tile would pass. */
Test(indexer_cache, raw_bytes_follow_each_layout_and_come_back) {
    FOR_EACH (hipkv_format, format, HIPKV_FORMAT_INDEXER, HIPKV_FORMAT_INDEXER_SHUFFLED) {
        const hipkv_cache cache = new_indexer_cache(format, HIPKV_FP8_E4M3, 64, 1);
        const hipkv_indexer_set_args set = new_set(&cache, fill_distinct(BLANK_INTS(64), 64));
        for (int i = 0; i < 64 * DIM; i++)
            set_value(&set.keys, i / DIM, i % DIM, 0,
                      decode_number(cache.dtype,
                                    (3 * get_index(&set.slots, i / DIM, 0) + i % DIM) % 127));
        RUN(indexer_set, &set);
        const uint8_t *page = mirror_host(cache.data);
        for (int t = 0; t < 64; t++) {
            for (int d = 0; d < DIM; d++)
                cr_assert_eq(page[format == HIPKV_FORMAT_INDEXER
                                      ? 128 * t + d
                                      : t / 16 * 2048 + d / 16 * 256 + t % 16 * 16 + d % 16],
                             (3 * t + d) % 127);
            cr_assert_eq(((const float *)page)[64 * DIM / 4 + t], 1);
        }
        const hipkv_indexer_get_args get = new_get(&cache, set.slots, LAYOUT_DENSE);
        RUN(indexer_get, &get);
        for (int i = 0; i < 64 * DIM; i++)
            cr_assert_eq(get_value(&get.keys, i / DIM, i % DIM, 0),
                         get_value(&set.keys, i / DIM, i % DIM, 0));
    }
}

Test(indexer_cache, scales_and_the_rotation_match_values_on_paper) {
    const struct {
        hipkv_dtype dtype;
        hipkv_scaling scaling;
        float value, scale;
    } cases[] = {{HIPKV_FP8_E4M3, {.divisor = 0}, 7, 7.0F / 448},
                 {HIPKV_FP8_E4M3_FNUZ, {.divisor = 0}, 7, 7.0F / 224},
                 {HIPKV_FP8_E4M3_FNUZ, {.divisor = 240}, 7, 7.0F / 240},
                 {HIPKV_FP8_E4M3, {.divisor = 0}, 0, 1e-4F / 448},
                 {HIPKV_FP8_E4M3, {.is_power_of_two = 1}, 8, 0x1p-5F}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        hipkv_indexer_quantize_args args = new_quantize(HIPKV_BF16, cases[i].dtype, 1, 1, DIM);
        fill_value(args.query, cases[i].value);
        args.scaling = cases[i].scaling;
        RUN(indexer_quantize, &args);
        cr_assert_eq(get_value(&args.out_weights, 0, 0, 0), cases[i].scale);
    }
    /* Element 37 alone becomes row 37 of the matrix. 128^0.5 is 11.3125 in bf16. */
    hipkv_indexer_quantize_args args = new_quantize(HIPKV_BF16, HIPKV_FP8_E4M3, 1, 1, DIM);
    fill_value(args.query, 0);
    set_value(&args.query, 0, 0, 37, 128);
    args.flags = HIPKV_INDEXER_HADAMARD;
    args.weights = fill_value(NEW_TENSOR(HIPKV_FP16, LAYOUT_DENSE, 1, 1), -2);
    args.weight_factor = 4;
    RUN(indexer_quantize, &args);
    cr_assert_eq(get_value(&args.out_weights, 0, 0, 0), -8 * (11.3125F / 448));
    for (int d = 0; d < DIM; d++)
        cr_assert_eq(get_value(&args.out, 0, 0, d), __builtin_parity(d & 37) ? -448 : 448);
}

/* 1.75 is code 0x3E. The last element of key t is 448 times its scale, 2^t. */
Test(indexer_cache, narrow_keys_lie_side_by_side_before_their_scales) {
    FOR_EACH (hipkv_format, format, HIPKV_FORMAT_INDEXER_64, HIPKV_FORMAT_INDEXER_32) {
        const int width = format == HIPKV_FORMAT_INDEXER_64 ? 64 : 32;
        const hipkv_cache cache = new_indexer_cache(format, HIPKV_FP8_E4M3, 3, 1);
        const hipkv_indexer_set_args set = new_set(&cache, INTS(0, 1, 2));
        for (int i = 0; i < 3 * width; i++)
            set_value(&set.keys, i / width, i % width, 0,
                      ldexp((i + 1) % width ? 1.75 : 448, i / width));
        RUN(indexer_set, &set);
        const uint8_t *page = mirror_host(cache.data);
        for (int i = 0; i < 3 * width; i++)
            cr_assert_eq(page[i], (i + 1) % width ? 0x3E : 0x7E);
        for (int t = 0; t < 3; t++)
            cr_assert_eq(((const float *)page)[3 * width / 4 + t], ldexp(1, t));
    }
}

Test(indexer_cache, pages_past_four_gib_do_not_alias) {
    hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .format = HIPKV_FORMAT_INDEXER, .dtype = HIPKV_FP8_E4M3,
                   .page_size = 16, .num_pages = 4097, .page_stride = 1 << 20, .nope_dim = DIM);
    cache.data = mirror_alloc_unwatched(cache_bytes(&cache));
    FOR_EACH (int64_t, page, 0, 2047, 2048, 4096)
        mirror_watch(cache_row(&cache, 16 * page), 4096);
    const hipkv_indexer_set_args set =
        new_set(&cache, INTS(2047 * 16, 2048 * 16 + 1, 4096 * 16 + 15));
    RUN(indexer_set, &set);
    const hipkv_indexer_get_args get = new_get(&cache, set.slots, LAYOUT_DENSE);
    RUN(indexer_get, &get);
}

Test(indexer_cache, tensors_past_four_gib_are_reached) {
    for (int i = 0; i < 7; i++) {
        const hipkv_cache cache = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 16, 1);
        hipkv_indexer_set_args set = new_set(&cache, INTS(5, 0, 9));
        hipkv_indexer_get_args get = new_get(&cache, set.slots, LAYOUT_DENSE);
        hipkv_indexer_quantize_args query =
            HIPKV_MAKE(hipkv_indexer_quantize_args,
                       .query = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 3, 2, DIM), 1),
                       .weights = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 3, 2), 1),
                       .out = NEW_TENSOR(HIPKV_FP8_E4M3, LAYOUT_DENSE, 3, 2, DIM),
                       .out_weights = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 3, 2));
        hipkv_tensor *tensors[] = {&set.keys,      &get.keys,  &get.scales,       &query.query,
                                   &query.weights, &query.out, &query.out_weights};
        *tensors[i] = spread(*tensors[i]);
        RUN(indexer_set, &set);
        RUN(indexer_get, &get);
        RUN(indexer_quantize, &query);
        mirror_free_all();
    }
}

Test(indexer_cache, any_call_agrees_with_the_reference) {
    for (int seed = 0; seed < 100; seed++) {
        random_seed(seed);
        const int64_t rows = any_size(70);
        const hipkv_cache cache = any_indexer_cache(any_e4m3(), any_width(), rows);
        hipkv_indexer_set_args set = HIPKV_MAKE(
            hipkv_indexer_set_args, .flags = one_in(2) ? HIPKV_INDEXER_HADAMARD : 0,
            .cache = &cache, .slots = fill_distinct(any_vector(rows), cache_slots(&cache)),
            .keys = any_tensor(any_real_type(), 2, (int64_t[]){rows + 1, cache.nope_dim}),
            .scaling = any_scaling(), .live_count = any_live_count(rows));
        one_in(4) ? fill_bits(set.keys)
                  : fill_normal(set.keys, exp2((double)random_below(30) - 20));
        for (int64_t row = random_below(8); row < rows; row += 8)
            set_index(&set.slots, row, 0, ONE_OF(-1, INT32_MIN, cache_slots(&cache), INT32_MAX));
        if (rows && one_in(3)) {
            set.flags |= HIPKV_WRITE_SKIP_RESERVED;
            set.reserved_slot = get_index(&set.slots, 0, 0);
        }
        const hipkv_rotation rotation = any_rotation(rows, cache.nope_dim);
        set.rotation = one_in(2) ? &rotation : NULL;
        RUN(indexer_set, &set);

        hipkv_indexer_get_args get =
            new_get(&cache, fill_drawn(any_vector(rows), cache_slots(&cache), true), any_layout());
        get.live_count = any_live_count(rows);
        RUN(indexer_get, &get);
        const hipkv_block_table table = HIPKV_MAKE(
            hipkv_block_table, .pages = fill_drawn(any_matrix(2, 9), cache.num_pages, true));
        get.slots = (hipkv_tensor){0};
        get.sequences =
            &HIPKV_MAKE(hipkv_sequences, .table = &table, .indptr = INTS(0, rows / 3, rows));
        RUN(indexer_get, &get);

        const int64_t heads = 1 + random_below(9);
        hipkv_indexer_quantize_args query =
            new_quantize(any_real_type(), any_e4m3(), rows / 4, heads, cache.nope_dim);
        one_in(4) ? fill_bits(query.query) : fill_normal(query.query, 3);
        query.weights = optional(fill_normal(any_tensor(any_real_type(), 2, query.query.shape), 1));
        query.flags = set.flags & HIPKV_INDEXER_HADAMARD;
        query.scaling = any_scaling();
        query.rotation = set.rotation;
        query.weight_factor = one_in(2) ? 0 : 0.0156;
        query.live_count = any_live_count(rows / 4);
        RUN(indexer_quantize, &query);
        mirror_free_all();
    }
}

Test(indexer_cache, bad_arguments_are_named) {
    const hipkv_cache good = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 24, 2);
    hipkv_cache cache = good;
    const hipkv_indexer_set_args set = new_set(&cache, INTS(0, 1));
#define REFUSED(change, ...)                                                                       \
    ASSERT_CHANGE_REFUSED(indexer_set, set, (cache = good, change), __VA_ARGS__)
    REFUSED(cache.format = HIPKV_FORMAT_PLAIN, UNSUPPORTED,
            "cache.format is 0 (plain); expected an indexer format");
    REFUSED(cache.format = HIPKV_FORMAT_INDEXER_SHUFFLED, ARGUMENT, "a multiple of 16");
    REFUSED(cache.dtype = HIPKV_FP8_E5M2, UNSUPPORTED, "cache has type fp8_e5m2");
    REFUSED(cache.nope_dim = 64, UNSUPPORTED, "nope_dim is 64; expected 128");
    REFUSED(cache.row_stride = 132, UNSUPPORTED, "row_stride is 132; expected 128");
    REFUSED(cache.page_stride = INT64_C(24) * 128, ARGUMENT, "page_stride is 3072; expected 3168");
    REFUSED(bad.keys.shape[0] = 1, ARGUMENT, "keys has shape [1, 128]");
    REFUSED(bad.flags = HIPKV_WRITE_SANITIZE, UNSUPPORTED, "args.flags");
    REFUSED(bad.scaling.divisor = 500, ARGUMENT, "scaling.divisor");
    const hipkv_indexer_get_args get = new_get(&good, set.slots, LAYOUT_DENSE);
    ASSERT_CHANGE_REFUSED(indexer_get, get, bad.keys.dtype = HIPKV_FP8_E4M3_FNUZ, DTYPE, "keys");
    ASSERT_REFUSED(
        HIPKV_ERROR_UNSUPPORTED, "cache.format is 3",
        hipkv_mla_get(&HIPKV_MAKE(hipkv_mla_get_args, .cache = &good, .slots = set.slots), NULL));
    const hipkv_indexer_quantize_args query = new_quantize(HIPKV_BF16, HIPKV_FP8_E4M3, 2, 2, DIM);
    ASSERT_CHANGE_REFUSED(indexer_quantize, query, bad.out.dtype = HIPKV_BF16, UNSUPPORTED,
                          "out has");
    ASSERT_CHANGE_REFUSED(indexer_quantize, query, bad.query.shape[2] = 96, UNSUPPORTED,
                          "query has a width of 96; expected 32, 64 or 128");
    const hipkv_indexer_quantize_args narrow = new_quantize(HIPKV_BF16, HIPKV_FP8_E4M3, 2, 2, 64);
    ASSERT_CHANGE_REFUSED(indexer_quantize, narrow,
                          (bad.cache = &good, bad.slots = set.slots, bad.keys = set.keys), ARGUMENT,
                          "expected that of the cache, 128");
    FOR_EACH (double, factor, NAN, -INFINITY, 1e300)
        ASSERT_CHANGE_REFUSED(indexer_quantize, query, bad.weight_factor = factor, ARGUMENT,
                              "weight_factor is");

    const hipkv_rotation usual =
        HIPKV_MAKE(hipkv_rotation, .pairing = HIPKV_PAIRING_HALVES, .positions = INTS(0, 1),
                   .cos_sin = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 2, 64));
    hipkv_rotation rotation;
#define ROTATION_REFUSED(change, text)                                                             \
    REFUSED((rotation = usual, bad.rotation = &rotation, change), ARGUMENT, text)
    ROTATION_REFUSED(rotation.pairing = 0, "rotation.pairing");
    ROTATION_REFUSED(rotation.positions.shape[0] = 1, "rotation.positions has shape [1]");
    FOR_EACH (int64_t, width, 0, 17, 144)
        ROTATION_REFUSED(rotation.cos_sin.shape[1] = width, "expected a multiple of 16");
    REFUSED((rotation = usual, bad.rotation = &rotation, rotation.cos_sin.shape[1] = 24),
            UNSUPPORTED, "expected a multiple of 16");
    REFUSED((rotation = usual, bad.rotation = &rotation, rotation.pairing = 3), UNSUPPORTED,
            "rotation.pairing is 3");
}
