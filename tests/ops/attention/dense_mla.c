/* Dense attention: which keys each query sees, in every form of its batch and its pages. */
#include "attention_check.h"
#include "harness/dense_samples.h"
#include "harness/graph.h"

TestSuite(dense_mla, .fini = mirror_free_all);

#define MAKE_DENSE(name, ...)                                                                      \
    dense_sample name;                                                                             \
    make_dense_sample(&name, (dense_shape){__VA_ARGS__})

static void assert_attends(dense_sample *sample) {
    const char *problem = mirror_run_dense_mla(&sample->args, &sample->launch);
    cr_assert_null(problem, "%s, %d heads, %d splits: %s",
                   sample->args.variant ? sample->args.variant : "the default variant",
                   (int)sample->args.out.shape[1], sample->args.splits, problem);
}

static void assert_every_variant_attends(dense_sample *sample) {
    FOR_EACH_VARIANT (variant) {
        sample->args.variant = variant;
        assert_attends(sample);
    }
    sample->args.variant = NULL;
}

static void check_shape(dense_shape shape) {
    dense_sample sample;
    make_dense_sample(&sample, shape);
    assert_every_variant_attends(&sample);
    mirror_free_all();
}

/* With 12 or 20 heads a tile has padding, and ends within a token. */
Test(dense_mla, any_heads_by_any_queries) {
    FOR_EACH (int, heads, 1, 12, 20)
        FOR_EACH (int, queries, 1, 3, 9)
            if (heads * queries < 100 || !has_small_sizes())
                check_shape((dense_shape){{{70, queries}, {queries, queries}},
                                          .queries = {.heads = heads}});
    check_shape((dense_shape){{{33, 2}}, .queries = {.heads = 128, .rope_dim = 64}});
    check_shape((dense_shape){{{5, 1}}, .queries = {.heads = 256}});
}

Test(dense_mla, every_format_and_layout) {
    FOR_EACH (attention_shape, queries, {.rope_dim = 64, .splits_q = true},
              {.dtype = HIPKV_FP16, .layout = LAYOUT_MISALIGNED, .index_dtype = HIPKV_INT64},
              {.cache_dtype = HIPKV_FP8_E4M3, .q_dtype = HIPKV_FP8_E4M3, .rope_dim = 64},
              {.cache_dtype = HIPKV_FP8_E4M3_FNUZ, .layout = LAYOUT_PADDED},
              {.format = HIPKV_FORMAT_DEEPSEEK_V32}, {.format = HIPKV_FORMAT_DEEPSEEK_V4},
              {.format = HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE},
              {.format = HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT}, {.nope_dim = 256, .rope_dim = 64},
              {.has_fp8_products = true, .rope_dim = 64}) {
        queries.heads = 3;
        check_shape((dense_shape){{{130, 3}, {40, 1}}, .queries = queries, .window = 100});
    }
}

Test(dense_mla, any_page_size_in_a_table_or_in_lists) {
    FOR_EACH (int, page_size, 1, 7, 64, 200)
        check_shape((dense_shape){{{129, 2}, {64, 2}},
                                  .queries = {.heads = 2},
                                  .page_size = page_size,
                                  .has_page_indptr = page_size % 2});
}

Test(dense_mla, the_last_page_s_length_stands_for_the_request_s) {
    MAKE_DENSE(sample, {{40, 2}, {47, 2}}, .queries = {.heads = 2}, .has_page_indptr = true);
    assert_attends(&sample);
    const hipkv_sparse_mla_args outputs = as_sparse_mla(&sample.args, NULL);
    const uint64_t digest = row_digest(&outputs, 3);
    sample.args.seq_lens = (hipkv_tensor){0};
    sample.args.last_page_lens = NEW_INDICES(HIPKV_INT32, 8, 15);
    assert_attends(&sample);
    cr_assert_eq(row_digest(&outputs, 3), digest);
}

/* A request may have no queries, no tokens, or more queries than tokens. Two rows belong to none.
 */
Test(dense_mla, a_batch_of_prefill_and_decode) {
    FOR_EACH (bool, is_non_causal, false, true)
        check_shape((dense_shape){{{90, 1}, {30, 0}, {45, 21}, {0, 1}, {2, 5}, {200, 2}},
                                  .queries = {.rows = 2, .heads = 2},
                                  .is_non_causal = is_non_causal});
}

Test(dense_mla, a_window_moves_with_each_query) {
    FOR_EACH (int, window, 1, 3, 64)
        check_shape((dense_shape){{{150, 10}, {10, 10}},
                                  .queries = {.heads = 2},
                                  .window = window,
                                  .is_non_causal = window == 64});
}

Test(dense_mla, a_rank_attends_to_its_share_of_the_positions) {
    FOR_EACH (int, interleave, 1, 4)
        FOR_EACH (int, rank, 0, 2)
            check_shape((dense_shape){{{250, 7}, {7, 7}},
                                      .queries = {.heads = 2},
                                      .window = 100 * rank,
                                      .world_size = 3,
                                      .rank = rank,
                                      .interleave = interleave});
}

Test(dense_mla, long_requests_are_cut_among_blocks) {
    const int longest = has_small_sizes() ? 1500 : 20000;
    FOR_EACH (
        dense_shape, shape, {{{longest, 2}}, .queries = {.heads = 3}},
        {{{9, 2}, {longest, 2}, {longest / 3, 2}}, .queries = {.heads = 3}},
        {{{longest, 1}, {100, 9}}, .queries = {.heads = 3, .format = HIPKV_FORMAT_DEEPSEEK_V32}}) {
        dense_sample sample;
        make_dense_sample(&sample, shape);
        assert_every_variant_attends(&sample);
        sample.args.splits = 5;
        assert_attends(&sample);
        mirror_free_all();
    }
}

Test(dense_mla, bad_pages_and_lengths_are_padding_and_faults) {
    for (int spoilt = 0; spoilt < 5; spoilt++) {
        MAKE_DENSE(sample, {{20, 1}, {63, 3}}, .queries = {.heads = 2},
                   .has_page_indptr = spoilt == 4);
        for (int64_t slot = 0; slot < cache_slots(&sample.cache); slot++)
            fill_cache_row(&sample.cache, slot);
        if (spoilt < 2)
            set_index(&sample.table.pages, 1, 2, spoilt ? sample.cache.num_pages : -1);
        if (spoilt == 2)
            set_index(&sample.args.seq_lens, 1, 0, INT32_MAX);
        if (spoilt >= 3)
            set_index(spoilt == 3 ? &sample.args.query_indptr : &sample.args.page_indptr, 2, 0,
                      999);
        assert_every_variant_attends(&sample);
        cr_assert_eq(*(hipkv_fault *)mirror_host(sample.launch.fault) != 0, spoilt > 0);
        mirror_free_all();
    }
}

Test(dense_mla, an_invariant_query_has_the_same_bits_in_prefill_and_in_decode) {
    enum { QUERIES = 5 };
    MAKE_DENSE(sample, {{500, QUERIES}, {30, QUERIES}}, .queries = {.heads = 2});
    sample.args.flags = HIPKV_DENSE_MLA_BATCH_INVARIANT;
    assert_attends(&sample);
    const hipkv_sparse_mla_args outputs = as_sparse_mla(&sample.args, NULL);
    const uint64_t in_prefill = row_digest(&outputs, 0);
    sample.args.seq_lens = NEW_INDICES(HIPKV_INT32, 500 - QUERIES + 1);
    sample.args.query_indptr = NEW_INDICES(HIPKV_INT32, 0, 1);
    assert_attends(&sample);
    cr_assert_eq(row_digest(&outputs, 0), in_prefill);
}

Test(dense_mla, a_graph_follows_lengths_queries_and_live_requests) {
    MAKE_DENSE(sample, {{300, 1}, {300, 4}, {300, 2}}, .queries = {.heads = 2});
    hipkv_dense_mla_args *args = &sample.args;
    args->live_count = new_count(3);
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    sample.launch.stream = stream;
    ASSERT_NONE(add_dense_mla_workspace(args, &sample.launch));
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_dense_mla(args, &sample.launch));
    hipGraphExec_t replay = end_capture(stream);
    for (int live = 3; live >= 0; live--) {
        *(int32_t *)mirror_host(args->live_count) = live;
        set_index(&args->seq_lens, 0, 0, 100 * live);
        set_index(&args->query_indptr, 1, 0, 4 - live);
        fill_value(args->out, NAN);
        const hipkv_keys keys = list_dense_rows(args);
        mirror_upload();
        HIP_MUST(hipGraphLaunch(replay, stream));
        ASSERT_NONE(dense_mla_difference(args, &keys, &sample.launch));
    }
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

#define REFUSED(change, text)                                                                      \
    do {                                                                                           \
        hipkv_dense_mla_args args = sample.args;                                                   \
        change;                                                                                    \
        ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, text, hipkv_dense_mla(&args, &sample.launch));        \
    } while (0)

Test(dense_mla, bad_arguments_are_named) {
    MAKE_DENSE(sample, {{20, 1}, {20, 1}, {20, 1}}, .queries = {.heads = 2});
    ASSERT_NONE(add_dense_mla_workspace(&sample.args, &sample.launch));
    REFUSED(args.table = NULL, "table");
    REFUSED(args.window = -1, "window is -1");
    REFUSED(args.seq_lens = (hipkv_tensor){0}, "both missing");
    REFUSED(args.last_page_lens = args.seq_lens, "both set");
    REFUSED(args.seq_lens.shape[0] = 2, "3 rows; expected as many for each of 2 requests");
    REFUSED(args.query_indptr = args.seq_lens, "query_indptr has shape [3]");
    REFUSED(args.page_indptr = args.seq_lens, "expected 1 with page_indptr");
    sample.args.seq_lens.shape[0] = INT32_MAX;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "2147483647",
                   hipkv_dense_mla(&sample.args, &sample.launch));
}

/* As in a graph's buffer whose end was never filled. */
Test(dense_mla, query_indptr_is_not_read_past_the_live_requests) {
    FOR_EACH (int, garbage, 0, 1000) {
        MAKE_DENSE(sample, {{40, 3}, {9, 1}, {20, 2}, {7, 2}}, .queries = {.heads = 16});
        sample.args.live_count = new_count(1);
        for (int request = 2; request <= 4; request++)
            set_index(&sample.args.query_indptr, request, 0, garbage);
        assert_every_variant_attends(&sample);
        ASSERT_FAULT(&sample.launch, HIPKV_FAULT_NONE, 0, 0);
    }
}
