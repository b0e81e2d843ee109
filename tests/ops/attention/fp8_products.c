/* Attention that may multiply an fp8 query and fp8 keys as they are. */
#include "attention_check.h"
#include "harness/probe.h"

TestSuite(fp8_products, .fini = mirror_free_all);

Test(fp8_products, any_heads_width_and_layout) {
    FOR_EACH (attention_shape, shape, {.heads = 1}, {.heads = 16, .rope_dim = 64},
              {.heads = 20, .rope_dim = 64, .splits_q = true, .dtype = HIPKV_FP16},
              {.heads = 70, .rope_dim = 64}, {.heads = 5, .layout = LAYOUT_MISALIGNED},
              {.heads = 5, .rope_dim = 64, .splits_q = true, .layout = LAYOUT_STRIDED},
              {.heads = 9, .nope_dim = 256, .rope_dim = 64})
        FOR_EACH (int, splits, 1, 2) {
            shape.has_fp8_products = true;
            shape.rows = has_small_sizes() ? 1 : 3;
            shape.keys = has_small_sizes() ? 130 : 700;
            shape.padding_percent = 10;
            check_shape_in_splits(shape, splits);
        }
}

Test(fp8_products, flat_and_peaked_scores) {
    FOR_EACH (double, deviation, 0.001, 6, 20) {
        MAKE_SAMPLE(sample, .rows = 1, .heads = has_small_sizes() ? 8 : 128, .keys = 200,
                    .rope_dim = 64, .has_fp8_products = true, .score_deviation = deviation);
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
        mirror_free_all();
    }
}

/* The hot key is all ones, and each of the 2,047 others all minus ones and 2^-12 of its weight. */
Test(fp8_products, faint_keys_hold_a_third_of_the_result) {
    FOR_EACH (int, hot_position, 0, 2047) {
        MAKE_SAMPLE(sample, .rows = 1, .heads = 2, .keys = 2048, .has_fp8_products = true);
        sample.cache.scale = sample.args.q_scale = NULL;
        sample.args.sinks = (hipkv_tensor){0};
        set_cache_row(&sample.cache, 0, 1);
        set_cache_row(&sample.cache, 2, -1);
        for (int i = 0; i < 2048; i++)
            set_index(&sample.keys.slots, 0, i, i == hot_position ? 0 : 2);
        fill_value(sample.args.q, 1);
        sample.args.softmax_scale = (float)(12 * M_LN2 / (2 * VALUE_WIDTH));
        sample.args.splits = 1;
        FOR_EACH_VARIANT (variant) {
            sample.args.variant = variant;
            ASSERT_ATTENDS(&sample);
            cr_assert_float_eq(get_value(&sample.args.out, 0, 1, 7), 1.0 / 3, 2e-3, "%s", variant);
        }
    }
}

/* Key 0 is all zeros, and the others all ones. They have one weight, so its rounding cannot average
 * out, and would scale the result. */
Test(fp8_products, weights_keep_seven_bits) {
    enum { KEYS = 40 };
    MAKE_SAMPLE(sample, .rows = 1, .heads = 2, .keys = KEYS, .has_fp8_products = true);
    sample.cache.scale = sample.args.q_scale = NULL;
    sample.args.sinks = (hipkv_tensor){0};
    set_cache_row(&sample.cache, 0, 0);
    set_cache_row(&sample.cache, 2, 1);
    for (int i = 0; i < KEYS; i++)
        set_index(&sample.keys.slots, 0, i, i ? 2 : 0);
    fill_value(sample.args.q, -1);
    FOR_EACH (double, weight, 0.5624, 0.5703, 0.69, 0.93) {
        const double expected = 1 - 1 / (1 + (KEYS - 1) * weight);
        sample.args.softmax_scale = (float)(-log(weight) / VALUE_WIDTH);
        FOR_EACH_VARIANT (variant) {
            sample.args.variant = variant;
            if (!has_own_kernel(&sample.args))
                continue;
            ASSERT_ATTENDS(&sample);
            cr_assert_float_eq(get_value(&sample.args.out, 0, 1, 7), expected, 0x1p-7 + 0x1p-9,
                               "%s", variant);
        }
    }
}

Test(fp8_products, nan_in_a_chosen_key_or_the_query_is_the_result) {
    for (int is_in_query = 0; is_in_query < 2; is_in_query++) {
        MAKE_SAMPLE(sample, .rows = 1, .heads = 2, .keys = 150, .has_fp8_products = true);
        if (is_in_query)
            fill_value(sample.args.q, NAN);
        else
            set_cache_row(&sample.cache, get_index(&sample.keys.slots, 0, 140), NAN);
        FOR_EACH_VARIANT (variant) {
            sample.args.variant = variant;
            ASSERT_ATTENDS(&sample);
            cr_assert(isnan(get_value(&sample.args.out, 0, 1, 7)), "%s", variant);
        }
    }
}

/* Each is held to the usual tolerance, with the bits of a call without the flag. */
Test(fp8_products, calls_that_cannot_use_them_ignore_the_flag) {
    const hipkv_dtype own = current_device().fp8_dtype;
    const hipkv_dtype other = own == HIPKV_FP8_E4M3 ? HIPKV_FP8_E4M3_FNUZ : HIPKV_FP8_E4M3;
    FOR_EACH (attention_shape, shape, {.cache_dtype = own}, {.q_dtype = own},
              {.cache_dtype = other, .q_dtype = other}, {.cache_dtype = own, .q_dtype = other},
              {.cache_dtype = own, .q_dtype = own, .format = HIPKV_FORMAT_DEEPSEEK_V32}) {
        shape.rows = 1;
        shape.heads = 4;
        shape.keys = 70;
        attention_sample sample;
        make_attention_sample(&sample, shape);
        ASSERT_ATTENDS(&sample);
        const uint64_t without = row_digest(&sample.args, 0);
        sample.args.flags = HIPKV_SPARSE_MLA_FP8_PRODUCTS;
        ASSERT_ATTENDS(&sample);
        cr_assert_eq(row_digest(&sample.args, 0), without);
    }
}

Test(fp8_products, a_batch_invariant_row_has_the_same_bits_alone) {
    MAKE_SAMPLE(sample, .rows = 3, .heads = 4, .keys = 500, .has_fp8_products = true);
    sample.args.flags |= HIPKV_SPARSE_MLA_BATCH_INVARIANT;
    ASSERT_ATTENDS(&sample);
    const uint64_t in_batch = row_digest(&sample.args, 1);
    attention_slice alone;
    ASSERT_NONE(mirror_run_sparse_mla(slice_attention(&alone, &sample.args, 1, 1), &sample.launch));
    cr_assert_eq(row_digest(&sample.args, 1), in_batch);
}
