#include "attention_check.h"
#include "harness/draws.h"
#include "reference/merge_attention.h"

TestSuite(inverse_rope, .fini = mirror_free_all);

Test(inverse_rope, a_merge_turns_its_last_pairs_back) {
    const hipkv_tensor part = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 2, 1, 16);
    const hipkv_tensor lse = fill_value(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 2, 1), 3);
    hipkv_rotation rotation =
        HIPKV_MAKE(hipkv_rotation, .pairing = HIPKV_PAIRING_ADJACENT,
                   .positions = NEW_INDICES(HIPKV_INT32, 0, -1),
                   .cos_sin = fill_value(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, 8), 0));
    for (int column = 0; column < 16; column++) {
        set_value(&part, 0, 0, column, column);
        set_value(&part, 1, 0, column, column < 8 ? 1 : NAN);
    }
    for (int pair = 0; pair < 4; pair++) /* a quarter turn */
        set_value(&rotation.cos_sin, 0, 4 + pair, 0, 1);
    const hipkv_merge_attention_args args =
        HIPKV_MAKE(hipkv_merge_attention_args, .part_outs = &part, .part_lses = &lse,
                   .num_parts = 1, .out = part, .inverse_rotation = &rotation);
    ASSERT_NONE(mirror_run_merge_attention(&args));
    const double turned[] = {0, 1, 2, 3, 4, 5, 6, 7, 9, -8, 11, -10, 13, -12, 15, -14};
    for (int column = 0; column < 16; column++) {
        cr_assert_eq(get_value(&part, 0, 0, column), turned[column]);
        cr_assert_eq(get_value(&part, 1, 0, column), column < 8);
    }

#define REFUSED(...) ASSERT_CHANGE_REFUSED(merge_attention, args, __VA_ARGS__)
    REFUSED(rotation.cos_sin.shape[1] = 18, ARGUMENT, "has 18 columns; expected an even number");
    REFUSED(rotation.cos_sin.shape[1] = 4, UNSUPPORTED, "turns 4 of 16 elements");
    REFUSED(rotation.pairing = HIPKV_PAIRING_HALVES, UNSUPPORTED, "expected adjacent pairs");
    REFUSED(rotation.positions.shape[0] = 1, ARGUMENT, "rotation.positions has shape [1]");
}

Test(inverse_rope, merges_of_seeded_shapes_and_types) {
    for (int seed = 0; seed < 24; seed++) {
        random_seed(seed);
        const hipkv_dtype dtype = (hipkv_dtype[]){HIPKV_BF16, HIPKV_FP16, HIPKV_FP32}[seed % 3];
        const int64_t shape[] = {any_size(8), 1 + any_size(3), ONE_OF(64, 72, 512, 1032)};
        hipkv_tensor outs[2], lses[2];
        for (int i = 0; i < 2; i++) {
            outs[i] = fill_normal(any_tensor(dtype, 3, shape), 1);
            lses[i] = fill_normal(any_tensor(HIPKV_FP32, 2, shape), 2);
        }
        const hipkv_rotation rotation = new_inverse_rotation(
            one_in(2) ? dtype : HIPKV_FP32, (tensor_layout)random_below(LAYOUT_COUNT), shape[0],
            ONE_OF(8, 24, 64));
        const char *problem = mirror_run_merge_attention(&HIPKV_MAKE(
            hipkv_merge_attention_args, .part_outs = outs, .part_lses = lses, .num_parts = 2,
            .out = outs[0], .inverse_rotation = &rotation, .live_count = any_live_count(shape[0])));
        cr_assert_null(problem, "seed %d: %s", seed, problem);
        mirror_free_all();
    }
}

Test(inverse_rope, every_variant_turns_whole_and_partial_results) {
    const attention_shape shapes[] = {
        {.rows = 3, .heads = 3, .keys = 70, .format = HIPKV_FORMAT_DEEPSEEK_V4},
        {.rows = 2, .heads = 70, .keys = 70, .format = HIPKV_FORMAT_DEEPSEEK_V32},
        {.rows = 5, .heads = 2, .keys = 40, .overlap_percent = 90, .dtype = HIPKV_FP16},
        {.rows = 2, .heads = 1, .keys = 9, .nope_dim = 256, .layout = LAYOUT_MISALIGNED}};
    const hipkv_dtype dtypes[] = {HIPKV_FP32, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32};
    const int64_t widths[] = {64, HIPKV_MAX_INVERSE_ROPE_DIM, 64, 8};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        attention_sample sample;
        make_attention_sample(&sample, shapes[i]);
        const hipkv_rotation rotation =
            new_inverse_rotation(dtypes[i], shapes[i].layout, shapes[i].rows, widths[i]);
        sample.args.inverse_rotation = &rotation;
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
        sample.args.splits = 2;
        sample.args.live_count = new_count(shapes[i].rows - 1);
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    }
}

Test(inverse_rope, attention_takes_no_launch_for_it_and_refuses_a_wider_table) {
    MAKE_SAMPLE(sample, .rows = 2, .heads = 4, .keys = 9);
    const int launches = plan_of(&sample.args).num_kernels;
    hipkv_rotation rotation = new_inverse_rotation(HIPKV_FP32, LAYOUT_DENSE, 2, 136);
    sample.args.inverse_rotation = &rotation;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "cos_sin is 136; expected at most 128",
                   hipkv_sparse_mla(&sample.args, &sample.launch));
    rotation.cos_sin.shape[1] = 64;
    cr_assert_eq(plan_of(&sample.args).num_kernels, launches);
}
