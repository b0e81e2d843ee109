#include "reference/merge_attention.h"

#include "attention_check.h"
#include "harness/draws.h"

TestSuite(merge_attention, .fini = mirror_free_all);

/* It points into itself, so it cannot be copied. */
typedef struct merge {
    hipkv_tensor outs[HIPKV_MAX_MERGE_PARTS], lses[HIPKV_MAX_MERGE_PARTS];
    hipkv_merge_attention_args args;
} merge;

static void make_merge(merge *m, hipkv_dtype dtype, int parts, int rows, int heads, int dim) {
    for (int i = 0; i < parts; i++) {
        m->outs[i] = fill_normal(NEW_TENSOR(dtype, LAYOUT_DENSE, rows, heads, dim), 1);
        m->lses[i] = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, rows, heads), 1);
    }
    m->args =
        HIPKV_MAKE(hipkv_merge_attention_args, .part_outs = m->outs, .part_lses = m->lses,
                   .num_parts = parts, .out = NEW_TENSOR(dtype, LAYOUT_DENSE, rows, heads, dim),
                   .lse = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, rows, heads));
}

static void set_part(merge *m, int part, double value, double lse) {
    fill_value(m->outs[part], value);
    fill_value(m->lses[part], lse);
}

static void assert_head(const merge *m, int head, double value, double lse) {
    cr_assert_eq(get_value(&m->args.out, 0, head, m->args.out.shape[2] - 1), value);
    cr_assert_leq(distance(get_value(&m->args.lse, 0, head, 0), lse),
                  1e-6 * fmin(1e4, 1 + fabs(lse)));
}

Test(merge_attention, sinks_enter_once_and_stay_out_of_the_lse) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16) {
        merge m;
        make_merge(&m, dtype, 2, 1, 12, 512);
        set_part(&m, 0, 2, 0);
        set_part(&m, 1, 4, 0);
        m.args.sinks = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 12);
        for (int head = 0; head < 12; head++)
            set_value(&m.args.sinks, head, 0, 0,
                      (double[]){0, M_LN2, -INFINITY, INFINITY}[head % 4]);
        ASSERT_NONE(mirror_run_merge_attention(&m.args));
        for (int head = 0; head < 12; head++)
            assert_head(&m, head, (double[]){2, 1.5, 3, 0}[head % 4], M_LN2);
    }
}

Test(merge_attention, the_lse_is_a_natural_log_at_any_magnitude) {
    FOR_EACH (double, offset, 0, -1000, 1000) {
        merge m;
        make_merge(&m, HIPKV_BF16, 2, 1, 1, 8);
        set_part(&m, 0, 8, offset + log(6));
        set_part(&m, 1, 16, offset + log(2));
        ASSERT_NONE(mirror_run_merge_attention(&m.args));
        assert_head(&m, 0, 10, offset + log(8));
    }
}

Test(merge_attention, empty_parts_never_affect_the_result) {
    merge m;
    make_merge(&m, HIPKV_BF16, 16, 1, 2, 512);
    for (int i = 0; i < 16; i++)
        set_part(&m, i, NAN, i % 2 ? INFINITY : -INFINITY);
    FOR_EACH (double, sink, 1.5, -INFINITY, INFINITY) {
        m.args.sinks = fill_value(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 2), sink);
        ASSERT_NONE(mirror_run_merge_attention(&m.args));
        assert_head(&m, 1, 0, -INFINITY);
    }
    m.args.sinks = (hipkv_tensor){0};
    set_part(&m, 9, 7, 0);
    ASSERT_NONE(mirror_run_merge_attention(&m.args));
    assert_head(&m, 1, 7, 0);
}

/* The merged outputs must pass for those of one call over all keys. */
Test(merge_attention, attention_in_parts_equals_attention_in_one) {
    enum { PARTS = 3, KEYS = 30, ROWS = 2, HEADS = 4 };
    attention_sample whole;
    make_attention_sample(&whole, (attention_shape){.rows = ROWS,
                                                    .heads = HEADS,
                                                    .keys = PARTS * KEYS,
                                                    .dtype = HIPKV_FP16,
                                                    .score_deviation = 3});
    whole.args.max_logit = (hipkv_tensor){0};
    merge m;
    make_merge(&m, HIPKV_FP16, PARTS, ROWS, HEADS, 512);
    for (int i = 0; i < PARTS; i++) {
        hipkv_keys keys = whole.keys;
        keys.slots.data = device_element(&keys.slots, 0, i * KEYS, 0);
        keys.slots.shape[1] = KEYS;
        hipkv_sparse_mla_args part = whole.args;
        part.keys = &keys;
        part.sinks = (hipkv_tensor){0};
        part.out = m.outs[i];
        part.lse = m.lses[i];
        ASSERT_NONE(mirror_run_sparse_mla(&part, &whole.launch));
    }
    m.args.sinks = whole.args.sinks;
    m.args.out = whole.args.out;
    m.args.lse = whole.args.lse;
    ASSERT_NONE(mirror_run_merge_attention(&m.args));
    ASSERT_NONE(sparse_mla_difference(&whole.args, &whole.launch));
}

Test(merge_attention, an_lse_with_heads_first_is_a_view) {
    merge m;
    make_merge(&m, HIPKV_BF16, 2, 3, 5, 128);
    m.lses[1].strides[0] = 1;
    m.lses[1].strides[1] = 3;
    ASSERT_NONE(mirror_run_merge_attention(&m.args));
}

Test(merge_attention, rows_past_4_gib_are_reached) {
    const size_t stride = (size_t)1 << 32;
    merge m;
    make_merge(&m, HIPKV_BF16, 2, 2, 2, 64);
    m.outs[0].data = mirror_alloc_unwatched(stride + 256);
    m.outs[0].strides[0] = (int64_t)stride / 2;
    for (int64_t row = 0; row < 2; row++)
        mirror_watch(device_element(&m.outs[0], row, 0, 0), 256);
    m.args.out = fill_normal(m.outs[0], 1);
    ASSERT_NONE(mirror_run_merge_attention(&m.args));
}

static hipkv_dtype any_type(void) {
    return (hipkv_dtype)ONE_OF(HIPKV_BF16, HIPKV_FP16, HIPKV_FP32);
}

static hipkv_tensor any_logits(int rank, const int64_t *shape) {
    const hipkv_tensor logits = fill_normal(any_tensor(HIPKV_FP32, rank, shape), 4);
    for (int64_t i = 0; i < shape[0]; i++)
        for (int64_t j = 0; j < (rank == 2 ? shape[1] : 1); j++)
            if (one_in(8))
                set_value(&logits, i, j, 0,
                          (double[]){-INFINITY, INFINITY, -3e38, 3e38,
                                     NAN}[ONE_OF(0, 0, 1, random_below(5))]);
    return logits;
}

Test(merge_attention, seeded_shapes_strides_and_special_values) {
    for (int seed = 0; seed < 100; seed++) {
        random_seed(seed);
        const int parts = seed % 20 ? (int)ONE_OF(1, 2, 3, 8) : HIPKV_MAX_MERGE_PARTS;
        const int64_t shape[] = {any_size(9), 1 + any_size(9),
                                 ONE_OF(1, 13, 64, 128, 264, 512, 1032)};
        const hipkv_dtype dtype = any_type();
        hipkv_tensor outs[HIPKV_MAX_MERGE_PARTS], lses[HIPKV_MAX_MERGE_PARTS];
        for (int i = 0; i < parts; i++) {
            outs[i] = fill_normal(seed % 2 ? any_tensor(dtype, 3, shape)
                                           : new_tensor(dtype, LAYOUT_PADDED, 3, shape),
                                  1);
            lses[i] = any_logits(2, shape);
        }
        const bool is_in_place = one_in(3);
        const char *problem = mirror_run_merge_attention(&HIPKV_MAKE(
            hipkv_merge_attention_args, .part_outs = outs, .part_lses = lses, .num_parts = parts,
            .sinks = optional(any_logits(1, &shape[1])), .live_count = any_live_count(shape[0]),
            .out = is_in_place ? outs[parts - 1] : any_tensor(any_type(), 3, shape),
            .lse = optional(is_in_place ? lses[parts - 1] : any_tensor(HIPKV_FP32, 2, shape))));
        cr_assert_null(problem, "seed %d: %s", seed, problem);
        mirror_free_all();
    }
}

Test(merge_attention, no_rows_succeed_and_bad_arguments_are_named) {
    const hipkv_tensor out = hipkv_tensor_3d(NULL, HIPKV_BF16, 0, 16, 512);
    const hipkv_tensor lse = hipkv_tensor_2d(NULL, HIPKV_FP32, 0, 16);
    ASSERT_SUCCESS(hipkv_merge_attention(&HIPKV_MAKE(hipkv_merge_attention_args, .part_outs = &out,
                                                     .part_lses = &lse, .num_parts = 1, .out = out),
                                         NULL));
    merge m;
    make_merge(&m, HIPKV_BF16, 2, 2, 3, 8);
#define REFUSED(...) ASSERT_CHANGE_REFUSED(merge_attention, m.args, __VA_ARGS__)
    REFUSED(bad.num_parts = 0, ARGUMENT, "num_parts is 0; expected 1 to 32");
    REFUSED(bad.num_parts = 33, UNSUPPORTED, "num_parts is 33");
    REFUSED(bad.part_lses = NULL, ARGUMENT, "part_lses is null");
    REFUSED(bad.out.dtype = HIPKV_FP8_E4M3, UNSUPPORTED, "out has type fp8_e4m3");
    REFUSED(bad.out.shape[2] = 4, ARGUMENT, "part_outs[0] has shape [2, 3, 8]");
    REFUSED(bad.lse.shape[1] = 2, ARGUMENT, "lse has shape [2, 2]; expected [2, 3]");
    REFUSED(bad.sinks = bad.lse, ARGUMENT, "sinks has 2 dimensions");
    REFUSED(m.lses[1].data = NULL, ARGUMENT, "part_lses[1] is null");
    REFUSED(m.outs[1].dtype = HIPKV_FP16, DTYPE, "part_outs[1] has type fp16; expected bf16");
}
