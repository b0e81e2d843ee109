#include "harness/graph.h"
#include "index_check.h"

TestSuite(step, .fini = mirror_free_all);

static hipkv_advance_step_args new_advance(const hipkv_block_table *table, hipkv_tensor sampled,
                                           hipkv_tensor seq_lens) {
    const int64_t requests = seq_lens.shape[0];
    return HIPKV_MAKE(hipkv_advance_step_args, .table = table, .sampled = sampled,
                      .seq_lens = seq_lens, .tokens = BLANK_INTS(requests),
                      .positions = BLANK_INTS(requests), .slots = BLANK_INTS(requests));
}

/* vLLM's MLU test, whose tile size has no counterpart here. */
Test(step, advances_the_upstream_batches) {
    const int64_t cases[][2] = {{20, 17}, {17, 20}, {256, 224}};
    for (int c = 0; c < COUNT_OF(cases); c++) {
        const int64_t requests = cases[c][0], queries = cases[c][1];
        const hipkv_block_table table =
            HIPKV_MAKE(hipkv_block_table, .pages = BLANK_INTS(requests, 2), .page_size = 16);
        hipkv_advance_step_args args = new_advance(
            &table, NEW_TENSOR(HIPKV_INT64, LAYOUT_DENSE, queries, 1), BLANK_INTS(requests));
        args.tokens = NEW_TENSOR(HIPKV_INT64, LAYOUT_DENSE, requests);
        for (int64_t i = 0; i < queries; i++)
            set_index(&args.sampled, i, 0, i);
        for (int64_t i = 0; i < requests; i++) {
            set_index(&args.tokens, i, 0, 0);
            set_index(&args.seq_lens, i, 0, 1);
            set_index(&table.pages, i, 0, 2 * i);
            set_index(&table.pages, i, 1, 2 * i + 1);
        }
        if (requests < queries) {
            ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "seq_lens has shape [17]; expected [20 or more]",
                           hipkv_advance_step(&args, NULL));
            continue;
        }
        ASSERT_AGREES(advance_step, &args, NULL);
        for (int64_t i = 0; i < requests; i++) {
            cr_assert_eq(get_index(&args.tokens, i, 0), i < queries ? i : 0);
            cr_assert_eq(get_index(&args.seq_lens, i, 0), i < queries ? 2 : 1);
            cr_assert_eq(get_index(&args.positions, i, 0), i < queries ? 1 : UNTOUCHED);
            cr_assert_eq(get_index(&args.slots, i, 0), i < queries ? 32 * i + 1 : UNTOUCHED);
        }
    }
}

Test(step, advancing_crosses_pages_and_stops_at_the_tables_end) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_block_table table = TABLE(16, 2, 7, 3, 5, 6);
    hipkv_advance_step_args args = new_advance(&table, INTS(9), INTS(16));
    ASSERT_AGREES(advance_step, &args, &launch);
    ASSERT_HOLDS(args.seq_lens, 17);
    ASSERT_HOLDS(args.positions, 16);
    ASSERT_HOLDS(args.slots, 48);
    ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);

    args.seq_lens = INTS(30);
    FOR_EACH (int, slot, 62, 63, -1) {
        ASSERT_AGREES(advance_step, &args, NULL);
        ASSERT_HOLDS(args.slots, slot);
    }

    args = new_advance(&table, INTS(8, 9), INTS(32, 16));
    ASSERT_AGREES(advance_step, &args, &launch);
    ASSERT_HOLDS(args.seq_lens, 33, 17);
    ASSERT_HOLDS(args.positions, 32, 16);
    ASSERT_HOLDS(args.slots, -1, 96);
    ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 0, 0);
}

Test(step, padding_rows_stay_or_are_reset) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_block_table table = TABLE(16, 4, 1, 2, 3, 4);
    hipkv_advance_step_args args =
        new_advance(&table, INTS(5, 6, 7, 8), INTS(0, 1, 1000000, 1000000, 2));
    args.live_count = new_count(2);
    ASSERT_AGREES(advance_step, &args, &launch);
    ASSERT_HOLDS(args.slots, 16, 33, UNTOUCHED, UNTOUCHED, UNTOUCHED);
    args.flags = HIPKV_ADVANCE_RESET_PADDING;
    ASSERT_AGREES(advance_step, &args, &launch);
    ASSERT_HOLDS(args.tokens, 5, 6, 0, 0, 0);
    ASSERT_HOLDS(args.positions, 1, 2, 0, 0, 0);
    ASSERT_HOLDS(args.slots, 17, 34, -1, -1, -1);
    ASSERT_HOLDS(args.seq_lens, 2, 3, 1000000, 1000000, 2);
    ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);
}

Test(step, each_request_advances_by_its_accepted_tokens) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_block_table table = TABLE(4, 4, 7, 3, 5, 6, 1, 2, 8, 9);
    hipkv_advance_step_args args = new_advance(
        &table, INT_ROWS(4, 10, 11, 12, 20, 21, 22, 30, 31, 32, 40, 41, 42), INTS(3, 3, 3, 3));
    args.accepted = INTS(3, 1, 0, 4);
    ASSERT_AGREES(advance_step, &args, &launch);
    ASSERT_HOLDS(args.seq_lens, 6, 4, 3, 3);
    ASSERT_HOLDS(args.tokens, 12, 20, UNTOUCHED, UNTOUCHED);
    ASSERT_HOLDS(args.slots, 13, 23, UNTOUCHED, UNTOUCHED);
    ASSERT_FAULT(&launch, HIPKV_FAULT_LENGTH, 3, 0);
}

static hipkv_slot_mapping_args new_mapping(const hipkv_block_table *table, hipkv_tensor seq_lens,
                                           int64_t tokens) {
    return HIPKV_MAKE(hipkv_slot_mapping_args, .table = table, .seq_lens = seq_lens,
                      .slots = BLANK_INTS(tokens), .positions = BLANK_INTS(tokens),
                      .requests = BLANK_INTS(tokens));
}

Test(step, positions_and_requests_need_no_table) {
    hipkv_slot_mapping_args args = new_mapping(NULL, INTS(6, 2), 4);
    const hipkv_tensor slots = args.slots;
    args.slots = (hipkv_tensor){0};
    args.query_indptr = INTS(0, 1, 3);
    ASSERT_AGREES(slot_mapping, &args, NULL);
    cr_assert(get_index(&args.positions, 0, 0) == 5 && get_index(&args.requests, 3, 0) == -1);
    args.slots = slots;
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "table", hipkv_slot_mapping(&args, NULL));
}

Test(step, maps_mixed_and_even_batches) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_block_table table = TABLE(4, 4, 7, 3, 5, 6, 1, 2, 8, 9);
    hipkv_slot_mapping_args args = new_mapping(&table, INTS(6, 2, 5, 99), 7);
    args.query_indptr = INTS(0, 4, 4, 5, -1);
    ASSERT_AGREES(slot_mapping, &args, &launch);
    ASSERT_HOLDS(args.requests, 0, 0, 0, 0, 2, -1, -1);
    ASSERT_HOLDS(args.positions, 2, 3, 4, 5, 4, 0, 0);
    ASSERT_HOLDS(args.slots, 30, 31, 12, 13, 8, -1, -1);
    ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);

    args = new_mapping(&table, INTS(5, -1, 9, 1), 8);
    ASSERT_AGREES(slot_mapping, &args, &launch);
    ASSERT_HOLDS(args.slots, 31, 12, -1, -1, 11, -1, -1, -1);
    ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 2, 1);
}

/* A negative entry in the middle misleads the search, so it must not pass in silence. */
Test(step, a_range_after_padding_is_a_fault) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_block_table table = TABLE(4, 4, 7, 3, 5, 6);
    hipkv_slot_mapping_args args = new_mapping(&table, INTS(2, 2, 2, 2), 8);
    args.query_indptr = INTS(0, 2, -1, 6, 8);
    mirror_upload();
    ASSERT_SUCCESS(hipkv_slot_mapping(&args, &launch));
    ASSERT_FAULT(&launch, HIPKV_FAULT_LENGTH, 2, 0);
}

/* Runs of two tokens go to two ranks in turn, so rank 1 has 2, 3, 6, 7 and 10. */
Test(step, a_rank_maps_only_its_own_tokens) {
    hipkv_block_table table = TABLE(4, 1, 7, 3);
    table.world_size = table.interleave = 2;
    table.rank = 1;
    const hipkv_launch launch = new_launch(0);
    const hipkv_slot_mapping_args args = new_mapping(&table, INTS(10), 10);
    ASSERT_AGREES(slot_mapping, &args, &launch);
    ASSERT_HOLDS(args.positions, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9);
    ASSERT_HOLDS(args.slots, -1, -1, 28, 29, -1, -1, 30, 31, -1, -1);
    const hipkv_advance_step_args advance = new_advance(&table, INTS(0), args.seq_lens);
    FOR_EACH (int, slot, 12, 13, -1) {
        ASSERT_AGREES(advance_step, &advance, &launch);
        ASSERT_HOLDS(advance.slots, slot);
    }
    ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);
}

static hipkv_slice_table_args new_slicing(hipkv_tensor slots, int64_t page_size, int64_t capacity) {
    return HIPKV_MAKE(hipkv_slice_table_args, .slots = slots, .slices = BLANK_INTS(3, capacity),
                      .count = BLANK_INTS(1), .page_size = page_size);
}

/* The slices of vLLM's TPU test, made from the five requests that have them. */
Test(step, builds_the_upstream_slice_table) {
    FOR_EACH (int32_t, page, 32, 33) {
        const hipkv_block_table table =
            TABLE(page, 5, 1, 2, 3, 4, -1, -1, 5, -1, -1, 6, -1, -1, 15, -1, -1);
        const int first = 7 + 2 * page;
        hipkv_slot_mapping_args mapping = new_mapping(&table, INTS(3 * page, 7, 8, 9, 12), 128);
        mapping.query_indptr = INTS(0, first, first + 1, first + 2, first + 3, first + 12);
        ASSERT_AGREES(slot_mapping, &mapping, NULL);
        const hipkv_slice_table_args args = new_slicing(mapping.slots, page, 8);
        ASSERT_AGREES(slice_table, &args, NULL);
        ASSERT_HOLDS(args.count, 7);
        ASSERT_HOLDS(args.slices, /* slots */ 2 * page - 7, 2 * page, 3 * page, 4 * page + 6,
                     5 * page + 7, 6 * page + 8, 15 * page + 3, 0,
                     /* tokens */ 0, 7, 7 + page, first, first + 1, first + 2, first + 3, 0,
                     /* lengths */ 7, page, page, 1, 1, 1, 9, 0);
    }
}

Test(step, the_slice_update_puts_each_token_in_its_slot) {
    hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_INT32, .page_size = 3,
                                   .num_pages = 3, .nope_dim = 1);
    allocate_cache(&cache, 0);
    const hipkv_slice_table_args slicing = new_slicing(INTS(7, 8, 0, 1, 2, 3, -1, 5), 3, 6);
    const hipkv_slice_update_args update = HIPKV_MAKE(
        hipkv_slice_update_args, .cache = &cache, .slices = slicing.slices,
        .source = INT_ROWS(8, 10, 11, 12, 13, 14, 15, 16, 17), .live_count = slicing.count.data);
    ASSERT_AGREES(slice_table, &slicing, NULL);
    ASSERT_AGREES(slice_update, &update, NULL);
    const hipkv_tensor rows = hipkv_tensor_1d(cache.data, HIPKV_INT32, 9);
    ASSERT_HOLDS(rows, 12, 13, 14, 15, UNTOUCHED, 17, UNTOUCHED, 10, 11);
}

Test(step, slices_skip_padding_and_stop_at_the_capacity) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_slice_table_args args = new_slicing(INTS(-1, 0, 1, -1, 2, 3, 4, 5), 4, 2);
    ASSERT_AGREES(slice_table, &args, &launch);
    ASSERT_HOLDS(args.slices, 0, 2, 1, 4, 2, 2);
    ASSERT_HOLDS(args.count, 2);
    ASSERT_FAULT(&launch, HIPKV_FAULT_LENGTH, 6, 0);
}

/* The capture holds the process's first calls, and the lengths and live count change under it. */
Test(step, a_graph_replays_steps_with_no_host) {
    const hipkv_block_table table = TABLE(2, 2, 7, 3, 4, 5, 6, 1);
    hipkv_advance_step_args advance = new_advance(&table, INTS(8, 9), INTS(1, 2));
    hipkv_slot_mapping_args mapping = new_mapping(&table, advance.seq_lens, 2);
    const hipkv_slice_table_args slicing = new_slicing(mapping.slots, 2, 2);
    advance.live_count = mapping.live_count = new_count(2);
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    const hipkv_launch launch =
        HIPKV_MAKE(hipkv_launch, .stream = stream, .flags = HIPKV_LAUNCH_PDL);
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_advance_step(&advance, &launch));
    ASSERT_SUCCESS(hipkv_slot_mapping(&mapping, &launch));
    ASSERT_SUCCESS(hipkv_slice_table(&slicing, &launch));
    hipGraphExec_t replay = end_capture(stream);
    FOR_EACH (int32_t, live, 2, 0, 1, 2) {
        *(int32_t *)mirror_host(advance.live_count) = live;
        mirror_upload();
        HIP_MUST(hipGraphLaunch(replay, stream));
        reference_advance_step(&advance, NULL);
        reference_slot_mapping(&mapping, NULL);
        reference_slice_table(&slicing, NULL);
        ASSERT_NONE(mirror_difference());
        ASSERT_HOLDS(slicing.count, live);
    }
    ASSERT_HOLDS(slicing.slices, 7, 13, 0, 1, 1, 1);
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(step, no_rows_need_no_memory) {
    const hipkv_tensor none = hipkv_tensor_1d(NULL, HIPKV_INT32, 0);
    const hipkv_block_table table = HIPKV_MAKE(hipkv_block_table, .page_size = 16,
                                               .pages = hipkv_tensor_2d(NULL, HIPKV_INT32, 0, 4));
    ASSERT_SUCCESS(hipkv_advance_step(&HIPKV_MAKE(hipkv_advance_step_args, .table = &table,
                                                  .sampled = none, .seq_lens = none, .tokens = none,
                                                  .positions = none, .slots = none),
                                      NULL));
    ASSERT_SUCCESS(hipkv_slot_mapping(
        &HIPKV_MAKE(hipkv_slot_mapping_args, .table = &table, .seq_lens = none, .slots = none),
        NULL));
    ASSERT_SUCCESS(
        hipkv_slice_table(&HIPKV_MAKE(hipkv_slice_table_args, .slots = none, .page_size = 16,
                                      .slices = hipkv_tensor_2d(NULL, HIPKV_INT32, 3, 0)),
                          NULL));
    cr_assert_eq(hipGetLastError(), hipSuccess);
}

Test(step, bad_arguments_are_named) {
    const hipkv_block_table good_table = TABLE(16, 2, 7, 3, 5, 6);
    hipkv_block_table table = good_table;
    const hipkv_advance_step_args advance = new_advance(&table, INTS(8, 9), INTS(1, 2));
#define REFUSED(...) ASSERT_CHANGE_REFUSED(advance_step, advance, table = good_table; __VA_ARGS__)
    REFUSED(bad.table = NULL, ARGUMENT, "hipkv_advance_step: table is null");
    REFUSED(bad.flags = 2, ARGUMENT, "args.flags is 0x2");
    REFUSED(bad.tokens.dtype = HIPKV_FP32, DTYPE, "tokens has type fp32");
    REFUSED(bad.slots.shape[0] = 1, ARGUMENT, "slots has shape [1]; expected [2]");
    REFUSED(bad.accepted = INTS(1), ARGUMENT, "accepted has shape [1]");
    REFUSED(bad.positions.data = NULL, ARGUMENT, "positions is null");
    REFUSED(table.pages.shape[0] = 1, ARGUMENT, "expected [2 or more, any]");
    REFUSED(table.page_size = 0, ARGUMENT, "table.page_size is 0");
    REFUSED(table.slots_per_page = 15, ARGUMENT, "table.slots_per_page is 15");
    REFUSED(table.num_pages = 1 << 27, UNSUPPORTED, "table.num_pages is 134217728");
    REFUSED(table.rank = 1, ARGUMENT, "table.rank is 1");
    REFUSED(table.world_size = table.interleave = 1 << 16, UNSUPPORTED,
            "table.interleave is 65536");
    table = good_table;

    const hipkv_slot_mapping_args mapping = new_mapping(&table, INTS(4, 4), 3);
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "2 requests cannot share 3 tokens",
                   hipkv_slot_mapping(&mapping, NULL));
    ASSERT_CHANGE_REFUSED(slot_mapping, mapping, bad.query_indptr = INTS(0, 3), ARGUMENT,
                          "query_indptr has shape [2]; expected [3]");

    const hipkv_slice_table_args slicing = new_slicing(INTS(1, 2), 16, 2);
    ASSERT_CHANGE_REFUSED(slice_table, slicing, bad.page_size = 0, ARGUMENT, "page_size is 0");
    ASSERT_CHANGE_REFUSED(slice_table, slicing, bad.slices.shape[0] = 2, ARGUMENT, "[3, any]");
    ASSERT_CHANGE_REFUSED(slice_table, slicing, bad.count.data = NULL, ARGUMENT, "count is null");
    ASSERT_AGREES(advance_step, &advance, NULL);
}
