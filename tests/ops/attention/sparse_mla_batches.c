/* How attention schedules whole batches: splits, balancing, graphs and repeatability. */
#include <stdlib.h>

#include "attention_check.h"
#include "harness/graph.h"
#include "harness/probe.h"
#include "ops/attention/tuning.h"

TestSuite(sparse_mla_batches, .fini = mirror_free_all);

#define LONGEST (has_small_sizes() ? 531 : 2051)

static void *copy_of(const hipkv_tensor *tensor) {
    void *copy = must_calloc(bytes_of(tensor), 1);
    HIP_MUST(hipMemcpy(copy, tensor->data, bytes_of(tensor), hipMemcpyDefault));
    return copy;
}

/* Holds every head of a bf16 batch against an earlier result. That has its own rounding, so where
 * the two disagree, the reference decides. */
static void assert_near(const hipkv_sparse_mla_args *args, const uint16_t *out, const float *lse) {
    static float values[1 << 16];
    for (uint32_t bits = 0; bits < 1 << 16; bits++)
        values[bits] = (float)decode_number(HIPKV_BF16, bits);
    uint16_t *found = copy_of(&args->out);
    float *found_lse = copy_of(&args->lse);
    const int64_t rows = args->out.shape[0], heads = args->out.shape[1], width = args->out.shape[2];
    for (int64_t head = 0; head < rows * heads; head++) {
        float error = 0, norm = 0;
        for (int64_t i = head * width; i < (head + 1) * width; i++) {
            const float expected = values[out[i]], apart = values[found[i]] - expected;
            error += apart * apart;
            norm += expected * expected;
        }
        const bool has_same_lse =
            found_lse[head] == lse[head] ||
            fabsf(found_lse[head] - lse[head]) < STATISTIC_TOLERANCE * fmaxf(1, fabsf(lse[head]));
        if (!(sqrtf(error) <= ATTENTION_TOLERANCE * sqrtf(norm)) || !has_same_lse)
            assert_row_attended(args, head / heads);
    }
    free(found);
    free(found_lse);
}

/* The reference is too slow for every row of a large batch. So it checks the ends of the simplest
 * schedule, unsplit and plain, and that checks every row of every variant. */
static void check_batch(attention_sample *sample, int splits) {
    hipkv_sparse_mla_args *args = &sample->args;
    args->variant = "sparse_mla_plain";
    args->splits = 1;
    run_attention(args, &sample->launch);
    assert_row_attended(args, 0);
    assert_row_attended(args, args->out.shape[0] - 1);
    uint16_t *out = copy_of(&args->out);
    float *lse = copy_of(&args->lse);
    args->splits = splits;
    FOR_EACH_VARIANT (variant) {
        args->variant = variant;
        if (!has_own_kernel(args))
            continue;
        run_attention(args, &sample->launch);
        assert_near(args, out, lse);
    }
    ASSERT_NONE(mirror_difference());
    free(out);
    free(lse);
    mirror_free_all();
}

typedef enum { ANY_LENGTH, FEW_LONG, LAST_LONG, ALL_EMPTY } length_mix;

static void check_mix(attention_shape shape, length_mix mix) {
    attention_sample sample;
    generate_attention_sample(&sample, shape);
    for (int row = 0; row < shape.rows; row++) {
        const bool is_long = mix == FEW_LONG ? row % 16 == 1 : row == shape.rows - 1;
        set_key_count(&sample.keys, row,
                      mix == ANY_LENGTH  ? 1 + random_below(shape.keys)
                      : mix == ALL_EMPTY ? 0
                      : is_long          ? shape.keys
                                         : random_below(4));
    }
    check_batch(&sample, 0);
}

/* From fewer rows than the device has compute units to many more. */
Test(sparse_mla_batches, uneven_batches) {
    FOR_EACH (int, rows, 3, has_small_sizes() ? 20 : 40, 131, 600)
        for (length_mix mix = 0; mix <= ALL_EMPTY; mix++) {
            const bool is_quick = rows == 3 || (rows == 20 && mix != ANY_LENGTH);
            if (is_quick || !has_small_sizes())
                check_mix((attention_shape){.rows = rows,
                                            .heads = 2,
                                            .keys = LONGEST,
                                            .form = mix % 2 ? KEYS_RAGGED : KEYS_WITH_LENGTHS},
                          mix);
        }
}

Test(sparse_mla_batches, uneven_batches_of_many_heads_or_many_rows) {
    check_mix((attention_shape){.rows = has_small_sizes() ? 3 : 37,
                                .heads = has_small_sizes() ? 33 : 128,
                                .keys = LONGEST,
                                .format = HIPKV_FORMAT_DEEPSEEK_V32,
                                .form = KEYS_WITH_LENGTHS},
              has_small_sizes() ? LAST_LONG : ANY_LENGTH);
    FOR_EACH (int, rows, has_small_sizes() ? 70 : 4096, 4099)
        if (rows < 4096 || !has_small_sizes())
            check_mix(
                (attention_shape){
                    .rows = rows, .heads = 1, .keys = LONGEST / 2, .form = KEYS_RAGGED},
                FEW_LONG);
}

static bool stands_in_a_line(int rows, int keys) {
    attention_sample sample;
    generate_attention_sample(
        &sample,
        (attention_shape){.rows = rows, .heads = 16, .keys = keys, .form = KEYS_WITH_LENGTHS});
    hk_attention_trace trace;
    hipkv_private_trace_attention(&trace);
    ASSERT_SUCCESS(
        hipkv_sparse_mla(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &HIPKV_INIT(hipkv_plan))));
    hipkv_private_trace_attention(NULL);
    return trace.choice.shares > 0;
}

Test(sparse_mla_batches, only_a_batch_that_can_gain_stands_in_a_line) {
    const int units = current_device().compute_units;
    cr_assert_not(stands_in_a_line(2, 32 * units));
    cr_assert(stands_in_a_line(units, 2048));
}

/* Around these sizes the planner turns to clusters, an overflow or a line. */
Test(sparse_mla_batches, even_batches_that_just_fill_or_overflow_the_device) {
    const int units = current_device().compute_units;
    FOR_EACH (attention_shape, shape, {.heads = 2, .nope_dim = 256}, {.heads = 16, .rope_dim = 64},
              {.heads = 128, .rope_dim = 64}, {.heads = 24, .format = HIPKV_FORMAT_DEEPSEEK_V32},
              {.heads = 64, .format = HIPKV_FORMAT_DEEPSEEK_V32},
              {.heads = 64, .format = HIPKV_FORMAT_DEEPSEEK_V4})
        FOR_EACH (int, rows, units + 1, 1, 7, units / 8 - 1, units / 4, units / 4 + 1,
                  units / 2 + 1) {
            if (has_small_sizes() && (shape.heads > 2 || rows < units))
                continue;
            shape.rows = rows;
            shape.keys = has_small_sizes() ? 200 : 2000;
            attention_sample sample;
            generate_attention_sample(&sample, shape);
            run_attention(&sample.args, &sample.launch);
            FOR_EACH (int, row, 0, (rows - 1) * 9 / 10, rows - 1)
                assert_row_attended(&sample.args, row);
            mirror_free_all();
        }
}

/* Blocks follow one another on a compute unit, and the last rows overflow. */
Test(sparse_mla_batches, even_batches_of_several_rounds) {
    FOR_EACH (attention_shape, shape, {.heads = 8, .keys = 50, .nope_dim = 256},
              {.heads = 72, .keys = 600, .rope_dim = 64},
              {.heads = 64, .keys = 450, .format = HIPKV_FORMAT_DEEPSEEK_V32},
              {.heads = 64, .keys = 450, .format = HIPKV_FORMAT_DEEPSEEK_V4}) {
        shape.rows = 3 * current_device().compute_units + 2;
        for (int splits = 0; splits <= 2 && (shape.heads == 8 || !has_small_sizes()); splits += 2) {
            attention_sample sample;
            generate_attention_sample(&sample, shape);
            check_batch(&sample, splits);
        }
    }
}

/* Enough rows that blocks share compute units and follow one another on them. */
Test(sparse_mla_batches, prefill_at_production_shapes) {
    FOR_EACH (attention_shape, shape, {.heads = 16}, {.heads = 64, .rope_dim = 64}) {
        shape.rows = has_small_sizes() ? 2 : 300;
        shape.keys = has_small_sizes() ? 64 : 2048;
        attention_sample sample;
        generate_attention_sample(&sample, shape);
        check_batch(&sample, 0);
    }
}

/* Room for all their partial results would take more than 64 MB. */
Test(sparse_mla_batches, forced_splits_of_many_rows) {
    GENERATE_SAMPLE(sample, .rows = has_small_sizes() ? 4 : 40, .heads = 128, .keys = 4096,
                    .form = KEYS_WITH_LENGTHS);
    for (int row = 0; row < sample.args.out.shape[0]; row++)
        set_key_count(&sample.keys, row, has_small_sizes() ? row : 100 * row);
    check_batch(&sample, 64);
}

Test(sparse_mla_batches, more_rows_than_a_grid_dimension) {
    setenv("HIPKV_EMULATOR_MAX_BLOCKS", "5", true);
    const int limit = has_small_sizes() ? 5 : 65536;
    FOR_EACH (int, rows, limit - 1, limit, limit + 1) {
        GENERATE_SAMPLE(sample, .rows = rows, .heads = 1, .keys = rows == limit ? 70 : 1);
        check_batch(&sample, rows == limit ? 2 : 0);
    }
}

Test(sparse_mla_batches, each_count_of_splits_repeats_its_bits_on_one_workspace) {
    const int splits[] = {1, 8, 16, 32, 0};
    GENERATE_SAMPLE(sample, .rows = 1, .heads = has_small_sizes() ? 2 : 16,
                    .keys = has_small_sizes() ? 1024 : 2048, .rope_dim = 64);
    FOR_EACH_VARIANT (variant) {
        uint64_t digests[COUNT_OF(splits)];
        sample.args.variant = variant;
        for (int round = 0; round < (has_small_sizes() ? 2 : 100); round++)
            for (int i = 0; i < COUNT_OF(splits); i++) {
                sample.args.splits = splits[i];
                run_attention(&sample.args, &sample.launch);
                if (round == 0) {
                    assert_row_attended(&sample.args, 0);
                    digests[i] = row_digest(&sample.args, 0);
                }
                cr_assert_eq(row_digest(&sample.args, 0), digests[i], "%s, %d splits", variant,
                             splits[i]);
            }
    }
}

#define LARGEST_BATCH (has_small_sizes() ? 12 : 4096)
#define WATCHED_ROW (LARGEST_BATCH - 1)

/* Alone and dense, as decode passes a row; then first and last in ragged batches, as prefill does.
 */
static void assert_invariant(attention_sample *sample) {
    attention_slice slice;
    const hipkv_tensor *indptr = &sample->keys.indptr;
    const int64_t start = get_index(indptr, WATCHED_ROW, 0);
    slice_attention(&slice, &sample->args, WATCHED_ROW, 1);
    slice.keys.indptr = (hipkv_tensor){0};
    slice.keys.slots =
        hipkv_tensor_2d(device_element(&sample->keys.slots, start, 0, 0), HIPKV_INT32, 1,
                        get_index(indptr, WATCHED_ROW + 1, 0) - start);
    run_attention(&slice.args, &sample->launch);
    assert_row_attended(&slice.args, 0);
    const uint64_t alone = row_digest(&slice.args, 0);

    FOR_EACH (int, rows, 7, 256, LARGEST_BATCH)
        FOR_EACH (int, place, 0, rows - 1) {
            if (rows > LARGEST_BATCH || (has_small_sizes() && (rows == 7) != (place == 0)))
                continue;
            run_attention(slice_attention(&slice, &sample->args, WATCHED_ROW - place, rows),
                          &sample->launch);
            cr_assert_eq(row_digest(&slice.args, place), alone, "%s, %d heads: row %d of %d",
                         variant_of(&slice.args), (int)slice.args.out.shape[1], place, rows);
        }
}

Test(sparse_mla_batches, an_invariant_row_has_the_same_bits_in_any_batch) {
    FOR_EACH (attention_shape, shape, {.heads = 2, .keys = LONGEST},
              {.heads = has_small_sizes() ? 33 : 128,
               .keys = LONGEST / 3,
               .format = HIPKV_FORMAT_DEEPSEEK_V32}) {
        shape.rows = 2 * LARGEST_BATCH - 1;
        shape.form = KEYS_RAGGED;
        attention_sample sample;
        generate_attention_sample(&sample, shape);
        sample.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
        for (int row = 0; row < shape.rows; row++)
            set_key_count(&sample.keys, row,
                          row == WATCHED_ROW ? shape.keys
                                             : random_below(has_small_sizes() ? 3 : shape.keys));
        assert_invariant(&sample);
        FOR_EACH_VARIANT (variant) {
            sample.args.variant = variant;
            if (shape.heads == 2)
                assert_invariant(&sample);
        }
        mirror_free_all();
    }
}

/* The capture holds the process's first launch. Replays then see other lengths and live rows. */
Test(sparse_mla_batches, a_graph_follows_lengths_and_live_rows_on_the_device) {
    enum { ROWS = 8 };
    const int width = has_small_sizes() ? 300 : 2048;
    MAKE_SAMPLE(sample, .rows = ROWS, .heads = 2, .keys = width);
    hipkv_sparse_mla_args *args = &sample.args;
    sample.keys.lengths = NEW_INDICES(HIPKV_INT32, 3, 3, 3, 3, 3, 3, 3, 3);
    args->live_count = new_count(ROWS);
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    sample.launch.stream = stream;
    FOR_EACH_VARIANT (variant) {
        args->variant = variant;
        ASSERT_NONE(add_sparse_mla_workspace(args, &sample.launch));
        begin_capture(stream);
        ASSERT_SUCCESS(hipkv_sparse_mla(args, &sample.launch));
        hipGraphExec_t replay = end_capture(stream);
        FOR_EACH (int, live, 3, -1, ROWS + 1) {
            *(int32_t *)mirror_host(args->live_count) = live;
            set_key_count(&sample.keys, 1, live == 3 ? width : 3);
            fill_value(args->out, NAN);
            mirror_upload();
            HIP_MUST(hipGraphLaunch(replay, stream));
            ASSERT_NONE(sparse_mla_difference(args, &sample.launch));
            for (int row = 0; row < ROWS; row++)
                cr_assert_eq(get_value(&args->out, row, 1, 0) == 0, row >= live);
            const uint64_t replayed = row_digest(args, 1);
            run_attention(args, &sample.launch);
            cr_assert_eq(row_digest(args, 1), replayed);
        }
        HIP_MUST(hipGraphExecDestroy(replay));
    }
    HIP_MUST(hipStreamDestroy(stream));
}

/* Each call's out is the next one's q, and all share one workspace. */
Test(sparse_mla_batches, pdl_changes_no_bit_of_a_chain_of_calls) {
    const int rows = has_small_sizes() ? 1 : 24, calls = has_small_sizes() ? 2 : 6;
    GENERATE_SAMPLE(sample, .rows = rows * calls, .heads = 16,
                    .keys = has_small_sizes() ? 70 : 2048, .form = KEYS_WITH_LENGTHS,
                    .score_deviation = 8);
    ASSERT_NONE(add_sparse_mla_workspace(&sample.args, &sample.launch));
    mirror_upload();
    FOR_EACH (int, splits, 0, 1, 32)
        FOR_EACH_VARIANT (variant) {
            uint64_t digests[2] = {0};
            sample.args.splits = splits;
            sample.args.variant = variant;
            for (int pdl = 0; pdl < 2; pdl++) {
                sample.launch.flags = pdl ? HIPKV_LAUNCH_PDL : 0;
                HIP_MUST(
                    hipMemsetAsync(sample.args.out.data, 0xFF, bytes_of(&sample.args.out), NULL));
                attention_slice slice = {.args.out = sample.args.q};
                for (int64_t call = 0; call < calls; call++) {
                    void *q = slice.args.out.data;
                    slice_attention(&slice, &sample.args, call * rows, rows)->q.data = q;
                    ASSERT_SUCCESS(hipkv_sparse_mla(&slice.args, &sample.launch));
                }
                for (int row = 0; row < rows; row++)
                    digests[pdl] += row_digest(&slice.args, row);
                cr_assert(isfinite(get_value(&slice.args.out, rows - 1, 0, 0)));
            }
            cr_assert_eq(digests[0], digests[1], "%s, %d splits", variant, splits);
        }
}
