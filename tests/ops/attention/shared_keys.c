/* Rows that attend to the union of their lists. A forced variant does so whenever it can, however
 * small the call. */
#include "attention_check.h"
#include "harness/graph.h"
#include "harness/probe.h"

TestSuite(shared_keys, .fini = mirror_free_all);

static const char *const MATRIX_VARIANT = "sparse_mla_h16";

static hipkv_tensor unite(const attention_sample *sample, int64_t heads, int64_t width) {
    const int64_t rows = sample->args.out.shape[0];
    const hipkv_unite_keys_args args =
        HIPKV_MAKE(hipkv_unite_keys_args, .keys = &sample->keys, .heads = heads,
                   .unions = allocate_unwatched(hipkv_tensor_2d(NULL, HIPKV_INT32, rows, width)),
                   .live_count = sample->args.live_count);
    mirror_upload();
    ASSERT_SUCCESS(hipkv_unite_keys(&args, NULL));
    return args.unions;
}

/* A NaN in a key that only the second row lists reaches the first if, and only if, they read their
 * keys together. The slot is odd, so it holds NaN. */
static bool reads_keys_together(attention_sample *sample) {
    sample->args.variant = MATRIX_VARIANT;
    run_attention(&sample->args, &sample->launch);
    row_digest(&sample->args, 0);
    cr_assert(isnan(
        read_number(HIPKV_FP32, mirror_download(device_element(&sample->args.lse, 1, 0, 0), 4))));
    return isnan(get_value(&sample->args.out, 0, 0, 0));
}

Test(shared_keys, rows_read_their_keys_together_on_request_and_if_they_overlap) {
    FOR_EACH (int, overlap_percent, 95, 1)
        FOR_EACH (uint32_t, flags, HIPKV_KEYS_SHARED, 0) {
            MAKE_SAMPLE(sample, .rows = 2, .heads = 8, .keys = 100, .overlap_percent = 95);
            for (int i = 0; i < 200 && overlap_percent == 1; i++)
                set_index(&sample.keys.slots, i / 100, i % 100, 2 * (int64_t)i);
            set_index(&sample.keys.slots, 1, 7, 1);
            sample.keys.flags = flags;
            cr_assert_eq(reads_keys_together(&sample), flags && overlap_percent == 95);
        }
}

Test(shared_keys, each_row_gets_the_result_of_its_own_list) {
    FOR_EACH (
        attention_shape, shape, {.rows = 9, .heads = 3, .rope_dim = 64},
        {.rows = 5, .heads = 16, .form = KEYS_WITH_LENGTHS, .dtype = HIPKV_FP16},
        {.rows = 3, .heads = 20, .form = KEYS_RAGGED, .index_dtype = HIPKV_INT64},
        {.rows = 4, .heads = 8, .format = HIPKV_FORMAT_DEEPSEEK_V32},
        {.rows = 4, .heads = 12, .format = HIPKV_FORMAT_DEEPSEEK_V4, .layout = LAYOUT_MISALIGNED},
        {.rows = 4, .heads = 8, .format = HIPKV_FORMAT_DEEPSEEK_V41_FP4},
        {.rows = 3, .heads = 8, .has_fp8_products = true, .rope_dim = 64},
        {.rows = 3, .heads = 8, .nope_dim = 256, .layout = LAYOUT_STRIDED},
        {.rows = 2, .heads = 64}) {
        shape.keys = has_small_sizes() ? 70 : 500;
        shape.overlap_percent = 90;
        shape.padding_percent = 5;
        shape.score_deviation = 3;
        check_shape_in_splits(shape, shape.rows % 2 ? 0 : 2);
    }
}

Test(shared_keys, requests_of_any_length_and_dead_rows) {
    MAKE_SAMPLE(sample, .rows = 12, .heads = 4, .keys = 40, .overlap_percent = 80);
    sample.args.variant = MATRIX_VARIANT;
    FOR_EACH (int, request_rows, 1, 2, 3, 5, 12, 1000) {
        sample.keys.request_rows = request_rows;
        sample.args.live_count = new_count(request_rows % 2 ? 7 : 12);
        ASSERT_ATTENDS(&sample);
    }
}

Test(shared_keys, two_caches) {
    const attention_shape shape = {.rows = 5,
                                   .heads = 8,
                                   .keys = 70,
                                   .format = HIPKV_FORMAT_DEEPSEEK_V4,
                                   .overlap_percent = 90};
    attention_sample window, compressed;
    make_attention_sample(&window, shape);
    make_attention_sample(&compressed, shape);
    window.args.extra_keys = &compressed.keys;
    ASSERT_EVERY_VARIANT_ATTENDS(&window);
    compressed.keys.unions = unite(&compressed, 8, 78);
    ASSERT_EVERY_VARIANT_ATTENDS(&window);
}

/* Such a group is left to the second pass, beside groups that have unions. */
Test(shared_keys, a_slot_listed_twice_counts_twice_and_a_fault_names_its_row) {
    MAKE_SAMPLE(sample, .rows = 6, .heads = 4, .keys = 70, .overlap_percent = 90,
                .form = KEYS_WITH_LENGTHS);
    sample.keys.request_rows = 2;
    for (int row = 0; row < 6; row++) {
        set_key_count(&sample.keys, row, 70);
        for (int i = 0; i < 70; i++)
            set_index(&sample.keys.slots, row, i, (int64_t)2 * (i + row));
    }
    set_index(&sample.keys.slots, 1, 5, get_index(&sample.keys.slots, 1, 60));
    ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    sample.args.variant = MATRIX_VARIANT;
    set_key_count(&sample.keys, 4, 71);
    ASSERT_ATTENDS(&sample);
    ASSERT_FAULT(&sample.launch, HIPKV_FAULT_LENGTH, 4, 0);
    sample.launch.fault = new_fault();
    set_key_count(&sample.keys, 4, 70);
    set_index(&sample.keys.slots, 3, 9, cache_slots(&sample.cache));
    ASSERT_ATTENDS(&sample);
    ASSERT_FAULT(&sample.launch, HIPKV_FAULT_SLOT, 3, 9);
}

/* These take several passes over the table. */
Test(shared_keys, long_lists) {
    MAKE_SAMPLE(sample, .rows = 2, .heads = 1, .keys = 6000, .nope_dim = 256,
                .overlap_percent = 90);
    sample.args.variant = MATRIX_VARIANT;
    ASSERT_ATTENDS(&sample);
    set_index(&sample.keys.slots, 1, 7, 1);
    cr_assert(reads_keys_together(&sample));
}

Test(shared_keys, a_kept_union_gives_the_same_bits_with_one_launch_less) {
    MAKE_SAMPLE(sample, .rows = 4, .heads = 8, .keys = 200, .overlap_percent = 90);
    sample.args.variant = MATRIX_VARIANT;
    hipkv_plan finding = HIPKV_INIT(hipkv_plan), kept = finding;
    ASSERT_SUCCESS(hipkv_sparse_mla(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &finding)));
    ASSERT_ATTENDS(&sample);
    const uint64_t digest = row_digest(&sample.args, 3);
    sample.keys.unions = unite(&sample, 8, 208);
    sample.keys.flags = 0;
    ASSERT_SUCCESS(hipkv_sparse_mla(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &kept)));
    cr_assert_eq(kept.num_kernels, finding.num_kernels - 1);
    ASSERT_ATTENDS(&sample);
    cr_assert_eq(row_digest(&sample.args, 3), digest);
}

Test(shared_keys, unions_that_are_too_narrow_or_for_other_heads_or_rows_are_not_used) {
    MAKE_SAMPLE(sample, .rows = 5, .heads = 8, .keys = 70, .overlap_percent = 90);
    sample.args.variant = MATRIX_VARIANT;
    FOR_EACH (int64_t, width, 4, 9, 78)
        FOR_EACH (int, heads, 16, 8) {
            sample.keys.unions = unite(&sample, heads, width);
            ASSERT_ATTENDS(&sample);
        }
    attention_slice later;
    ASSERT_NONE(mirror_run_sparse_mla(slice_attention(&later, &sample.args, 1, 4), &sample.launch));
}

/* The buffer is wide, so a later union leaves most of an earlier one where it was. */
Test(shared_keys, uniting_in_other_groups_leaves_no_older_union_behind) {
    MAKE_SAMPLE(sample, .rows = 6, .heads = 8, .keys = 20, .overlap_percent = 90);
    sample.args.variant = MATRIX_VARIANT;
    sample.keys.request_rows = 2;
    const hipkv_tensor unions = unite(&sample, 8, 200);
    for (int i = 0; i < 6 * 20; i++)
        set_index(&sample.keys.slots, i / 20, i % 20, (int64_t)2 * (i % 20));
    sample.keys.request_rows = 3;
    mirror_upload();
    ASSERT_SUCCESS(hipkv_unite_keys(
        &HIPKV_MAKE(hipkv_unite_keys_args, .keys = &sample.keys, .heads = 8, .unions = unions),
        NULL));
    sample.keys.request_rows = 2;
    sample.keys.unions = unions;
    ASSERT_ATTENDS(&sample);
}

Test(shared_keys, batch_invariant_calls_ignore_the_request) {
    MAKE_SAMPLE(sample, .rows = 2, .heads = 8, .keys = 100, .overlap_percent = 95);
    set_index(&sample.keys.slots, 1, 7, 1);
    sample.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
    cr_assert_not(reads_keys_together(&sample));
}

/* Whether a group is united is found anew at each replay. */
Test(shared_keys, a_graph_follows_its_lists) {
    MAKE_SAMPLE(sample, .rows = 4, .heads = 8, .keys = 70, .overlap_percent = 90);
    sample.args.variant = MATRIX_VARIANT;
    ASSERT_ATTENDS(&sample);
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    sample.launch.stream = stream;
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_sparse_mla(&sample.args, &sample.launch));
    hipGraphExec_t replay = end_capture(stream);
    FOR_EACH (int, shift, 1, 23, 0) {
        for (int i = 0; i < 4 * 70; i++)
            set_index(&sample.keys.slots, i / 70, i % 70, (int64_t)2 * (i / 70 * shift + i % 70));
        upload_with_spoilt_outputs(&sample.args);
        HIP_MUST(hipGraphLaunch(replay, stream));
        HIP_MUST(hipStreamSynchronize(stream));
        ASSERT_NONE(sparse_mla_difference(&sample.args, &sample.launch));
    }
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

/* Large enough that a GPU shares keys by its own choice. In every third run of rows, three of four
 * have one key. */
Test(shared_keys, a_prefill_is_right_and_repeatable) {
    const int rows = has_small_sizes() ? 48 : 3000, keys = has_small_sizes() ? 64 : 1024;
    GENERATE_SAMPLE(sample, .rows = rows, .heads = 16, .keys = keys, .rope_dim = 64,
                    .form = KEYS_WITH_LENGTHS);
    sample.keys.flags = HIPKV_KEYS_SHARED;
    sample.keys.slots.strides[0] = 0;
    for (int row = 0; row < rows; row++)
        set_key_count(&sample.keys, row, row / 16 % 3 == 0 && row % 4 ? 1 : keys - row % 50);
    run_attention(&sample.args, &sample.launch);
    uint64_t digests[48];
    for (int i = 0; i < 48; i++) {
        assert_row_attended(&sample.args, (int64_t)i * (rows - 1) / 47);
        digests[i] = row_digest(&sample.args, i);
    }
    run_attention(&sample.args, &sample.launch);
    for (int i = 0; i < 48; i++)
        cr_assert_eq(row_digest(&sample.args, i), digests[i]);
}

/* Few rows are left to the second pass, and they too must stay whole. */
Test(shared_keys, a_large_batch_takes_three_launches) {
    const int rows = 64 * current_device().compute_units + 3, keys = has_small_sizes() ? 130 : 1024;
    GENERATE_SAMPLE(sample, .rows = rows, .heads = 8, .keys = keys, .nope_dim = 256,
                    .form = KEYS_WITH_LENGTHS);
    sample.args.variant = MATRIX_VARIANT;
    sample.keys.flags = HIPKV_KEYS_SHARED;
    sample.keys.slots.strides[0] = 0;
    sample.args.live_count = new_count(rows - 1);
    for (int row = 0; row < rows; row++)
        set_key_count(&sample.keys, row, row < 8 || row > rows - 9 ? keys - row % 8 : 1);
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    ASSERT_SUCCESS(hipkv_sparse_mla(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    cr_assert_eq(plan.num_kernels, 3);
    run_attention(&sample.args, &sample.launch);
    FOR_EACH (int, row, 0, 7, rows / 2, rows - 4, rows - 2, rows - 1)
        assert_row_attended(&sample.args, row);
}

Test(shared_keys, bad_arguments_of_unite_keys_are_named) {
    MAKE_SAMPLE(sample, .rows = 2, .heads = 4, .keys = 8);
    const hipkv_unite_keys_args good =
        HIPKV_MAKE(hipkv_unite_keys_args, .keys = &sample.keys, .heads = 4,
                   .unions = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 2, 16));
    ASSERT_CHANGE_REFUSED(unite_keys, good, bad.heads = 0, ARGUMENT, "heads is 0");
    ASSERT_CHANGE_REFUSED(unite_keys, good, bad.keys = NULL, ARGUMENT, "keys is null");
    ASSERT_CHANGE_REFUSED(unite_keys, good, bad.unions.shape[0] = 1, ARGUMENT,
                          "keys.slots has shape [2, 8]");
    ASSERT_CHANGE_REFUSED(unite_keys, good, bad.unions.shape[1] = 3, ARGUMENT, "unions");
}
