#include <math.h>

#include "harness/probe.h"
#include "indexer_check.h"

TestSuite(indexer_scores, .fini = mirror_free_all);

#define FOR_EACH_KERNEL(flags) FOR_EACH (uint32_t, flags, 0, HIPKV_INDEXER_FP16_PRODUCTS)

Test(indexer_scores, a_score_worked_out_on_paper) {
    FOR_EACH_E4M3 (dtype) {
        indexer_sample sample;
        make_queries(&sample, dtype, LAYOUT_DENSE, 1, 3);
        make_ragged_keys(&sample, LAYOUT_DENSE, 2);
        fill_value(sample.keys.data, 0.5);
        fill_value(sample.keys.scales, 0.25);
        fill_value(sample.query, 0);
        for (int head = 0; head < 3; head++) {
            set_value(&sample.query, 0, head, 50 * head, (double[]){4, -6, 16}[head]);
            set_value(&sample.weights, 0, head, 0, (double[]){3, 100, -2}[head]);
        }
        sample.keys.ends = INTS(1);
        hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 2);
        args.flags = HIPKV_INDEXER_FILL_REST;
        run_scores(&args);
        cr_assert_eq(get_value(&args.scores, 0, 0, 0), 0.25 * (3 * 2 + 100 * 0 - 2 * 8));
        cr_assert_eq(get_value(&args.scores, 0, 1, 0), -INFINITY);
    }
}

Test(indexer_scores, every_head_count_in_every_kernel) {
    FOR_EACH_E4M3 (dtype)
        for (int heads = 1; heads <= HIPKV_MAX_INDEXER_HEADS; heads += has_small_sizes() ? 21 : 3) {
            indexer_sample sample;
            make_queries(&sample, dtype, LAYOUT_DENSE, 6, heads);
            make_paged_keys(&sample,
                            heads % 2 ? HIPKV_FORMAT_INDEXER_SHUFFLED : HIPKV_FORMAT_INDEXER, 32, 2,
                            300);
            sample.keys.ends = INTS(300, 2);
            sample.keys.rows_per_request = 3;
            FOR_EACH_KERNEL (flags) {
                hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 300);
                args.flags = flags;
                run_scores(&args);
            }
            mirror_free_all();
        }
}

Test(indexer_scores, every_width_and_type_of_scores_in_every_kernel) {
    FOR_EACH_E4M3 (dtype)
        FOR_EACH (hipkv_format, format, HIPKV_FORMAT_INDEXER_SHUFFLED, HIPKV_FORMAT_INDEXER_64,
                  HIPKV_FORMAT_INDEXER_32)
            FOR_EACH (int32_t, rows, 1, 5) {
                indexer_sample sample;
                make_queries_of_width(&sample, dtype, LAYOUT_DENSE, rows, 40,
                                      layout_of(format).row);
                make_paged_keys(&sample, format, 32, 1, 300);
                sample.keys.ends = INTS(290);
                sample.keys.rows_per_request = rows;
                hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 300);
                args.flags = HIPKV_INDEXER_FILL_REST;
                FOR_EACH (hipkv_dtype, of_scores, HIPKV_FP32, HIPKV_BF16, HIPKV_FP16) {
                    args.scores = NEW_TENSOR(of_scores, LAYOUT_DENSE, rows, 300);
                    run_scores(&args);
                }
                mirror_free_all();
            }
}

/* Key i is code i in one element, and each head picks one element with either sign. */
Test(indexer_scores, every_code_has_its_value) {
    const bool is_mixed = sums_mixed_signs_exactly();
    FOR_EACH_E4M3 (dtype) {
        indexer_sample sample;
        make_queries(&sample, dtype, LAYOUT_DENSE, 1, 2);
        make_ragged_keys(&sample, LAYOUT_DENSE, 256);
        fill_value(sample.keys.data, 0);
        for (int code = 0; code < 256; code++) {
            /* A zero has a sign too, so where signs must agree the code fills its row. */
            for (int d = 0; d < DIM; d++)
                if (d == code % DIM || !is_mixed)
                    *(uint8_t *)host_element(&sample.keys.data, code, d, 0) = (uint8_t)code;
            set_value(&sample.query, 0, code / DIM, code % DIM, code < DIM ? 1 : -1);
            set_value(&sample.weights, 0, code / DIM, 0, code < DIM ? 1 : -1);
        }
        sample.keys.ends = INTS(256);
        FOR_EACH_KERNEL (flags) {
            hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 256);
            args.flags = flags;
            run_scores(&args);
        }
    }
}

Test(indexer_scores, real_numbers_are_close_and_rows_do_not_depend_on_their_batch) {
    enum { ROWS = 5, KEYS = 400 };
    FOR_EACH_E4M3 (dtype)
        FOR_EACH_KERNEL (flags) {
            indexer_sample sample;
            make_queries(&sample, dtype, LAYOUT_DENSE, ROWS, 64);
            make_ragged_keys(&sample, LAYOUT_DENSE, KEYS);
            fill_normal(sample.query, 60);
            fill_normal(sample.keys.data, 60);
            fill_normal(sample.weights, 1e-4);
            sample.keys.ends = INTS(KEYS);
            sample.keys.rows_per_request = ROWS;
            hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, KEYS);
            args.flags = flags;
            mirror_upload();
            ASSERT_SUCCESS(hipkv_indexer_scores(&args, NULL));
            reference_indexer_scores(&args, NULL);
            float expected[KEYS], batched[KEYS];
            const char *last = device_element(&args.scores, ROWS - 1, 0, 0);
            memcpy(expected, mirror_host(last), sizeof expected);
            memcpy(batched, mirror_download(last, sizeof batched), sizeof batched);
            double error = 0, norm = 0;
            for (int key = 0; key < KEYS; key++) {
                error += pow(batched[key] - expected[key], 2);
                norm += pow(expected[key], 2);
            }
            cr_assert_lt(sqrt(error / norm), flags ? 2e-6 : 1e-3);

            args.query =
                hipkv_tensor_3d(device_element(&args.query, ROWS - 1, 0, 0), dtype, 1, 64, DIM);
            args.weights =
                hipkv_tensor_2d(device_element(&args.weights, ROWS - 1, 0, 0), HIPKV_FP32, 1, 64);
            args.scores.shape[0] = sample.keys.rows_per_request = 1;
            ASSERT_SUCCESS(hipkv_indexer_scores(&args, NULL));
            cr_assert_arr_eq(mirror_download(args.scores.data, sizeof batched), batched,
                             sizeof batched);
        }
}

/* Several batches, whose runs are dealt to many blocks. Most rows are padding at small sizes. */
Test(indexer_scores, a_mixed_batch_of_prefill_and_decode) {
    enum { ROWS = 1100, KEYS = 700 };
    const int every = has_small_sizes() ? 512 : 40, prompt = has_small_sizes() ? 7 : 35;
    FOR_EACH_E4M3 (dtype) {
        indexer_sample sample;
        make_queries(&sample, dtype, LAYOUT_DENSE, ROWS, dtype == HIPKV_FP8_E4M3 ? 33 : 2);
        make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, 64, 3, KEYS);
        sample.keys.positions = fill_drawn(BLANK_INTS(ROWS), KEYS, false);
        sample.keys.requests = BLANK_INTS(ROWS);
        for (int row = 0; row < ROWS; row++) {
            const int place = (row + 3) % every;
            set_index(&sample.keys.requests, row, 0,
                      place < prompt       ? row / 700
                      : place < prompt + 3 ? row % 3
                                           : -1);
        }
        const hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, KEYS);
        run_scores(&args);
    }
}

Test(indexer_scores, pages_past_two_and_four_gib_score_alike) {
    FOR_EACH_E4M3 (dtype) {
        indexer_sample sample;
        make_queries(&sample, dtype, LAYOUT_DENSE, 1, 8);
        make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, 16, 1, 16);
        const void *page = mirror_host(sample.cache.data);
        sample.cache.num_pages = 4287;
        sample.cache.page_stride = 1002240;
        sample.cache.data = mirror_alloc_unwatched(cache_bytes(&sample.cache));
        sample.table = TABLE(16, 1, 2142, 2143, 4286);
        for (int i = 0; i < 3; i++) {
            const char *to = cache_row(&sample.cache, 16 * get_index(&sample.table.pages, 0, i));
            mirror_watch(to, (size_t)16 * 132);
            memcpy(mirror_host(to), page, (size_t)16 * 132);
        }
        sample.keys.ends = INTS(48);
        const hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 48);
        run_scores(&args);
        const float *scores = mirror_host(args.scores.data);
        cr_assert_neq(scores[0], 0);
        cr_assert_arr_eq(scores, scores + 16, 32 * sizeof(float));
    }
}

Test(indexer_scores, tensors_past_four_gib_are_reached) {
    for (int i = 0; i < 5; i++) {
        indexer_sample sample;
        make_queries(&sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, 3, 8);
        make_ragged_keys(&sample, LAYOUT_DENSE, 5);
        sample.keys.ends = INTS(5);
        sample.keys.rows_per_request = 3;
        hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 5);
        hipkv_tensor *tensors[] = {&args.query, &args.weights, &args.scores, &sample.keys.data,
                                   &sample.keys.scales};
        *tensors[i] = spread(*tensors[i]);
        run_scores(&args);
        mirror_free_all();
    }
}

Test(indexer_scores, bad_pages_score_nan_and_the_lowest_is_noted) {
    FOR_EACH_E4M3 (dtype) {
        indexer_sample sample;
        make_queries(&sample, dtype, LAYOUT_DENSE, 4, 4);
        make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, 4, 1, 12);
        sample.table = TABLE(4, 1, 2, -1, 3);
        sample.keys.ends = INTS(10);
        sample.keys.rows_per_request = 4;
        const hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 12);
        const hipkv_launch launch = run_scores(&args);
        ASSERT_FAULT(&launch, HIPKV_FAULT_PAGE, 2, 8);
        for (int key = 0; key < 10; key++)
            cr_assert_eq(isnan(get_value(&args.scores, 3, key, 0)) != 0, key >= 4);
    }
}

/* Kernels may read slot 0 in place of a missing key, but this cache has none. */
Test(indexer_scores, a_cache_of_no_pages_is_never_read) {
    FOR_EACH_E4M3 (dtype) {
        indexer_sample sample;
        make_queries(&sample, dtype, LAYOUT_DENSE, 1, 4);
        make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, 16, 1, 32);
        sample.cache.num_pages = 0;
        sample.cache.data = NULL;
        sample.table = TABLE(16, 1, -1, 0);
        sample.keys.ends = INTS(20);
        const hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, 32);
        const hipkv_launch launch = run_scores(&args);
        ASSERT_FAULT(&launch, HIPKV_FAULT_PAGE, 0, 16);
    }
}

Test(indexer_scores, any_call_agrees_with_the_reference) {
    for (int seed = 0; seed < (has_small_sizes() ? 40 : 120); seed++) {
        random_seed(seed);
        const int64_t most = 1 + any_size(900);
        indexer_sample sample;
        make_any_sample(&sample, most, seed % 2);
        if (sample.keys.cache && one_in(3)) {
            sample.table.world_size = 3;
            sample.table.rank = (int32_t)random_below(3);
            sample.table.interleave = (int32_t)ONE_OF(1, 5);
        }
        hipkv_indexer_scores_args args =
            scores_args_for(&sample, any_layout(), ONE_OF(most, most + 70, most / 2));
        if (one_in(3))
            args.scores = any_tensor(one_in(2) ? HIPKV_BF16 : HIPKV_FP16, 2, args.scores.shape);
        args.flags = (one_in(4) ? HIPKV_INDEXER_FP16_PRODUCTS : 0) |
                     (one_in(3) ? HIPKV_INDEXER_FILL_REST : 0);
        args.live_count = any_live_count(args.query.shape[0]);
        run_scores(&args);
        mirror_free_all();
    }
}

Test(indexer_scores, bad_arguments_are_named) {
    indexer_sample sample;
    make_queries(&sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, 4, 65);
    make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, 16, 2, 16);
    sample.query.shape[1] = sample.weights.shape[1] = 64;
    sample.keys.ends = INTS(5, 5);
    sample.keys.rows_per_request = 2;
    const hipkv_indexer_keys keys = sample.keys;
    const hipkv_indexer_scores_args good = scores_args_for(&sample, LAYOUT_DENSE, 16);
#define REFUSED(change, ...)                                                                       \
    ASSERT_CHANGE_REFUSED(indexer_scores, good, (sample.keys = keys, change), __VA_ARGS__)
    REFUSED(bad.query.shape[1] = 65, UNSUPPORTED, "heads is 65; expected at most 64");
    REFUSED(bad.query.dtype = HIPKV_FP8_E4M3_FNUZ, DTYPE, "expected fp8_e4m3");
    REFUSED(bad.query.shape[2] = 64, ARGUMENT, "expected that of the keys, 128");
    REFUSED(bad.scores.shape[0] = 3, ARGUMENT, "rows in scores is 3");
    REFUSED(bad.keys = NULL, ARGUMENT, "keys is null");
    REFUSED(sample.keys.pool_size = 3, UNSUPPORTED, "pool_size is 3; expected a power of two");
    REFUSED(sample.keys.positions = keys.ends, ARGUMENT, "ends and positions are both set");
    REFUSED(sample.keys.ends = (hipkv_tensor){0}, ARGUMENT, "ends is missing");
    REFUSED(sample.keys.starts = keys.ends, UNSUPPORTED, "expected no starts");
    REFUSED(sample.keys.cache = NULL, ARGUMENT, "expected no table");
    REFUSED(sample.keys.rows_per_request = 1, ARGUMENT, "pages has shape [2, 1]");
}
