#include "check.h"
#include "harness/draws.h"

TestSuite(fixed_shape, .fini = mirror_free_all);

/* vLLM's table. Its counts of decode tokens and query lengths play no part in the rule. */
Test(fixed_shape, the_routing_rule) {
    static const int32_t table[][5] = {
        {HIPKV_BF16, 512, 1, 0, 1},     {HIPKV_BF16, 512, 1, 2, 1},
        {HIPKV_BF16, 512, 0, 2, 1},     {HIPKV_FP8_E4M3, 512, 1, 0, 0},
        {HIPKV_BF16, 576, 1, 0, 0},     {HIPKV_FP16, 512, 0, 2, 1},
        {HIPKV_BF16, 512, 0, 0, 0},     {HIPKV_FP8_E4M3_FNUZ, 512, 1, 0, 0},
        {HIPKV_FP8_E5M2, 512, 0, 1, 0}, {HIPKV_DTYPE_NONE, 512, 1, 0, 1}};
    for (int i = 0; i < COUNT_OF(table); i++) {
        const int32_t *row = table[i];
        cr_assert_eq(hipkv_routes_to_sparse_mla(row[0], row[1], 512, row[2], row[3]), row[4]);
    }
}

Test(fixed_shape, both_dimension_checks) {
    ASSERT_SUCCESS(hipkv_check_mla_dims(512, 512, 0));
    ASSERT_SUCCESS(hipkv_check_mla_dims(576, 512, 64));
    ASSERT_SUCCESS(hipkv_check_deepseek_v4_dims(512, 448, 64));
#define REFUSED_DIMS(fragment, check, ...)                                                         \
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, fragment, hipkv_check_##check##_dims(__VA_ARGS__))
    REFUSED_DIMS("expected head_dim", mla, 511, 512, 0);
    REFUSED_DIMS("expected head_dim", mla, 1, INT32_MAX, INT32_MAX);
    REFUSED_DIMS("head_dim is 0", mla, 0, 0, 0);
    REFUSED_DIMS("nope_dim is 0", mla, 64, 0, 64);
    REFUSED_DIMS("rope_dim is -1", mla, 511, 512, -1);
    REFUSED_DIMS("expects 448 NoPE dims", deepseek_v4, 512, 512, 0);
    REFUSED_DIMS("expected head_dim", deepseek_v4, 576, 448, 64);
}

Test(fixed_shape, heads_round_up_to_16) {
    static const int32_t table[][2] = {{1, 16},    {12, 16}, {16, 16}, {17, 32},
                                       {128, 128}, {0, 0},   {-5, 0},  {INT32_MAX, 0}};
    for (int i = 0; i < COUNT_OF(table); i++)
        cr_assert_eq(hipkv_padded_heads(table[i][0]), table[i][1]);
}

static hipkv_pad_heads_args args_of(hipkv_tensor source, hipkv_tensor out) {
    return HIPKV_MAKE(hipkv_pad_heads_args, .source = source, .out = out);
}

/* As in vLLM's test, the backend is a stand-in that writes each head's sink to its output. */
Test(fixed_shape, padded_sinks_line_up_with_unpadded_output) {
    static const int expected[][16] = {{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7},
                                       {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 0, 1, 2, 3}};
    FOR_EACH (int, heads, 8, 12) {
        const hipkv_pad_heads_args pad = args_of(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, heads),
                                                 NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 16));
        for (int head = 0; head < heads; head++)
            set_value(&pad.source, head, 0, 0, head);
        ASSERT_AGREES(pad_heads, &pad, NULL);
        const hipkv_unpad_heads_args unpad =
            args_of(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 16, 512),
                    NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, heads, 512));
        for (int head = 0; head < 16; head++) {
            const double sink = get_value(&pad.out, head, 0, 0);
            cr_assert_eq(sink, expected[heads == 12][head]);
            for (int i = 0; i < 2 * 512; i++)
                set_value(&unpad.source, i / 512, head, i % 512, sink);
        }
        ASSERT_AGREES(unpad_heads, &unpad, NULL);
        for (int i = 0; i < 2 * heads; i++)
            cr_assert_eq(get_value(&unpad.out, i / heads, i % heads, 0), i % heads);
    }
}

static hipkv_tensor any_heads(hipkv_dtype dtype, int rank, int64_t rows, int64_t heads,
                              int64_t dim) {
    return any_tensor(dtype, rank, (int64_t[]){rows, heads, dim} + (rank == 1));
}

Test(fixed_shape, seeded_shapes_and_strides) {
    for (int seed = 0; seed < 120; seed++) {
        random_seed(seed);
        const hipkv_dtype dtype = (hipkv_dtype)ONE_OF(HIPKV_BF16, HIPKV_FP8_E4M3, HIPKV_FP32);
        const int rank = (int)ONE_OF(1, 2, 3, 3);
        const int64_t rows = any_size(6), heads = 1 + random_below(20), dim = ONE_OF(1, 6, 64, 576);
        const int64_t padded = ONE_OF(heads, 3 * heads, 64, hipkv_padded_heads((int32_t)heads));
        hipkv_pad_heads_args pad = args_of(fill_bits(any_heads(dtype, rank, rows, heads, dim)),
                                           any_heads(dtype, rank, rows, padded, dim));
        hipkv_unpad_heads_args unpad = args_of(pad.out, any_heads(dtype, rank, rows, heads, dim));
        pad.live_count = unpad.live_count = any_live_count(rows);
        ASSERT_AGREES(pad_heads, &pad, NULL);
        fill_bits(pad.out);
        ASSERT_AGREES(unpad_heads, &unpad, NULL);
        mirror_free_all();
    }
}

Test(fixed_shape, rows_past_4_gib_are_reached) {
    const size_t stride = (size_t)1 << 32;
    hipkv_tensor far =
        hipkv_tensor_3d(mirror_alloc_unwatched(stride + 2048), HIPKV_BF16, 2, 16, 64);
    far.strides[0] = (int64_t)stride / 2;
    for (int64_t row = 0; row < 2; row++)
        mirror_watch(device_element(&far, row, 0, 0), 2048);
    const hipkv_pad_heads_args pad =
        args_of(fill_bits(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 4, 64)), far);
    const hipkv_unpad_heads_args unpad =
        args_of(far, NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 4, 64));
    ASSERT_AGREES(pad_heads, &pad, NULL);
    ASSERT_AGREES(unpad_heads, &unpad, NULL);
    cr_assert_arr_eq(mirror_host(unpad.out.data), mirror_host(pad.source.data), 1024);
}

Test(fixed_shape, no_rows_succeed_and_bad_arguments_are_named) {
    const hipkv_pad_heads_args none = args_of(hipkv_tensor_3d(NULL, HIPKV_BF16, 0, 8, 512),
                                              hipkv_tensor_3d(NULL, HIPKV_BF16, 0, 16, 512));
    ASSERT_SUCCESS(hipkv_pad_heads(&none, NULL));
    const hipkv_pad_heads_args good = args_of(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 8, 4),
                                              NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 16, 4));
#define REFUSED(...) ASSERT_CHANGE_REFUSED(pad_heads, good, __VA_ARGS__)
    REFUSED(bad.out.shape[1] = 7, ARGUMENT, "expected [2, 8 or more, 4]");
    REFUSED(bad.source.shape[1] = 0, ARGUMENT, "source has shape [2, 0, 4]");
    REFUSED(bad.out.rank = 2, ARGUMENT, "out has 2 dimensions");
    REFUSED(bad.source.rank = 4, ARGUMENT, "source has 4 dimensions");
    REFUSED(bad.out.dtype = HIPKV_FP16, DTYPE, "out has type fp16; expected bf16");
    REFUSED(bad.out.shape[1] = 1 << 30, UNSUPPORTED, "rows times out's heads");
    ASSERT_CHANGE_REFUSED(unpad_heads, good, (void)0, ARGUMENT, "heads is 16; expected 1 to 8");
}
