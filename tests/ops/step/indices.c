#include <stdlib.h>

#include "index_check.h"

TestSuite(indices, .fini = mirror_free_all);

static hipkv_index_to_slot_args new_mapping(const hipkv_block_table *table, hipkv_tensor indices) {
    return HIPKV_MAKE(hipkv_index_to_slot_args, .table = table, .indices = indices,
                      .slots = BLANK_INTS(indices.shape[0], indices.shape[1]),
                      .counts = BLANK_INTS(indices.shape[0]));
}

Test(indices, invalid_entries_never_become_slot_zero) {
    const hipkv_launch launch = new_launch(0);
    hipkv_block_table table = TABLE(64, 1, 9, 4);
    hipkv_index_to_slot_args args = new_mapping(&table, INT_ROWS(1, 0, 65, -1, 128));
    ASSERT_AGREES(index_to_slot, &args, &launch);
    ASSERT_HOLDS(args.slots, 576, 257, -1, -1);
    ASSERT_HOLDS(args.counts, 2);
    ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 0, 3);

    table.slots_per_page = 100;
    table.num_pages = 9;
    args.flags = HIPKV_SLOTS_COMPACT;
    ASSERT_AGREES(index_to_slot, &args, &launch);
    ASSERT_HOLDS(args.slots, 401, -1, -1, -1);
    ASSERT_FAULT(&launch, HIPKV_FAULT_PAGE, 0, 0);
}

Test(indices, ragged_rows_take_their_first_indices) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_block_table table = TABLE(4, 2, 9, 4, 1, 2);
    hipkv_index_to_slot_args args =
        new_mapping(&table, INT_ROWS(4, 0, 5, 1, 7, -1, 2, 0, 1, 2, 3, 3, 3));
    args.requests = INTS(1, 0, 2, 0);
    args.indptr = INTS(1, 3, 7, 8, 10);
    args.slots = BLANK_INTS(9);
    ASSERT_AGREES(index_to_slot, &args, &launch);
    ASSERT_HOLDS(args.slots, UNTOUCHED, 4, 9, 19, -1, 38, -1, -1, UNTOUCHED);
    ASSERT_HOLDS(args.counts, 2, 2, 0, 0);
    ASSERT_FAULT(&launch, HIPKV_FAULT_REQUEST, 2, 0);
}

/* Over all ranks, each token has one slot, and a rank's tokens fill its pages with no gap. */
Test(indices, ranks_share_a_selection_exactly) {
    enum { TOKENS = 2400 };
    FOR_EACH (int32_t, ranks, 2, 4)
        FOR_EACH (int32_t, interleave, 1, 3, 100) {
            hipkv_block_table table = TABLE(600, 1, 0, 1);
            table.world_size = ranks;
            table.interleave = interleave;
            const hipkv_index_to_slot_args args =
                new_mapping(&table, fill_distinct(BLANK_INTS(1, TOKENS), TOKENS));
            int owners[TOKENS] = {0};
            for (table.rank = 0; table.rank < ranks; table.rank++) {
                ASSERT_AGREES(index_to_slot, &args, NULL);
                ASSERT_HOLDS(args.counts, TOKENS / ranks);
                bool is_taken[TOKENS] = {false};
                for (int i = 0; i < TOKENS; i++) {
                    const int64_t slot = get_index(&args.slots, 0, i);
                    if (slot < 0)
                        continue;
                    cr_assert(slot < TOKENS / ranks && !is_taken[slot] && owners[i]++ == 0);
                    is_taken[slot] = true;
                }
            }
        }
}

Test(indices, a_window_ends_at_its_query) {
    const hipkv_block_table table = TABLE(4, 1, 9, 4);
    hipkv_window_slots_args args = HIPKV_MAKE(
        hipkv_window_slots_args, .table = &table, .positions = INTS(1, 5, -1, 7),
        .requests = INTS(0, 0, 0, 0), .slots = BLANK_INTS(4, 3), .counts = BLANK_INTS(4));
    ASSERT_AGREES(window_slots, &args, NULL);
    ASSERT_HOLDS(args.slots, 36, 37, -1, 39, 16, 17, -1, -1, -1, 17, 18, 19);
    ASSERT_HOLDS(args.counts, 2, 3, 0, 3);
    args.compression = 4;
    ASSERT_AGREES(window_slots, &args, NULL);
    ASSERT_HOLDS(args.slots, -1, -1, -1, 36, -1, -1, -1, -1, -1, 36, 37, -1);
    ASSERT_CHANGE_REFUSED(window_slots, args, bad.compression = -1, ARGUMENT, "compression is -1");
    ASSERT_CHANGE_REFUSED(window_slots, args, bad.requests = (hipkv_tensor){0}, ARGUMENT,
                          "expected [4 or more, any]");
}

Test(indices, a_window_may_have_its_own_start_and_end) {
    const hipkv_block_table table = TABLE(4, 1, 9, 4);
    hipkv_window_slots_args args =
        HIPKV_MAKE(hipkv_window_slots_args, .table = &table, .positions = INTS(5, 1, -1, 2),
                   .starts = INTS(4, -7, 0, 9), .requests = INTS(0, 0, 0, 0),
                   .slots = BLANK_INTS(4, 3), .counts = BLANK_INTS(4));
    ASSERT_AGREES(window_slots, &args, NULL);
    ASSERT_HOLDS(args.slots, 16, 17, -1, 36, 37, -1, -1, -1, -1, -1, -1, -1);
    args.ends = INTS(5, 6, 8, 8);
    ASSERT_AGREES(window_slots, &args, NULL);
    ASSERT_HOLDS(args.slots, 16, -1, -1, 39, 16, 17, -1, -1, -1, -1, -1, -1);
    ASSERT_HOLDS(args.counts, 1, 3, 0, 0);
    args.compression = 2;
    args.starts = INTS(3, 4, 0, 7);
    ASSERT_AGREES(window_slots, &args, NULL);
    ASSERT_HOLDS(args.slots, 37, -1, -1, 38, -1, -1, -1, -1, -1, 39, -1, -1);
    ASSERT_CHANGE_REFUSED(window_slots, args, bad.ends.shape[0] = 3, ARGUMENT,
                          "ends has shape [3]");
}

Test(indices, packing_clamps_lengths_and_keeps_holes) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_pack_indices_args args =
        HIPKV_MAKE(hipkv_pack_indices_args, .indices = INT_ROWS(3, 5, -7, 6, 1, 1, 1, 3, 10, 4),
                   .lengths = INTS(2, -1, 9), .packed = BLANK_INTS(6), .indptr = BLANK_INTS(4),
                   .num_slots = 10);
    ASSERT_AGREES(pack_indices, &args, &launch);
    ASSERT_HOLDS(args.indptr, 0, 2, 2, 5);
    ASSERT_HOLDS(args.packed, 5, -1, 3, -1, 4, UNTOUCHED);
    ASSERT_FAULT(&launch, HIPKV_FAULT_SLOT, 2, 1);
    ASSERT_CHANGE_REFUSED(pack_indices, args, bad.indices.shape[1] = 1 << 23, UNSUPPORTED,
                          "at most 8388607");
    ASSERT_CHANGE_REFUSED(pack_indices, args, bad.num_slots = -1, ARGUMENT, "num_slots is -1");
    ASSERT_CHANGE_REFUSED(pack_indices, args, bad.indptr.shape[0] = 3, ARGUMENT, "expected [4]");
}

static hipkv_kpool_fit_args new_fit(hipkv_tensor indices, int64_t topk) {
    return HIPKV_MAKE(hipkv_kpool_fit_args, .indices = indices, .topk_tokens = topk,
                      .out = BLANK_INTS(indices.shape[0], topk));
}

Test(indices, the_fit_keeps_the_tail_and_the_best_history) {
    hipkv_kpool_fit_args args = new_fit(INT_ROWS(3, 10, 9, 8, 7, 6, 5, 100, 101, 10, 9, 8, -1, -1,
                                                 -1, 100, -1, -1, -1, -1, -1, -1, -1, -1, -1),
                                        6);
    ASSERT_AGREES(kpool_fit, &args, NULL);
    ASSERT_HOLDS(args.out, 10, 9, 8, 7, 100, 101, 10, 9, 8, 100, -1, -1, -1, -1, -1, -1, -1, -1);

    /* Holes stay, and a tail that is longer than the output gives its end. */
    args = new_fit(INT_ROWS(2, -1, 5, 6, -1, 7, -1, -1, 1, 2, 3, 4, 5, 6, 7), 3);
    ASSERT_AGREES(kpool_fit, &args, NULL);
    ASSERT_HOLDS(args.out, -1, 5, -1, 5, 6, 7);
}

/* vLLM's ROCm test: half of the entries are holes, but for an empty row and a full one. */
Test(indices, the_fit_matches_at_the_upstream_sizes) {
    const int64_t cases[][3] = {{1, 4, 1}, {7, 6, 2}, {13, 128, 128}, {3, 2048, 128}};
    for (int c = 0; c < COUNT_OF(cases); c++) {
        const int64_t rows = cases[c][0], width = cases[c][1] + cases[c][2];
        const hipkv_kpool_fit_args args = new_fit(BLANK_INTS(rows, width), cases[c][1]);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t i = 0; i < width; i++)
                set_index(&args.indices, row, i,
                          row == rows - 1 || (row > 0 && random_below(2)) ? random_below(4096)
                                                                          : -1);
        ASSERT_AGREES(kpool_fit, &args, NULL);
    }
}

Test(indices, the_fit_counts_across_waves) {
    enum { TOPK = 2048, WIDTH = 2176 };
    FOR_EACH (int, history, 3, 31, 32, 33, 63, 64, 65, TOPK)
        FOR_EACH (int, tail, 3, 31, 32, 33, 63, 64, 65) {
            const hipkv_kpool_fit_args args = new_fit(BLANK_INTS(1, WIDTH), TOPK);
            for (int i = 0; i < WIDTH; i++)
                set_index(&args.indices, 0, i,
                          i < history                    ? i
                          : i >= TOPK && i < TOPK + tail ? TOPK + i
                                                         : -1);
            ASSERT_AGREES(kpool_fit, &args, NULL);
            const int keep = history == TOPK ? TOPK - tail : history;
            for (int i = 0; i < TOPK; i++)
                cr_assert_eq(get_index(&args.out, 0, i), i < keep          ? i
                                                         : i < keep + tail ? 4096 + i - keep
                                                                           : -1);
            mirror_free_all();
        }
}

Test(indices, the_fit_leaves_an_exact_width_and_refuses_a_narrow_one) {
    hipkv_kpool_fit_args args = new_fit(INT_ROWS(1, 3, 2, 1, -1), 4);
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "already fits", hipkv_kpool_fit(&args, NULL));
    FOR_EACH (hipkv_tensor, out, args.indices, {0}) {
        args.out = out;
        hipkv_plan plan = HIPKV_INIT(hipkv_plan);
        ASSERT_SUCCESS(hipkv_kpool_fit(&args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
        cr_assert_eq(plan.num_kernels, 0);
        ASSERT_AGREES(kpool_fit, &args, NULL);
        ASSERT_HOLDS(args.indices, 3, 2, 1, -1);
    }
    args = new_fit(INT_ROWS(1, 0, 0, 0), 4);
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "at least topk_tokens", hipkv_kpool_fit(&args, NULL));
    args = new_fit(args.indices, 2);
    ASSERT_CHANGE_REFUSED(kpool_fit, args, bad.topk_tokens = 0, ARGUMENT, "topk_tokens is 0");
    ASSERT_CHANGE_REFUSED(kpool_fit, args, bad.out.dtype = HIPKV_INT64, DTYPE, "expected int32");
    ASSERT_CHANGE_REFUSED(kpool_fit, args, bad.out = (hipkv_tensor){0}, ARGUMENT, "out is missing");
}

Test(indices, row_offsets_have_64_bits) {
    const hipkv_launch launch = new_launch(0);
    hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 640,
                                   .num_pages = 6555, .nope_dim = 512);
    const hipkv_row_offsets_args args = HIPKV_MAKE(
        hipkv_row_offsets_args, .cache = &cache, .slots = INTS(6554 * 640, -1, 6555 * 640, 17),
        .offsets = NEW_TENSOR(HIPKV_INT64, LAYOUT_DENSE, 4));
    ASSERT_AGREES(row_offsets, &args, &launch);
    ASSERT_HOLDS(args.offsets, INT64_C(2147614720), -1, -1, 8704);
    cr_assert_eq(hipkv_row_offset(hipkv_addressing_of(640, 327680, 512), 6554 * 640),
                 INT64_C(2147614720));
    ASSERT_FAULT(&launch, HIPKV_FAULT_SLOT, 2, 0);

    cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 16, .num_pages = 2,
                       .nope_dim = 512, .rope_dim = 64, .page_stride = 18432);
    ASSERT_AGREES(row_offsets, &args, NULL);
    ASSERT_HOLDS(args.offsets, -1, -1, -1, 19008);
    ASSERT_CHANGE_REFUSED(row_offsets, args, bad.offsets.dtype = HIPKV_INT32, UNSUPPORTED, "int64");
    ASSERT_CHANGE_REFUSED(row_offsets, args, bad.cache = NULL, ARGUMENT, "cache is null");
}

/* Two rows, 2^31 elements apart, in memory that is touched nowhere else. */
static hipkv_tensor far_rows(char *pool, hipkv_tensor rows) {
    hipkv_tensor far = rows;
    far.data = pool;
    far.strides[0] = INT64_C(1) << 31;
    for (int row = 0; row < 2; row++) {
        mirror_watch(device_element(&far, row, 0, 0) - 64, 192);
        for (int64_t i = 0; i < rows.shape[1]; i++)
            set_index(&far, row, i, get_index(&rows, row, i));
    }
    return far;
}

Test(indices, rows_may_lie_past_32_bits) {
    char *pool = mirror_alloc_unwatched(((size_t)4 << 31) + 2048);
    const hipkv_block_table table = HIPKV_MAKE(
        hipkv_block_table, .page_size = 4, .pages = far_rows(pool + 256, INT_ROWS(2, 9, 4, 1, 2)));
    hipkv_index_to_slot_args args =
        new_mapping(&table, far_rows(pool + 512, INT_ROWS(2, 0, 1, 5, 7, 2, 4)));
    args.slots = far_rows(pool + 768, args.slots);
    ASSERT_AGREES(index_to_slot, &args, NULL);
    hipkv_kpool_fit_args fit = new_fit(args.slots, 2);
    fit.out = far_rows(pool + 1024, fit.out);
    ASSERT_AGREES(kpool_fit, &fit, NULL);
    ASSERT_HOLDS(fit.out, 36, 17, 11, 8);
}

Test(indices, no_grid_limits_the_rows) {
    const int64_t rows = has_small_sizes() ? 20 : 65537;
    setenv("HIPKV_EMULATOR_MAX_BLOCKS", "7", 1);
    const hipkv_block_table table = HIPKV_MAKE(hipkv_block_table, .page_size = 4,
                                               .pages = fill_distinct(BLANK_INTS(rows, 2), 99));
    const hipkv_index_to_slot_args args =
        new_mapping(&table, fill_distinct(BLANK_INTS(rows, 3), 8));
    ASSERT_AGREES(index_to_slot, &args, NULL);
    const hipkv_kpool_fit_args fit = new_fit(args.slots, 2);
    ASSERT_AGREES(kpool_fit, &fit, NULL);
    const hipkv_pack_indices_args pack =
        HIPKV_MAKE(hipkv_pack_indices_args, .indices = args.slots, .lengths = args.counts,
                   .packed = BLANK_INTS(3 * rows), .indptr = BLANK_INTS(rows + 1));
    ASSERT_AGREES(pack_indices, &pack, NULL);
    cr_assert_eq(get_index(&pack.indptr, rows, 0), 3 * rows);
}

Test(indices, no_rows_need_no_memory) {
    const hipkv_tensor none = hipkv_tensor_1d(NULL, HIPKV_INT64, 0);
    const hipkv_tensor rows = hipkv_tensor_2d(NULL, HIPKV_INT64, 0, 8);
    const hipkv_block_table table = HIPKV_MAKE(hipkv_block_table, .page_size = 16, .pages = rows);
    const hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 1, .nope_dim = 512);
#define SUCCEEDS(operation, ...)                                                                   \
    ASSERT_SUCCESS(hipkv_##operation(&HIPKV_MAKE(hipkv_##operation##_args, __VA_ARGS__), NULL))
    SUCCEEDS(index_to_slot, .table = &table, .indices = rows, .slots = rows);
    SUCCEEDS(window_slots, .table = &table, .positions = none, .slots = rows);
    SUCCEEDS(pack_indices, .indices = rows, .lengths = none, .packed = none);
    SUCCEEDS(kpool_fit, .indices = rows, .topk_tokens = 4,
             .out = hipkv_tensor_2d(NULL, HIPKV_INT64, 0, 4));
    SUCCEEDS(row_offsets, .cache = &cache, .slots = none, .offsets = none);
    SUCCEEDS(list_pages, .table = &table, .seq_lens = none, .pages = none);
    SUCCEEDS(split_pages, .pages = rows, .out = rows, .factor = 1);
    SUCCEEDS(block_table_transform, .pages = rows,
             .out = hipkv_tensor_3d(NULL, HIPKV_INT32, 1, 128, 0));
    cr_assert_eq(hipGetLastError(), hipSuccess);
}

Test(indices, bad_mappings_are_named) {
    const hipkv_block_table table = TABLE(64, 1, 9, 4);
    const hipkv_index_to_slot_args args = new_mapping(&table, INT_ROWS(1, 0, 65));
#define REFUSED(...) ASSERT_CHANGE_REFUSED(index_to_slot, args, __VA_ARGS__)
    REFUSED(bad.flags = 2, ARGUMENT, "hipkv_index_to_slot: args.flags is 0x2");
    REFUSED(bad.indices.dtype = HIPKV_UINT8, DTYPE, "indices has type uint8");
    REFUSED(bad.indices.shape[1] = INT64_C(1) << 31, UNSUPPORTED, "at most 2147483647");
    REFUSED(bad.slots.shape[1] = 1, ARGUMENT, "slots has shape [1, 1]; expected [1, 2]");
    REFUSED(bad.indptr = INTS(0, 2), ARGUMENT, "slots has 2 dimensions; expected 1");
    REFUSED(bad.indptr = INTS(0), ARGUMENT, "indptr has shape [1]; expected [2]");
    REFUSED(bad.requests = INTS(0, 0), ARGUMENT, "requests has shape [2]");
    REFUSED(bad.counts.data = NULL, ARGUMENT, "counts is null");
}
