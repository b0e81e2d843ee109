/* Attention on inputs whose results can be worked out on paper. A flat sample has q = 0 and one
 * constant in each key, so out is the constants' mean and lse the logarithm of their count. */
#include "attention_check.h"
#include "harness/probe.h"

TestSuite(sparse_mla_values, .fini = mirror_free_all);

/* No sinks, every slot padding, and every cache row NaN. */
static void flatten(attention_sample *sample) {
    fill_value(sample->args.q, 0);
    sample->args.sinks = (hipkv_tensor){0};
    memset(mirror_host(sample->keys.slots.data), 0xFF, bytes_of(&sample->keys.slots));
    for (int64_t slot = 0; slot < cache_slots(&sample->cache); slot++)
        set_cache_row(&sample->cache, slot, NAN);
}
#define FLAT_SAMPLE(name, ...)                                                                     \
    MAKE_SAMPLE(name, __VA_ARGS__);                                                                \
    flatten(&(name))

/* Lists a slot in the first query row, and gives the slot its constant. */
static void set_key(const attention_sample *sample, int64_t column, int64_t slot, double value) {
    set_index(&sample->keys.slots, 0, column, slot);
    set_cache_row(&sample->cache, slot, value);
}

/* Runs every variant with and without splits. Row 0 must hold outs[head % period], which are exact
 * in the output's type. */
static void assert_first_row(attention_sample *sample, const double *outs, int period, double lse) {
    hipkv_sparse_mla_args *args = &sample->args;
    FOR_EACH (int, splits, 1, 3, 16)
        FOR_EACH_VARIANT (variant) {
            args->splits = splits;
            args->variant = variant;
            ASSERT_ATTENDS(sample);
            for (int head = 0; head < args->out.shape[1]; head++) {
                int wrong = 0;
                for (int d = 0; d < VALUE_WIDTH; d++)
                    wrong += get_value(&args->out, 0, head, d) != outs[head % period];
                cr_assert_eq(wrong, 0, "%s, %d splits: head %d starts with %g", variant, splits,
                             head, get_value(&args->out, 0, head, 0));
                const double found = get_value(&args->lse, 0, head, 0);
                cr_assert(found == lse || fabs(found - lse) < 1e-4, "lse is %g", found);
            }
        }
}
#define ASSERT_FIRST_ROW(sample, lse, ...)                                                         \
    assert_first_row(sample, (double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__})), lse)

Test(sparse_mla_values, the_unwritten_end_of_a_page_is_not_read) {
    FLAT_SAMPLE(sample, .rows = 1, .heads = 2, .keys = 16, .rope_dim = 64,
                .form = KEYS_WITH_LENGTHS);
    sample.cache.page_size = sample.cache.num_pages = 4;
    for (int i = 0; i < 16; i++)
        set_key(&sample, i, i, i < 13 ? 1 : NAN);
    set_key_count(&sample.keys, 0, 13);
    ASSERT_FIRST_ROW(&sample, log(13), 1);
}

Test(sparse_mla_values, tiles_and_rows_of_padding_leave_no_nan) {
    FLAT_SAMPLE(sample, .rows = 2, .heads = 2, .keys = 129, .rope_dim = 64);
    set_key(&sample, 128, 3, 5);
    ASSERT_FIRST_ROW(&sample, 0, 5);
    cr_assert_eq(get_value(&sample.args.out, 1, 1, 7), 0);
    cr_assert_eq(get_value(&sample.args.lse, 1, 1, 0), -INFINITY);
    cr_assert_eq(get_value(&sample.args.max_logit, 1, 1, 0), -INFINITY);
}

/* Loops leave their pipelines for such runs, and must find the next keys in place afterwards. */
Test(sparse_mla_values, keys_between_long_runs_of_padding_count) {
    FOR_EACH (attention_shape, shape, {.rope_dim = 64}, {.cache_dtype = HIPKV_FP8_E4M3},
              {.format = HIPKV_FORMAT_DEEPSEEK_V32}, {.format = HIPKV_FORMAT_DEEPSEEK_V4},
              {.format = HIPKV_FORMAT_DEEPSEEK_V41}, {.format = HIPKV_FORMAT_DEEPSEEK_V41_FP4},
              {.has_fp8_products = true, .rope_dim = 64}) {
        shape.rows = 1;
        shape.heads = 3;
        shape.keys = 900;
        attention_sample sample;
        make_attention_sample(&sample, shape);
        for (int key = 0; key < shape.keys; key++)
            if (key < 100 || (key >= 130 && key < 195) || (key > 240 && key < 700) || key > 790)
                set_index(&sample.keys.slots, 0, key, -1);
        sample.args.splits = 1;
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
        mirror_free_all();
    }
}

Test(sparse_mla_values, an_empty_row_has_a_positive_lse_on_request) {
    FLAT_SAMPLE(sample, .rows = 2, .heads = 2, .keys = 129);
    sample.args.flags = HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE;
    set_key(&sample, 128, 3, 5);
    ASSERT_FIRST_ROW(&sample, 0, 5);
    cr_assert_eq(get_value(&sample.args.lse, 1, 1, 0), INFINITY);
    cr_assert_eq(get_value(&sample.args.max_logit, 1, 1, 0), -INFINITY);
}

Test(sparse_mla_values, more_splits_than_keys) {
    FOR_EACH (int, width, 1, 1024) {
        FLAT_SAMPLE(sample, .rows = 1, .heads = 1, .keys = width, .form = KEYS_WITH_LENGTHS);
        set_key(&sample, 0, 2, 7);
        set_key_count(&sample.keys, 0, 1);
        ASSERT_FIRST_ROW(&sample, 0, 7);
    }
}

Test(sparse_mla_values, lse_is_natural_and_a_repeated_slot_counts_again) {
    FLAT_SAMPLE(sample, .rows = 1, .heads = 1, .keys = 8, .rope_dim = 64);
    for (int i = 0; i < 8; i++)
        set_key(&sample, i, i % 4 == 0, i % 4 == 0 ? 9 : 1);
    ASSERT_FIRST_ROW(&sample, 2.0794, 3);
}

/* Six tokens in pools of four: the unfinished pool stands past the whole budget. */
Test(sparse_mla_values, a_tail_in_a_far_column_counts) {
    const int budget = has_small_sizes() ? 256 : 2048;
    FLAT_SAMPLE(sample, .rows = 1, .heads = 1, .keys = budget + 128);
    for (int token = 0; token < 6; token++)
        set_key(&sample, token < 4 ? token : budget + token - 4, token, token == 5 ? 6 : 0);
    ASSERT_FIRST_ROW(&sample, log(6), 1);
}

/* One key leads by `lead` and holds `hot`; the rest hold 1. Their weights are subnormal in fp16,
 * which gfx90a's matrix instruction takes for zero. */
Test(sparse_mla_values, faint_keys_keep_their_weight_in_fp16) {
    enum { KEYS = 2048 };
    FLAT_SAMPLE(sample, .rows = 1, .heads = 1, .keys = KEYS, .rope_dim = 64, .dtype = HIPKV_FP16);
    sample.args.softmax_scale = 1;
    for (int key = 0; key < KEYS; key++)
        set_key(&sample, key, key > 0, 1);
    set_value(&sample.args.q, 0, 0, VALUE_WIDTH, 1);
    FOR_EACH (int, lead, 10, 13, 16)
        FOR_EACH (int, hot, 1, -1) {
            set_cache_row(&sample.cache, 0, hot);
            write_number(HIPKV_FP16, mirror_host(cache_element(&sample.cache, 0, VALUE_WIDTH)),
                         1 + lead);
            const double faint = (KEYS - 1) * exp(-lead), expected = (hot + faint) / (1 + faint);
            FOR_EACH (int, splits, 1, 8)
                FOR_EACH_VARIANT (variant) {
                    sample.args.splits = splits;
                    sample.args.variant = variant;
                    ASSERT_ATTENDS(&sample);
                    cr_assert_float_eq(get_value(&sample.args.out, 0, 0, 0), expected, 1e-3,
                                       "%s, %d splits, a lead of %d", variant, splits, lead);
                }
        }
}

/* Adding 8 to such scores rounds, and must not let a weight pass fp16's largest number. */
Test(sparse_mla_values, huge_scores_leave_fp16_weights_finite) {
    FLAT_SAMPLE(sample, .rows = 1, .heads = 1, .keys = 129, .rope_dim = 64, .dtype = HIPKV_FP16);
    set_value(&sample.args.q, 0, 0, VALUE_WIDTH, 2048);
    set_value(&sample.args.q, 0, 0, VALUE_WIDTH + 1, 1);
    sample.args.lse = sample.args.max_logit = (hipkv_tensor){0};
    sample.args.splits = 1;
    FOR_EACH (int, power, 0, 4, 5, 6) {
        sample.args.softmax_scale = (float)ldexp(M_LN2, power);
        for (int key = 0; key < 2; key++) {
            set_key(&sample, 128 * key, key, 3);
            void *rope = mirror_host(cache_element(&sample.cache, key, VALUE_WIDTH));
            write_number(HIPKV_FP16, rope, 2048);
            write_number(HIPKV_FP16, (uint16_t *)rope + 1, 0.5 + key / 2.0);
        }
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    }
}

Test(sparse_mla_values, sinks_enter_the_denominator_once_and_unscaled) {
    const double sinks[] = {0, M_LN2, -INFINITY, INFINITY, -1e30, 1e30};
    FLAT_SAMPLE(sample, .rows = 1, .heads = 12, .keys = 130, .rope_dim = 64);
    set_key(&sample, 0, 0, 2);
    set_key(&sample, 129, 1, 4);
    sample.args.sinks = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 12);
    for (int head = 0; head < 12; head++)
        set_value(&sample.args.sinks, head, 0, 0, sinks[head % COUNT_OF(sinks)]);
    ASSERT_FIRST_ROW(&sample, M_LN2, 2, 1.5, 3, 0, 3, 0);
}

Test(sparse_mla_values, a_row_with_only_a_sink_is_zero) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16) {
        FLAT_SAMPLE(sample, .rows = 1, .heads = 64, .keys = 4, .rope_dim = 64, .dtype = dtype);
        sample.args.sinks = fill_value(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 64), 1.5);
        set_value(&sample.args.sinks, 1, 0, 0, -INFINITY);
        set_value(&sample.args.sinks, 2, 0, 0, INFINITY);
        ASSERT_FIRST_ROW(&sample, -INFINITY, 0);
    }
}

/* The call that vLLM's test of padded sinks makes, with no padding of heads. */
Test(sparse_mla_values, a_ragged_batch_with_no_slots_at_all) {
    FOR_EACH (int, heads, 8, 12) {
        MAKE_SAMPLE(sample, .rows = 2, .heads = heads, .keys = 0, .form = KEYS_RAGGED);
        sample.keys.slots.data = NULL;
        for (int head = 0; head < heads; head++)
            set_value(&sample.args.sinks, head, 0, 0, head);
        ASSERT_FIRST_ROW(&sample, -INFINITY, 0);
    }
}

Test(sparse_mla_values, the_encoding_belongs_to_the_cache) {
    FLAT_SAMPLE(ocp, .rows = 1, .heads = 1, .keys = 1, .cache_dtype = HIPKV_FP8_E4M3);
    FLAT_SAMPLE(fnuz, .rows = 1, .heads = 1, .keys = 1, .cache_dtype = HIPKV_FP8_E4M3_FNUZ);
    FOR_EACH (attention_sample *, sample, &ocp, &fnuz) {
        sample->cache.scale = NULL;
        set_index(&sample->keys.slots, 0, 0, 1);
        memset(mirror_host(sample->cache.data), 0x38, cache_bytes(&sample->cache));
    }
    ASSERT_FIRST_ROW(&ocp, 0, 1);
    ASSERT_FIRST_ROW(&fnuz, 0, 0.5);
    ocp.args.extra_keys = &fnuz.keys;
    ASSERT_FIRST_ROW(&ocp, M_LN2, 0.75);
}

/* gfx90a's matrix instruction takes a subnormal fp16 operand for zero, as the manual says. */
static double as_operand(const hipkv_sparse_mla_args *args, double value) {
    const bool flushes =
        strcmp(current_device().architecture, "gfx90a") == 0 && !strstr(args->variant, "plain");
    return flushes && fabs(value) < 0x1p-14 ? 0 : value;
}

/* The key is the cache's last row, and the guard after it is NaN in two of the encodings. */
Test(sparse_mla_values, one_key_comes_out_exactly_in_every_finite_fp8_code) {
    FOR_EACH (hipkv_dtype, encoding, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2)
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16) {
            FLAT_SAMPLE(sample, .rows = 1, .heads = 1, .keys = 1, .dtype = dtype,
                        .cache_dtype = encoding);
            sample.cache.scale = NULL;
            const int64_t last = cache_slots(&sample.cache) - 1;
            set_index(&sample.keys.slots, 0, 0, last);
            uint8_t *codes = mirror_host(cache_row(&sample.cache, last));
            for (int d = 0; d < VALUE_WIDTH; d++) {
                const uint8_t code = (uint8_t)(d + d / 256);
                codes[d] = isfinite(decode_number(encoding, code)) ? code : 0;
            }
            FOR_EACH_VARIANT (variant) {
                sample.args.variant = variant;
                ASSERT_ATTENDS(&sample);
                for (int d = 0; d < VALUE_WIDTH; d++)
                    if (get_value(&sample.args.out, 0, 0, d) !=
                        as_operand(&sample.args, decode_number(encoding, codes[d])))
                        cr_assert_fail("%s: code 0x%02x of %s", variant, codes[d],
                                       hipkv_dtype_name(encoding));
            }
            mirror_free_all();
        }
}

/* A chip's conversion may take the other encoding's NaN for a number. */
Test(sparse_mla_values, one_nan_code_spoils_the_row_in_every_encoding) {
    FOR_EACH (hipkv_dtype, encoding, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2)
        FOR_EACH (int, column, 0, 309, 574) {
            MAKE_SAMPLE(sample, .rows = 1, .heads = 1, .keys = 3, .cache_dtype = encoding,
                        .rope_dim = 64);
            uint8_t *codes =
                mirror_host(cache_row(&sample.cache, get_index(&sample.keys.slots, 0, 1)));
            codes[column] = encoding == HIPKV_FP8_E4M3_FNUZ ? 0x80 : column % 2 ? 0xFF : 0x7F;
            FOR_EACH_VARIANT (variant) {
                sample.args.variant = variant;
                run_attention(&sample.args, &sample.launch);
                row_digest(&sample.args, 0);
                cr_assert(isnan(get_value(&sample.args.out, 0, 0, 77)), "%s: column %d of %s",
                          variant, column, hipkv_dtype_name(encoding));
            }
            mirror_free_all();
        }
}

/* Key j scores offset + slope * j, so the running maximum moves in every tile, or never, and a
 * loop that puts off rescaling meets steps of every size. Each head has its own slope. */
Test(sparse_mla_values, scores_that_climb_or_fall_far_from_zero) {
    enum { KEYS = 200 };
    const double slopes[] = {0x1p-6, 0x1p-4, 0x1p-3, 0.25, 0.5, 2, 32, -0x1p-4, -0.5, -32};
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16) {
        FLAT_SAMPLE(sample, .rows = 3, .heads = COUNT_OF(slopes), .keys = KEYS, .rope_dim = 64,
                    .dtype = dtype);
        sample.args.softmax_scale = 1;
        for (int j = 0; j < KEYS; j++) {
            fill_cache_row(&sample.cache, j);
            write_number(dtype, mirror_host(cache_element(&sample.cache, j, 512)), j);
            write_number(dtype, mirror_host(cache_element(&sample.cache, j, 513)), 1);
            for (int row = 0; row < 3; row++)
                set_index(&sample.keys.slots, row, j, j);
        }
        for (int row = 0; row < 3; row++)
            for (int head = 0; head < COUNT_OF(slopes); head++) {
                set_value(&sample.args.q, row, head, 512, slopes[head]);
                set_value(&sample.args.q, row, head, 513, 1024 * (row - 1));
            }
        sample.args.splits = dtype == HIPKV_BF16 ? 2 : 1;
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    }
}

Test(sparse_mla_values, nan_stays_in_its_own_row_or_head) {
    enum { HEADS = 5, SPOILED_HEAD = 2 };
    MAKE_SAMPLE(sample, .rows = 2, .heads = HEADS, .keys = 70, .rope_dim = 64);
    hipkv_sparse_mla_args *args = &sample.args;
    set_index(&sample.keys.slots, 0, 69, 1); /* a row of NaN */
    set_value(&args->q, 1, SPOILED_HEAD, 100, NAN);
    head_result expected[HEADS];
    reference_sparse_mla_row(args, NULL, 1, expected);
    FOR_EACH (int, splits, 1, 2)
        FOR_EACH_VARIANT (variant) {
            args->variant = variant;
            args->splits = splits;
            run_attention(args, &sample.launch);
            mirror_download(args->out.data, bytes_of(&args->out));
            for (int head = 0; head < HEADS; head++) {
                int wrong = 0;
                for (int d = 0; d < VALUE_WIDTH; d++)
                    wrong +=
                        !(fabs(get_value(&args->out, 1, head, d) - expected[head].out[d]) < 0.01);
                cr_assert(wrong == 0 || head == SPOILED_HEAD, "%s: head %d", variant, head);
            }
        }
}
