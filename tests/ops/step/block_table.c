#include "index_check.h"

TestSuite(block_table, .fini = mirror_free_all);

Test(block_table, lists_the_pages_in_use) {
    const hipkv_launch launch = new_launch(0);
    hipkv_block_table table = TABLE(4, 4, 7, 3, 5, 6, 1, 2, 8, 9);
    hipkv_list_pages_args args = HIPKV_MAKE(
        hipkv_list_pages_args, .table = &table, .seq_lens = INTS(5, 0, 4, 8),
        .pages = BLANK_INTS(6), .indptr = BLANK_INTS(5), .last_page_lens = BLANK_INTS(4));
    ASSERT_AGREES(list_pages, &args, &launch);
    ASSERT_HOLDS(args.indptr, 0, 2, 2, 3, 5);
    ASSERT_HOLDS(args.pages, 7, 3, 1, 8, 9, UNTOUCHED);
    ASSERT_HOLDS(args.last_page_lens, 1, 0, 4, 4);
    ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);

    args.pages.shape[0] = 4;
    ASSERT_AGREES(list_pages, &args, &launch);
    ASSERT_HOLDS(args.indptr, 0, 2, 2, 3, 4);
    ASSERT_FAULT(&launch, HIPKV_FAULT_LENGTH, 3, 1);

    /* Rank 1 of 2 has the odd tokens. */
    table.world_size = 2;
    table.rank = 1;
    args.live_count = new_count(3);
    ASSERT_AGREES(list_pages, &args, NULL);
    ASSERT_HOLDS(args.indptr, 0, 1, 1, 2, 2);
    ASSERT_HOLDS(args.last_page_lens, 2, 0, 2, 0);
    ASSERT_CHANGE_REFUSED(list_pages, args, bad.indptr.data = NULL, ARGUMENT, "indptr is null");
    ASSERT_CHANGE_REFUSED(list_pages, args, bad.last_page_lens.shape[0] = 3, ARGUMENT,
                          "last_page_lens has shape [3]");
}

Test(block_table, split_pages_give_the_same_slots) {
    const hipkv_split_pages_args args = HIPKV_MAKE(
        hipkv_split_pages_args, .pages = INT_ROWS(1, 3, 7), .out = BLANK_INTS(1, 10), .factor = 5);
    ASSERT_AGREES(split_pages, &args, NULL);
    ASSERT_HOLDS(args.out, 15, 16, 17, 18, 19, 35, 36, 37, 38, 39);
    const hipkv_block_table small =
        HIPKV_MAKE(hipkv_block_table, .pages = args.out, .page_size = 128);
    const hipkv_index_to_slot_args lookup =
        HIPKV_MAKE(hipkv_index_to_slot_args, .table = &small, .indices = INT_ROWS(1, 700),
                   .slots = BLANK_INTS(1, 1));
    ASSERT_AGREES(index_to_slot, &lookup, NULL);
    ASSERT_HOLDS(lookup.slots, 4540);
    ASSERT_CHANGE_REFUSED(split_pages, args, bad.factor = 0, ARGUMENT, "factor is 0");
    ASSERT_CHANGE_REFUSED(split_pages, args, bad.factor = 1 << 30, UNSUPPORTED, "most 1073741823");
    ASSERT_CHANGE_REFUSED(split_pages, args, bad.factor = 4, ARGUMENT, "expected [1, 8]");
}

/* vLLM's Neuron test. The check goes from pages to entries, the other way from the reference. */
Test(block_table, transforms_the_upstream_tables) {
    const int64_t cases[][2] = {{1, 1},     {13, 16},  {17, 128},  {35, 512},
                                {128, 128}, {130, 64}, {280, 256}, {315, 1}};
    for (int c = 0; c < 2 * COUNT_OF(cases); c++) {
        const int64_t tiles = cases[c / 2][0], columns = cases[c / 2][1];
        const int64_t factor = columns < 128 ? 128 / columns : 1, padded = (tiles + 127) & -128;
        const hipkv_block_table_transform_args args =
            HIPKV_MAKE(hipkv_block_table_transform_args,
                       .pages = fill_distinct(BLANK_INTS(tiles, columns), 100000),
                       .out = BLANK_INTS(columns * factor / 128, 128, padded),
                       .num_heads = c % 2 ? 3 : 1, .head = c % 2);
        ASSERT_AGREES(block_table_transform, &args, NULL);
        const int32_t *out = mirror_host(args.out.data);
        int64_t wrong = 0;
        for (int64_t tile = 0; tile < padded; tile++)
            for (int64_t column = 0; column < columns; column++) {
                const int64_t page = tile < tiles ? get_index(&args.pages, tile, column) : 0;
                for (int64_t part = 0; part < factor; part++)
                    wrong += out[(column * factor + part) * padded + tile] !=
                             (page * args.num_heads + args.head) * factor + part;
            }
        cr_assert_eq(wrong, 0, "case %d", c);
        mirror_free_all();
    }
}

Test(block_table, the_transform_names_bad_pages_and_arguments) {
    const hipkv_launch launch = new_launch(0);
    const hipkv_block_table_transform_args args =
        HIPKV_MAKE(hipkv_block_table_transform_args, .pages = INT_ROWS(2, 1, -1, 2, 1 << 24),
                   .out = BLANK_INTS(1, 128, 128), .num_heads = 2);
    ASSERT_AGREES(block_table_transform, &args, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_PAGE, 1, 1);
#define REFUSED(...) ASSERT_CHANGE_REFUSED(block_table_transform, args, __VA_ARGS__)
    REFUSED(bad.head = 2, ARGUMENT, "head is 2; expected 0 to 1");
    REFUSED(bad.num_heads = -1, ARGUMENT, "num_heads is -1");
    REFUSED(bad.factor = 3, ARGUMENT, "a multiple of 128");
    REFUSED(bad.out.shape[2] = 2, ARGUMENT, "expected [1, 128, 128]");
    REFUSED(bad.out.dtype = HIPKV_INT64, UNSUPPORTED, "out has type int64");
}
