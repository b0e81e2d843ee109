/* Attention to DeepSeek-V4.1's rows, and to two caches of different formats. */
#include "attention_check.h"
#include "harness/probe.h"

TestSuite(microscaled, .fini = mirror_free_all);

#define FP8_ROWS {.format = HIPKV_FORMAT_DEEPSEEK_V41}
#define FP4_ROWS {.format = HIPKV_FORMAT_DEEPSEEK_V41_FP4}
#define FNUZ_ROWS {.format = HIPKV_FORMAT_DEEPSEEK_V41, .cache_dtype = HIPKV_FP8_E4M3_FNUZ}
#define SPLIT_FP8_ROWS {.format = HIPKV_FORMAT_DEEPSEEK_V41_SPLIT}
#define SPLIT_FP4_ROWS {.format = HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT}

Test(microscaled, every_format_in_every_layout) {
    FOR_EACH (attention_shape, shape, FP8_ROWS, FP4_ROWS, FNUZ_ROWS, SPLIT_FP8_ROWS, SPLIT_FP4_ROWS)
        FOR_EACH (tensor_layout, layout, LAYOUT_DENSE, LAYOUT_MISALIGNED) {
            shape.layout = layout;
            shape.rows = 1;
            shape.heads = layout == LAYOUT_DENSE && !has_small_sizes() ? 72 : 5;
            shape.keys = has_small_sizes() ? 140 : 700;
            shape.splits_q = layout == LAYOUT_MISALIGNED;
            shape.padding_percent = 10;
            shape.score_deviation = 6;
            check_shape_in_splits(shape, 1);
        }
}

/* A loop's pipeline then holds tiles of both caches at once. */
static void check_pair(attention_shape window, attention_shape compressed, int heads) {
    window.rows = compressed.rows = 2;
    window.heads = compressed.heads = heads;
    window.keys = 70;
    window.form = KEYS_WITH_LENGTHS;
    compressed.keys = has_small_sizes() ? 130 : 512;
    compressed.form = KEYS_RAGGED;
    compressed.padding_percent = 5;
    attention_sample first, second;
    make_attention_sample(&first, window);
    make_attention_sample(&second, compressed);
    set_index(&first.keys.lengths, 1, 0, 0);
    first.args.extra_keys = &second.keys;
    FOR_EACH (int, splits, 1, 3) {
        first.args.splits = splits;
        ASSERT_EVERY_VARIANT_ATTENDS(&first);
    }
    mirror_free_all();
}

#define CHECK_PAIR(heads, window, compressed)                                                      \
    check_pair((attention_shape)window, (attention_shape)compressed, heads)

Test(microscaled, a_window_of_fp8_beside_compressed_rows_of_fp4) {
    CHECK_PAIR(has_small_sizes() ? 20 : 64, FP8_ROWS, FP4_ROWS);
    CHECK_PAIR(3, SPLIT_FP8_ROWS, SPLIT_FP4_ROWS);
    CHECK_PAIR(3, SPLIT_FP4_ROWS, FNUZ_ROWS);
}

Test(microscaled, any_two_caches_that_are_exact_in_bf16) {
    const attention_shape v4 = {.format = HIPKV_FORMAT_DEEPSEEK_V4},
                          bf16 = {.nope_dim = 448, .rope_dim = 64};
    check_pair(v4, (attention_shape)FP4_ROWS, 3);
    check_pair(bf16, v4, has_small_sizes() ? 3 : 64);
    check_pair((attention_shape)FP8_ROWS, bf16, 3);
}

Test(microscaled, rows_without_rope_of_both_sizes_in_one_call) {
    check_pair((attention_shape){.format = HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE},
               (attention_shape){.format = HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE}, 3);
}

Test(microscaled, the_planner_finds_a_matrix_kernel) {
    MAKE_SAMPLE(window, .rows = 1, .heads = 64, .keys = 8, .format = HIPKV_FORMAT_DEEPSEEK_V41);
    MAKE_SAMPLE(compressed, .rows = 1, .heads = 64, .keys = 8,
                .format = HIPKV_FORMAT_DEEPSEEK_V41_FP4);
    window.args.extra_keys = &compressed.keys;
    const char *chip = current_device().architecture;
    const bool has_own_loops = strcmp(chip, "gfx942") == 0 || strcmp(chip, "gfx950") == 0;
    cr_assert_eq(strstr(plan_of(&window.args).kernel, "mfma") != NULL, has_own_loops);
    ASSERT_ATTENDS(&window);
}

/* The output of a lone key is that key, so no tolerance is needed. */
Test(microscaled, one_key_comes_out_exactly_in_every_finite_code) {
    FOR_EACH (attention_shape, shape, FP8_ROWS, FNUZ_ROWS, FP4_ROWS) {
        shape.rows = shape.heads = shape.keys = 1;
        attention_sample sample;
        make_attention_sample(&sample, shape);
        const format_layout layout = layout_of(shape.format);
        uint8_t *row = mirror_host(cache_row(&sample.cache, 0));
        for (int i = 0; i < layout.scales_at; i++) {
            const bool is_nan =
                !layout.has_e2m1 && isnan(decode_number(sample.cache.dtype, i % 256));
            row[i] = is_nan ? 0 : (uint8_t)i;
        }
        for (int i = 0; i < layout.scales; i++)
            row[layout.scales_at + i] =
                (uint8_t)(layout.has_e2m1 ? 1 + 4 * i + i % 2 * 128 : 100 + 3 * i);
        set_index(&sample.keys.slots, 0, 0, 0);
        fill_value(sample.args.q, 0);
        sample.args.sinks = (hipkv_tensor){0};
        FOR_EACH_VARIANT (variant) {
            sample.args.variant = variant;
            ASSERT_ATTENDS(&sample);
            for (int column = 0; column < VALUE_WIDTH; column++)
                if (get_value(&sample.args.out, 0, 0, column) !=
                    cache_value(&sample.cache, 0, column))
                    cr_assert_fail("%s: column %d of format %d", variant, column, shape.format);
        }
        mirror_free_all();
    }
}

Test(microscaled, a_nan_in_a_code_or_a_scale_reaches_the_output) {
    FOR_EACH (attention_shape, shape, FP8_ROWS, FNUZ_ROWS, FP4_ROWS)
        FOR_EACH (bool, is_in_scale, false, true) {
            const format_layout layout = layout_of(shape.format);
            if (layout.has_e2m1 && !is_in_scale)
                continue;
            shape.rows = shape.heads = shape.keys = 1;
            attention_sample sample;
            make_attention_sample(&sample, shape);
            set_index(&sample.keys.slots, 0, 0, 0);
            if (is_in_scale)
                memset(mirror_host(cache_row_scales(&sample.cache, 0) + 9), 0xFF, 1);
            else
                set_cache_code(&sample.cache, 0, 301, NAN);
            sample.args.lse = sample.args.max_logit = (hipkv_tensor){0};
            FOR_EACH_VARIANT (variant) {
                sample.args.variant = variant;
                ASSERT_NONE(add_sparse_mla_workspace(&sample.args, &sample.launch));
                mirror_upload();
                ASSERT_SUCCESS(hipkv_sparse_mla(&sample.args, &sample.launch));
                accept_row(&sample.args.out, 0);
                cr_assert(isnan(get_value(&sample.args.out, 0, 0, 301)), "%s", variant);
            }
            mirror_free_all();
        }
}

Test(microscaled, calls_that_no_codec_reads_are_refused_by_name) {
    MAKE_SAMPLE(fp16, .rows = 1, .heads = 1, .keys = 8, .dtype = HIPKV_FP16,
                .format = HIPKV_FORMAT_DEEPSEEK_V41);
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED,
                   "expected bf16, since keys.cache has the format deepseek_v41",
                   hipkv_sparse_mla(&fp16.args, NULL));
    MAKE_SAMPLE(window, .rows = 1, .heads = 1, .keys = 8, .format = HIPKV_FORMAT_DEEPSEEK_V41);
    MAKE_SAMPLE(scaled, .rows = 1, .heads = 1, .keys = 8, .cache_dtype = HIPKV_FP8_E4M3,
                .nope_dim = 448, .rope_dim = 64);
    window.args.extra_keys = &scaled.keys;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "no fp32 scale", hipkv_sparse_mla(&window.args, NULL));
    MAKE_SAMPLE(glm, .rows = 1, .heads = 1, .keys = 8, .format = HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE);
    window.args.extra_keys = &glm.keys;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "extra_keys.cache has rows of 512 + 0",
                   hipkv_sparse_mla(&window.args, NULL));
}
