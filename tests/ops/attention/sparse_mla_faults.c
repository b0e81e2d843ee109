/* Attention on indices that are out of range, and on arguments that are refused. */
#include "attention_check.h"

TestSuite(sparse_mla_faults, .fini = mirror_free_all);

static void assert_noted(attention_sample *sample, hipkv_fault_kind kind, int row, int column) {
    FOR_EACH (int, splits, 0, 1, 3)
        FOR_EACH_VARIANT (variant) {
            sample->args.splits = splits;
            sample->args.variant = variant;
            *(hipkv_fault *)mirror_host(sample->launch.fault) = 0;
            ASSERT_ATTENDS(sample);
            ASSERT_FAULT(&sample->launch, kind, row, column);
        }
}

Test(sparse_mla_faults, a_slot_past_the_cache_is_padding_and_the_lowest_is_noted) {
    MAKE_SAMPLE(sample, .rows = 3, .heads = 2, .keys = 100, .index_dtype = HIPKV_INT64);
    const hipkv_tensor *slots = &sample.keys.slots;
    set_index(slots, 0, 5, INT64_MIN);
    set_index(slots, 0, 6, 1 - (INT64_C(1) << 32)); /* its low half is a row of NaN */
    set_index(slots, 1, 70, 1 + (INT64_C(1) << 32));
    set_index(slots, 1, 99, cache_slots(&sample.cache));
    set_index(slots, 2, 0, INT64_MAX);
    assert_noted(&sample, HIPKV_FAULT_SLOT, 1, 70);
}

Test(sparse_mla_faults, a_ragged_row_counts_columns_from_its_own_start) {
    MAKE_SAMPLE(sample, .rows = 2, .heads = 2, .keys = 70, .form = KEYS_RAGGED);
    set_index(&sample.keys.indptr, 1, 0, 30);
    set_index(&sample.keys.indptr, 2, 0, 70);
    set_index(&sample.keys.slots, 69, 0, cache_slots(&sample.cache));
    assert_noted(&sample, HIPKV_FAULT_SLOT, 1, 39);
}

Test(sparse_mla_faults, the_second_cache_has_its_own_bound) {
    MAKE_SAMPLE(large, .rows = 1, .heads = 2, .keys = 100);
    MAKE_SAMPLE(small, .rows = 1, .heads = 2, .keys = 10);
    large.args.extra_keys = &small.keys;
    set_index(&small.keys.slots, 0, 4, cache_slots(&small.cache));
    assert_noted(&large, HIPKV_FAULT_SLOT, 0, 4);
}

Test(sparse_mla_faults, a_length_past_the_slots_empties_its_row) {
    MAKE_SAMPLE(sample, .rows = 4, .heads = 2, .keys = 70, .form = KEYS_WITH_LENGTHS,
                .index_dtype = HIPKV_INT64);
    set_key_count(&sample.keys, 1, -1); /* padding, and no fault */
    set_key_count(&sample.keys, 2, 71);
    set_key_count(&sample.keys, 3, 1 + (INT64_C(1) << 32));
    assert_noted(&sample, HIPKV_FAULT_LENGTH, 2, 0);
    for (int row = 1; row < 4; row++)
        cr_assert_eq(get_value(&sample.args.lse, row, 0, 0), -INFINITY);
}

Test(sparse_mla_faults, a_range_that_is_reversed_or_outside_empties_its_row) {
    MAKE_SAMPLE(sample, .rows = 6, .heads = 2, .keys = 70, .form = KEYS_RAGGED);
    sample.keys.slots.shape[0] = 70;
    sample.keys.indptr = NEW_INDICES(HIPKV_INT32, 3, 40, 20, 71, INT32_MIN, 10, 70);
    assert_noted(&sample, HIPKV_FAULT_LENGTH, 1, 0);
    for (int row = 0; row < 6; row++)
        cr_assert_eq(isfinite(get_value(&sample.args.lse, row, 0, 0)), row == 0 || row == 5);
}

Test(sparse_mla_faults, dead_rows_are_not_read) {
    MAKE_SAMPLE(sample, .rows = 3, .heads = 2, .keys = 70, .form = KEYS_WITH_LENGTHS);
    set_key_count(&sample.keys, 1, 1000000);
    set_key_count(&sample.keys, 2, 1);
    set_index(&sample.keys.slots, 2, 0, INT32_MAX);
    set_value(&sample.args.q, 2, 0, 0, NAN);
    sample.args.live_count = new_count(1);
    assert_noted(&sample, HIPKV_FAULT_NONE, 0, 0);
}

Test(sparse_mla_faults, bad_arguments_are_named) {
    MAKE_SAMPLE(good, .rows = 2, .heads = 4, .keys = 70, .rope_dim = 64);
    MAKE_SAMPLE(other, .rows = 2, .heads = 4, .keys = 8, .format = HIPKV_FORMAT_DEEPSEEK_V32);
    const hipkv_tensor three = NEW_INDICES(HIPKV_INT32, 0, 0, 0),
                       two = NEW_INDICES(HIPKV_INT32, 0, 0);
    good.args.splits = 2;
    ASSERT_NONE(add_sparse_mla_workspace(&good.args, &good.launch));
#define REFUSED(change, status, fragment)                                                          \
    do {                                                                                           \
        attention_sample s = good;                                                                 \
        s.keys.cache = &s.cache;                                                                   \
        s.args.keys = &s.keys;                                                                     \
        change;                                                                                    \
        ASSERT_REFUSED(HIPKV_ERROR_##status, fragment, hipkv_sparse_mla(&s.args, &s.launch));      \
    } while (0)
    REFUSED(s.args.flags = 1U << 31, ARGUMENT, "hipkv_sparse_mla: args.flags is 0x80000000");
    REFUSED(s.args.out = (hipkv_tensor){0}, ARGUMENT, "out is missing");
    REFUSED(s.args.out.dtype = HIPKV_FP32, UNSUPPORTED, "out has type fp32; expected bf16 or fp16");
    REFUSED(s.args.out.shape[2] = 576, UNSUPPORTED, "out has width 576; expected 512 or 256");
    REFUSED(s.args.out.shape[2] = 256, UNSUPPORTED, "out has width 256; expected 512");
    REFUSED(s.args.out.shape[1] = 0, ARGUMENT, "out has shape [2, 0, 512]");
    REFUSED(s.args.out.shape[1] = 257, UNSUPPORTED, "257 heads; expected at most 256");
    REFUSED(s.args.out.strides[1] = 0, ARGUMENT, "out has stride 0");
    REFUSED(s.args.q.dtype = HIPKV_FP16, UNSUPPORTED, "q has type fp16");
    REFUSED(s.args.q.shape[2] = 512, ARGUMENT, "q has shape [2, 4, 512]; expected [2, 4, 576]");
    REFUSED(s.args.q.data = NULL, ARGUMENT, "q is null");
    REFUSED(s.args.q_rope = s.args.q, ARGUMENT, "q has shape [2, 4, 576]; expected [2, 4, 512]");
    REFUSED((s.args.q.shape[2] = 512, s.args.q_rope = s.args.q), ARGUMENT, "q_rope has shape");
    REFUSED(s.args.q_scale = new_scale(1), ARGUMENT, "q_scale is set");
    FOR_EACH (float, scale, 0, -1, INFINITY, NAN)
        REFUSED(s.args.softmax_scale = scale, ARGUMENT, "softmax_scale is");
    REFUSED(s.args.sinks.shape[0] = 3, ARGUMENT, "sinks has shape [3]; expected [4]");
    REFUSED(s.args.sinks.dtype = HIPKV_BF16, UNSUPPORTED, "sinks has type bf16; expected fp32");
    REFUSED(s.args.lse.shape[0] = 1, ARGUMENT, "lse has shape [1, 4]");
    REFUSED(s.args.max_logit.dtype = HIPKV_FP16, UNSUPPORTED, "max_logit has type fp16");
    REFUSED(s.args.splits = -1, ARGUMENT, "splits is -1");
    REFUSED(s.args.splits = 1000, UNSUPPORTED, "splits is 1000");
    REFUSED(s.args.variant = "fastest", UNSUPPORTED, "variant is \"fastest\"");
    REFUSED(s.args.keys = NULL, ARGUMENT, "keys is null");
    REFUSED(s.keys.struct_size = 0, ARGUMENT, "keys.struct_size is 0");
    REFUSED(s.keys.flags = 1U << 31, ARGUMENT, "keys.flags is 0x80000000");
    REFUSED(s.keys.request_rows = -1, ARGUMENT, "keys.request_rows is -1");
    REFUSED(s.keys.unions = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 3, 8), ARGUMENT,
            "keys.unions has shape [3, 8]");
    REFUSED(s.keys.unions = NEW_TENSOR(HIPKV_INT32, LAYOUT_STRIDED, 2, 8), ARGUMENT, "keys.unions");
    REFUSED(s.keys.cache = NULL, ARGUMENT, "keys.cache is null");
    REFUSED(s.keys.slots.dtype = HIPKV_UINT8, DTYPE, "keys.slots has type uint8");
    REFUSED(s.keys.slots.shape[0] = 1, ARGUMENT, "keys.slots has shape [1, 70]");
    REFUSED(s.keys.lengths = three, ARGUMENT, "keys.lengths has shape [3]; expected [2]");
    REFUSED(s.keys.indptr = three, ARGUMENT, "keys.slots has 2 dimensions");
    REFUSED((s.keys.slots = s.keys.indptr = two), ARGUMENT,
            "keys.indptr has shape [2]; expected [3]");
    REFUSED((s.keys.slots = s.keys.indptr = three, s.keys.lengths = two), ARGUMENT,
            "keys.lengths is set");
    REFUSED(s.cache.dtype = HIPKV_FP16, UNSUPPORTED, "keys.cache has type fp16");
    REFUSED(s.cache.rope_dim = 32, UNSUPPORTED, "keys.cache has rows of 512 + 32");
    REFUSED((s.cache.nope_dim = 448, s.cache.rope_dim = 0), UNSUPPORTED, "rows of 448 + 0");
    REFUSED(s.args.extra_keys = &other.keys, UNSUPPORTED, "extra_keys.cache is format 1");
    REFUSED(s.launch.workspace = NULL, WORKSPACE, "launch.workspace");
    REFUSED(s.launch.workspace_bytes--, WORKSPACE, "launch.workspace");
    REFUSED(s.launch.workspace = (char *)s.launch.workspace + 8, WORKSPACE, "aligned to 16");
    ASSERT_ATTENDS(&good);
}
