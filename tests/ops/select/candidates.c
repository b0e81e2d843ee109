#include <math.h>

#include "harness/probe.h"
#include "indexer_check.h"

TestSuite(candidates, .fini = mirror_free_all);

static hipkv_tensor row_of_scores(const double *values, int count) {
    const hipkv_tensor scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, count);
    for (int i = 0; i < count; i++)
        set_value(&scores, 0, i, 0, values[i]);
    return scores;
}

Test(candidates, nan_and_the_last_block_come_first_and_masked_blocks_never) {
    const double values[] = {99, 1, 5, -INFINITY, -INFINITY, 0, NAN, 5, 2, -7, 99};
    hipkv_top_blocks_args args = HIPKV_MAKE(
        hipkv_top_blocks_args, .scores = row_of_scores(values, COUNT_OF(values)), .starts = INTS(1),
        .ends = INTS(10), .block_size = 2, .blocks = BLANK_INTS(1, 3));
    RUN(top_blocks, &args);
    ASSERT_HOLDS(args.blocks, 0, 2, 4);
    args.blocks = BLANK_INTS(1, 5);
    RUN(top_blocks, &args);
    ASSERT_HOLDS(args.blocks, 0, 2, 3, 4, -1);
}

Test(candidates, any_choice_and_mask_agree_with_the_reference) {
    for (int seed = 0; seed < 30; seed++) {
        random_seed(seed);
        const int64_t together = ONE_OF(1, 1, 2), requests = seed < 2 ? 1 : random_below(3);
        const int64_t rows = together * requests, width = seed < 2 ? 34000 : any_size(3000);
        const int64_t size = seed < 2 ? 1 + 6 * seed : ONE_OF(1, 3, 8, 8, 16, 1024);
        const hipkv_tensor scores =
            fill_whole(NEW_TENSOR(any_real_type(), any_layout(), rows, width), 200);
        for (int64_t i = 0; i < rows * width; i++)
            if (one_in(3))
                set_value(&scores, i / width, i % width, 0, one_in(200) ? NAN : -INFINITY);
        hipkv_top_blocks_args top =
            HIPKV_MAKE(hipkv_top_blocks_args, .scores = scores, .block_size = size,
                       .rows_per_request = together, .blocks = any_matrix(rows, 1 + any_size(300)));
        if (seed >= 2) {
            top.starts = optional(fill_drawn(any_vector(requests), width / 4 + 1, seed % 2));
            top.ends = optional(fill_drawn(any_vector(requests), width + 1, seed % 2));
            top.live_count = any_live_count(rows);
        }
        RUN(top_blocks, &top);
        const hipkv_mask_blocks_args mask = HIPKV_MAKE(
            hipkv_mask_blocks_args, .scores = scores, .starts = top.starts, .ends = top.ends,
            .blocks = fill_drawn(any_matrix(rows, any_size(300)), width / size + 1, true),
            .block_size = size, .rows_per_request = together, .live_count = top.live_count);
        RUN(mask_blocks, &mask);
        mirror_free_all();
    }
}

Test(candidates, any_scores_and_selection_among_blocks_agree_with_the_reference) {
    for (int seed = 0; seed < (has_small_sizes() ? 24 : 120); seed++) {
        random_seed(seed);
        const int64_t most = 1 + any_size(900), size = ONE_OF(1, 3, 8, 8, 16);
        const int64_t count = any_size(600 / size), k = 1 + any_size(200);
        indexer_sample sample;
        const int64_t requests = make_any_sample(&sample, most, seed % 2);
        const int64_t rows = sample.query.shape[0];
        hipkv_indexer_scores_args scores = scores_args_for(&sample, any_layout(), count * size);
        scores.flags = one_in(2) ? HIPKV_INDEXER_FILL_REST : 0;
        if (one_in(3))
            scores.scores = NEW_TENSOR(any_real_type(), any_layout(), rows, count * size);
        scores.blocks = fill_drawn(any_matrix(rows, count), most / size + 1, true);
        scores.block_size = size;
        scores.live_count = any_live_count(rows);
        run_scores(&scores);

        const int64_t width = (k + 1) * (sample.keys.pool_size ? sample.keys.pool_size : 1);
        const hipkv_block_table kv_table = new_shuffled_table(1000, requests, 8);
        hipkv_select_args select = select_args_for(&sample, (int32_t)k, width);
        select.flags = (uint32_t)ONE_OF(0, HIPKV_TOPK_BY_SCORE, HIPKV_INDEXER_KEEP_POOLS);
        select.blocks = scores.blocks;
        select.block_size = size;
        select.live_count = scores.live_count;
        select.kv_table = &kv_table;
        select.slots = any_matrix(rows, width);
        select.lengths = optional(any_vector(rows));
        select.top_keys = optional(any_matrix(rows, k));
        select.top_scores = optional(NEW_TENSOR(HIPKV_FP32, any_layout(), rows, k));
        RUN(select, &select);
        mirror_free_all();
    }
}

/* With so many rows, one block of threads takes all steps of the only live one. */
Test(candidates, a_long_list_passes_through_the_whole_pipeline) {
    enum { KEYS = 2000, COUNT = 170, SIZE = 8 };
    FOR_EACH_E4M3 (dtype) {
        const int64_t rows = 2 * (int64_t)current_device().compute_units;
        indexer_sample sample;
        make_queries(&sample, dtype, LAYOUT_DENSE, rows, 2);
        make_paged_keys(&sample, HIPKV_FORMAT_INDEXER_SHUFFLED, 16, 1, KEYS);
        sample.keys.ends = INTS(KEYS);
        sample.keys.rows_per_request = (int32_t)rows;
        hipkv_indexer_scores_args args = scores_args_for(&sample, LAYOUT_DENSE, COUNT * SIZE);
        args.blocks = fill_drawn(BLANK_INTS(rows, COUNT), KEYS / SIZE, false);
        args.block_size = SIZE;
        args.live_count = new_count(1);
        RUN(indexer_scores, &args);
    }
}

/* Top-k takes two levels for such lists. At full size, 30 of them need two chunks of workspace. */
Test(candidates, wide_lists_are_chosen_from_in_parts) {
    const int64_t rows = has_small_sizes() ? 1 : 30, count = has_small_sizes() ? 33 : 1024;
    indexer_sample sample;
    make_queries(&sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, rows, 1);
    make_ragged_keys(&sample, LAYOUT_DENSE, 2000);
    sample.keys.ends = BLANK_INTS(rows);
    hipkv_select_args args = select_args_for(&sample, 50, 50);
    args.blocks = BLANK_INTS(rows, count);
    args.block_size = 1024;
    for (int64_t row = 0; row < rows; row++) {
        set_index(&sample.keys.ends, row, 0, row == rows - 1 ? 2000 : 0);
        for (int64_t i = 0; i < count; i++)
            set_index(&args.blocks, row, i, i == 0 ? 1 : i == count - 1 ? 0 : -1);
    }
    RUN(select, &args);
}

static hipkv_plan plan_among_blocks(int64_t rows, int64_t keys) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    const hipkv_indexer_keys ragged =
        HIPKV_MAKE(hipkv_indexer_keys, .data = hipkv_tensor_2d(NULL, HIPKV_FP8_E4M3, keys, DIM),
                   .scales = hipkv_tensor_1d(NULL, HIPKV_FP32, keys),
                   .ends = hipkv_tensor_1d(NULL, HIPKV_INT32, rows));
    const hipkv_select_args args =
        HIPKV_MAKE(hipkv_select_args, .query = hipkv_tensor_3d(NULL, HIPKV_FP8_E4M3, rows, 32, DIM),
                   .weights = hipkv_tensor_2d(NULL, HIPKV_FP32, rows, 32), .keys = &ragged,
                   .k = 512, .tokens = hipkv_tensor_2d(NULL, HIPKV_INT32, rows, 512),
                   .blocks = hipkv_tensor_2d(NULL, HIPKV_INT32, rows, 2048), .block_size = 8);
    ASSERT_SUCCESS(hipkv_select(&args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    return plan;
}

Test(candidates, the_plan_does_not_grow_with_the_context) {
    const hipkv_plan near = plan_among_blocks(32, 20000), far = plan_among_blocks(32, 1 << 26);
    cr_assert_eq(far.num_kernels, 3);
    cr_assert_eq(far.workspace_bytes, near.workspace_bytes);
    cr_assert_lt(plan_among_blocks(8192, 1 << 20).workspace_bytes, 256000000);
}

Test(candidates, bad_arguments_are_named) {
    const hipkv_top_blocks_args top =
        HIPKV_MAKE(hipkv_top_blocks_args, .scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, 16),
                   .blocks = BLANK_INTS(1, 2), .block_size = 8);
    ASSERT_CHANGE_REFUSED(top_blocks, top, bad.block_size = 0, ARGUMENT, "block_size is 0");
    ASSERT_CHANGE_REFUSED(top_blocks, top, bad.block_size = 1025, UNSUPPORTED, "block_size");
    ASSERT_CHANGE_REFUSED(top_blocks, top, bad.blocks.shape[1] = 0, ARGUMENT, "width of blocks");
    ASSERT_REFUSED(HIPKV_ERROR_WORKSPACE, "launch.workspace", hipkv_top_blocks(&top, NULL));
    const hipkv_mask_blocks_args mask = HIPKV_MAKE(hipkv_mask_blocks_args, .scores = top.scores,
                                                   .blocks = top.blocks, .block_size = 8);
    ASSERT_CHANGE_REFUSED(mask_blocks, mask, bad.blocks.shape[0] = 2, ARGUMENT, "blocks has shape");

    indexer_sample sample;
    make_queries(&sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, 1, 1);
    make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, 16, 1, 16);
    sample.keys.ends = INTS(16);
    hipkv_indexer_scores_args scores = scores_args_for(&sample, LAYOUT_DENSE, 16);
    ASSERT_CHANGE_REFUSED(indexer_scores, scores, bad.block_size = 8, ARGUMENT, "expected blocks");
    scores.blocks = top.blocks;
    ASSERT_CHANGE_REFUSED(indexer_scores, scores, bad.block_size = 4, ARGUMENT, "expected 8, for");
    hipkv_select_args select = select_args_for(&sample, 2, 2);
    select.blocks = top.blocks;
    select.block_size = 8;
    ASSERT_CHANGE_REFUSED(select, select, bad.first_keys = 1, UNSUPPORTED, "no first_keys");
    sample.table.world_size = 2;
    ASSERT_CHANGE_REFUSED(indexer_scores, scores, bad.block_size = 8, UNSUPPORTED, "no blocks");
}
