#include "harness/graph.h"
#include "indexer_check.h"

TestSuite(select, .fini = mirror_free_all);

/* One request, in which key n scores n. */
static void make_ramp(indexer_sample *sample, int64_t keys) {
    make_queries(sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, 1, 1);
    make_paged_keys(sample, HIPKV_FORMAT_INDEXER, 64, 1, keys);
    fill_value(sample->query, 1);
    fill_value(sample->weights, 1.0 / DIM);
    for (int64_t key = 0; key < keys; key++) {
        const int64_t slot = table_slot(&sample->table, 0, key, NULL, 0, 0);
        memset(mirror_host(cache_row(&sample->cache, slot)), (int)encode_number(HIPKV_FP8_E4M3, 1),
               DIM);
        write_number(HIPKV_FP32, mirror_host(cache_row_scales(&sample->cache, slot)), (double)key);
    }
}

Test(select, pools_expand_and_map_through_the_kv_table) {
    indexer_sample sample;
    make_ramp(&sample, 5);
    sample.keys.ends = INTS(11);
    sample.keys.pool_size = 2;
    const hipkv_block_table kv_table = TABLE(4, 1, 7, 3, 5);
    hipkv_select_args args = select_args_for(&sample, 2, 6);
    args.kv_table = &kv_table;
    args.slots = BLANK_INTS(1, 6);
    args.lengths = BLANK_INTS(1);
    RUN(select, &args);
    ASSERT_HOLDS(args.tokens, 6, 7, 8, 9, 10, -1);
    ASSERT_HOLDS(args.slots, 14, 15, 20, 21, 22, -1);
    ASSERT_HOLDS(args.lengths, 5);
    args.flags = HIPKV_INDEXER_KEEP_POOLS | HIPKV_TOPK_BY_SCORE;
    RUN(select, &args);
    ASSERT_HOLDS(args.slots, 12, 31, -1, -1, -1, -1);
    ASSERT_HOLDS(args.lengths, 2);
}

Test(select, first_and_latest_pools_are_chosen) {
    indexer_sample sample;
    make_ramp(&sample, 9);
    sample.keys.ends = INTS(19);
    sample.keys.pool_size = 2;
    hipkv_select_args args = select_args_for(&sample, 3, 7);
    args.first_keys = 1;
    RUN(select, &args);
    ASSERT_HOLDS(args.tokens, 0, 1, 14, 15, 16, 17, 18);
    fill_value(sample.weights, -1);
    args.latest_keys = 1;
    RUN(select, &args);
    ASSERT_HOLDS(args.tokens, 0, 1, 2, 3, 16, 17, 18);
    args.top_keys = BLANK_INTS(1, 3);
    args.tokens = (hipkv_tensor){0};
    sample.table.world_size = 2;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "no first_keys", hipkv_select(&args, NULL));
}

/* Scoring would find the bad page. */
Test(select, a_short_row_is_not_scored_and_its_tail_follows_at_once) {
    indexer_sample sample;
    make_ramp(&sample, 1);
    sample.table = TABLE(64, 1, 99);
    sample.keys.ends = INTS(6);
    sample.keys.pool_size = 4;
    hipkv_select_args args = select_args_for(&sample, 512, 2176);
    args.lengths = BLANK_INTS(1);
    const hipkv_launch launch = RUN(select, &args);
    ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);
    ASSERT_HOLDS(args.lengths, 6);
    for (int column = 0; column < 2176; column++)
        cr_assert_eq(get_index(&args.tokens, 0, column), column < 6 ? column : -1);

    /* Flat attention over the counted prefix sees token 5, which holds 6, among six. */
    hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 6, .num_pages = 1,
                                   .nope_dim = 512);
    const hipkv_tensor rows = fill_value(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 6, 512), 0);
    cache.data = rows.data;
    set_value(&rows, 5, 0, 0, 6);
    const hipkv_keys keys =
        HIPKV_MAKE(hipkv_keys, .cache = &cache, .slots = args.tokens, .lengths = args.lengths);
    const hipkv_sparse_mla_args attention =
        HIPKV_MAKE(hipkv_sparse_mla_args, .keys = &keys, .softmax_scale = 1,
                   .q = fill_value(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 1, 1, 512), 0),
                   .out = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 1, 1, 512));
    const hipkv_launch attending = NEW_LAUNCH(sparse_mla, &attention);
    mirror_upload();
    ASSERT_SUCCESS(hipkv_sparse_mla(&attention, &attending));
    cr_assert_eq(read_number(HIPKV_BF16, mirror_download(attention.out.data, 2)), 1);
}

/* The fit drops three tokens of the last pool listed: by score, the worst; by index, the best. */
Test(select, score_order_makes_the_fit_drop_the_lowest_scored_history) {
    indexer_sample sample;
    make_ramp(&sample, 1024);
    sample.keys.ends = INTS(4099);
    sample.keys.pool_size = 4;
    hipkv_select_args args = select_args_for(&sample, 512, 2176);
    args.flags = HIPKV_TOPK_BY_SCORE;
    RUN(select, &args);
    const hipkv_kpool_fit_args fit = HIPKV_MAKE(hipkv_kpool_fit_args, .indices = args.tokens,
                                                .out = BLANK_INTS(1, 2048), .topk_tokens = 2048);
    RUN(kpool_fit, &fit);
    for (int column = 0; column < 2048; column++)
        cr_assert_eq(get_index(&fit.out, 0, column),
                     column < 2045 ? 4 * (1023 - column / 4) + column % 4 : 4096 + column - 2045);
}

Test(select, the_ranks_candidates_merge_into_one_ranks_choice) {
    enum { KEYS = 333, K = 40, RANKS = 4, RUN_LENGTH = 4, ROWS = 3 };
    indexer_sample sample;
    make_queries(&sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, ROWS, 1);
    make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, RUN_LENGTH, 1, KEYS + RANKS * RUN_LENGTH);
    sample.keys.ends = INTS(KEYS);
    sample.keys.rows_per_request = ROWS;
    hipkv_select_args args = select_args_for(&sample, K, K);
    RUN(select, &args);
    const hipkv_tensor whole = args.tokens, pages = sample.table.pages;

    const hipkv_topk_args merge =
        HIPKV_MAKE(hipkv_topk_args, .scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, ROWS, RANKS * K),
                   .ids = BLANK_INTS(ROWS, RANKS * K), .indices = BLANK_INTS(ROWS, K));
    for (int32_t rank = 0; rank < RANKS; rank++) {
        /* A run is a page, so a rank's table is every fourth page of the whole one. */
        sample.table = HIPKV_MAKE(hipkv_block_table, .world_size = RANKS, .rank = rank,
                                  .interleave = RUN_LENGTH,
                                  .pages = {device_element(&pages, 0, rank, 0),
                                            HIPKV_INT32,
                                            2,
                                            {1, pages.shape[1] / RANKS},
                                            {1, RANKS}});
        args.tokens = (hipkv_tensor){0};
        args.top_keys = merge.ids;
        args.top_scores = merge.scores;
        args.top_keys.data = device_element(&merge.ids, 0, (int64_t)rank * K, 0);
        args.top_scores.data = device_element(&merge.scores, 0, (int64_t)rank * K, 0);
        args.top_keys.shape[1] = args.top_scores.shape[1] = K;
        RUN(select, &args);
    }
    RUN(topk, &merge);
    cr_assert_arr_eq(mirror_host(merge.indices.data), mirror_host(whole.data),
                     sizeof(int32_t[ROWS][K]));
    ASSERT_CHANGE_REFUSED(select, args, bad.tokens = whole, UNSUPPORTED, "one rank's share");
}

Test(select, a_ragged_row_counts_from_its_start_and_takes_no_max_keys) {
    indexer_sample sample;
    make_queries(&sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, 1, 1);
    make_ragged_keys(&sample, LAYOUT_DENSE, 103);
    sample.keys.starts = INTS(100);
    sample.keys.ends = INTS(103);
    const hipkv_select_args args = select_args_for(&sample, 4, 4);
    RUN(select, &args);
    ASSERT_HOLDS(args.tokens, 0, 1, 2, -1);
    ASSERT_CHANGE_REFUSED(select, args, bad.max_keys = 64, UNSUPPORTED, "0 with keys.starts");
}

static hipkv_plan plan_for(int64_t rows, int64_t keys, int32_t k) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    ASSERT_SUCCESS(hipkv_select(
        &HIPKV_MAKE(hipkv_select_args,
                    .query = hipkv_tensor_3d(NULL, HIPKV_FP8_E4M3, rows, 64, DIM),
                    .weights = hipkv_tensor_2d(NULL, HIPKV_FP32, rows, 64),
                    .keys = &HIPKV_MAKE(hipkv_indexer_keys,
                                        .data = hipkv_tensor_2d(NULL, HIPKV_FP8_E4M3, keys, DIM),
                                        .scales = hipkv_tensor_1d(NULL, HIPKV_FP32, keys),
                                        .ends = hipkv_tensor_1d(NULL, HIPKV_INT32, rows)),
                    .k = k, .tokens = hipkv_tensor_2d(NULL, HIPKV_INT32, rows, k)),
        &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    return plan;
}

static size_t workspace_for(int64_t rows, int64_t keys, int32_t k) {
    return plan_for(rows, keys, k).workspace_bytes;
}

Test(select, scores_and_top_k_are_all_its_kernels) {
    cr_assert_eq(plan_for(32, 16384, 2048).num_kernels, 2);
}

Test(select, room_for_a_million_keys_takes_a_handful_of_launches) {
    FOR_EACH (int64_t, rows, 1, 64, 256, 4096, 32768)
        cr_assert_leq(plan_for(rows, 1 << 20, 2048).num_kernels, rows < 4096 ? 4 : 3);
}

Test(select, the_workspace_stays_small_and_serves_smaller_shapes) {
    cr_assert_lt(workspace_for(8192, 1 << 20, 2048), 256000000);
    for (int i = 0; i < 300; i++) {
        const int64_t rows = 1 + any_size(8192), keys = 1 + any_size(1 << 20),
                      k = 1 + any_size(4095);
        cr_assert_leq(workspace_for(rows - random_below(rows), keys - random_below(keys),
                                    (int32_t)(k - random_below(k))),
                      workspace_for(rows, keys, (int32_t)k));
    }
}

/* Row 0 decides how many chunks there are. */
Test(select, a_graph_replays_at_other_lengths_and_counts_of_chunks) {
    indexer_sample sample;
    make_queries(&sample, HIPKV_FP8_E4M3, LAYOUT_DENSE, 100, 2);
    make_keys_for_chunks(&sample, HIPKV_FORMAT_INDEXER, 60);
    const hipkv_select_args args = select_args_for(&sample, 37, 37);
    hipkv_launch launch = NEW_LAUNCH(select, &args);
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    launch.stream = stream;
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_select(&args, &launch));
    hipGraphExec_t replay = end_capture(stream);
    const int64_t longer = has_small_sizes() ? 33000 : 100000;
    const int64_t lengths[][2] = {{1 << 20, longer}, {0, longer}, {700000, 100}, {0, 100}};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        set_index(&sample.keys.ends, 0, 0, lengths[i][0]);
        set_index(&sample.keys.ends, 97, 0, lengths[i][1]);
        mirror_upload();
        HIP_MUST(hipGraphLaunch(replay, stream));
        reference_select(&args, &launch);
        ASSERT_NONE(mirror_difference());
    }
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
    launch.workspace_bytes--;
    ASSERT_REFUSED(HIPKV_ERROR_WORKSPACE, "launch.workspace", hipkv_select(&args, &launch));
}

/* The second size has chunks of two batches. */
Test(select, later_chunks_serve_every_option) {
    FOR_EACH (int64_t, rows, 130, 2100) {
        indexer_sample sample;
        const bool is_narrow = rows > 130;
        make_queries_of_width(&sample, is_narrow ? HIPKV_FP8_E4M3 : HIPKV_FP8_E4M3_FNUZ,
                              LAYOUT_PADDED, rows, is_narrow ? 1 : 40, is_narrow ? 32 : DIM);
        make_keys_for_chunks(&sample, is_narrow ? HIPKV_FORMAT_INDEXER_32 : HIPKV_FORMAT_INDEXER,
                             is_narrow ? 14 : 600);
        sample.keys.pool_size = 2;
        set_index(&sample.keys.ends, 0, 0, is_narrow ? 100000 : INT32_MAX);
        hipkv_select_args args = select_args_for(&sample, 5, 11);
        args.kv_table = &sample.table;
        args.slots = BLANK_INTS(rows, 11);
        args.lengths = BLANK_INTS(rows);
        args.live_count = new_count((int32_t)rows - 3);
        args.tokens = (hipkv_tensor){0};
        if (!is_narrow) {
            args.flags = HIPKV_TOPK_BY_SCORE;
            args.latest_keys = 1;
            args.top_scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, rows, 5);
        }
        const hipkv_launch launch = RUN(select, &args);
        args.live_count = new_count(5);
        ASSERT_AGREES(select, &args, &launch);
        mirror_free_all();
    }
}

/* Dense int32 slots alone have a shorter path, which must leave each fault to the general one. */
Test(select, slots_alone_report_a_bad_page_and_a_short_table) {
    enum { KEYS = 3000, K = 2500, PAGE = 64 };
    indexer_sample sample;
    make_ramp(&sample, KEYS);
    sample.keys.ends = INTS(KEYS);
    hipkv_block_table kv_table = new_shuffled_table(PAGE, 1, KEYS / PAGE + 1);
    kv_table.num_pages = KEYS / PAGE + 1;
    hipkv_select_args args = select_args_for(&sample, K, K);
    args.tokens = (hipkv_tensor){0};
    args.kv_table = &kv_table;
    args.slots = BLANK_INTS(1, K);
    set_index(&kv_table.pages, 0, 20, -1);
    hipkv_launch launch = RUN(select, &args);
    ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);
    kv_table.pages.shape[1]--;
    launch = RUN(select, &args);
    ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 0, KEYS / PAGE * PAGE - (KEYS - K));
    set_index(&kv_table.pages, 0, 30, kv_table.num_pages);
    launch = RUN(select, &args);
    ASSERT_FAULT(&launch, HIPKV_FAULT_PAGE, 0, 30 * PAGE - (KEYS - K));
}

Test(select, any_call_agrees_with_the_reference) {
    for (int seed = 0; seed < (has_small_sizes() ? 40 : 120); seed++) {
        random_seed(seed);
        const int64_t most = 1 + any_size(900), k = 1 + random_below(most);
        indexer_sample sample;
        const int64_t requests = make_any_sample(&sample, most, seed % 2),
                      rows = sample.query.shape[0];
        const int64_t width =
            (k + 1) * (sample.keys.pool_size ? sample.keys.pool_size : 1) - one_in(2);
        hipkv_select_args args = select_args_for(&sample, (int32_t)k, width);
        args.flags =
            (one_in(3) ? HIPKV_TOPK_BY_SCORE : 0) | (one_in(3) ? HIPKV_INDEXER_KEEP_POOLS : 0);
        args.max_keys = one_in(3) && !sample.keys.starts.dtype ? (int32_t)random_below(most) : 0;
        args.tokens = optional(any_matrix(rows, width));
        args.lengths = optional(any_vector(rows));
        args.top_keys = args.tokens.data ? optional(any_matrix(rows, k)) : any_matrix(rows, k);
        if (one_in(3))
            args.top_scores = any_tensor(HIPKV_FP32, 2, (int64_t[]){rows, k});
        const hipkv_block_table kv_table =
            HIPKV_MAKE(hipkv_block_table, .page_size = 40, .slots_per_page = 50, .num_pages = 1000,
                       .pages = fill_drawn(any_matrix(requests, seed % 2 ? most / 9 : most / 4 + 1),
                                           1000, seed % 2));
        if (!one_in(4)) {
            args.kv_table = &kv_table;
            args.slots = any_matrix(rows, width);
        }
        args.live_count = any_live_count(rows);
        RUN(select, &args);
        mirror_free_all();
    }
}

Test(select, bad_arguments_are_named) {
    indexer_sample sample;
    make_ramp(&sample, 4);
    sample.keys.ends = INTS(16);
    sample.keys.pool_size = 4;
    const hipkv_select_args good = select_args_for(&sample, 2, 11);
    ASSERT_CHANGE_REFUSED(select, good, bad.k = 0, ARGUMENT, "k is 0; expected 1 to 4096");
    ASSERT_CHANGE_REFUSED(select, good, bad.max_keys = -1, ARGUMENT, "max_keys is -1");
    ASSERT_CHANGE_REFUSED(select, good, bad.tokens.shape[1] = 10, ARGUMENT, "[1, 11 or more]");
    ASSERT_CHANGE_REFUSED(select, good, bad.tokens = (hipkv_tensor){0}, ARGUMENT, "no output");
    ASSERT_CHANGE_REFUSED(select, good, bad.slots = good.tokens, ARGUMENT, "kv_table is null");
    ASSERT_CHANGE_REFUSED(select, good, bad.kv_table = &sample.table, ARGUMENT, "expected slots");
    ASSERT_CHANGE_REFUSED(select, good, bad.flags = HIPKV_INDEXER_HADAMARD, ARGUMENT, "args.flags");
}
