#include <math.h>

#include "harness/compress_samples.h"
#include "indexer_check.h"

TestSuite(compress, .fini = mirror_free_all);

enum {
    WIDTH = 512,
    OVERLAP = HIPKV_COMPRESS_OVERLAP,
    ROUND_NORMED = HIPKV_COMPRESS_ROUND_NORMED,
    ROUND_ROTATED = HIPKV_COMPRESS_ROUND_ROTATED
};

#define STEP(sample, ...) next_compress_step(sample, (int64_t[COMPRESS_REQUESTS]){__VA_ARGS__})
#define RUN_STEP(sample, ...) (STEP(sample, __VA_ARGS__), RUN(compress, &(sample)->args))

/* As V4 has it, but for the tokens. */
static compress_shape v4_shape(int ratio, state_kind state, int most_tokens) {
    const int span = ratio == 4 ? 8 : ratio;
    return (compress_shape){.format = HIPKV_FORMAT_DEEPSEEK_V4,
                            .cache_dtype = HIPKV_FP8_E4M3,
                            .ratio = ratio,
                            .flags = ROUND_ROTATED | (ratio == 4 ? OVERLAP : 0),
                            .state = state,
                            .page_size = state == STATE_IN_RINGS ? span + 3 : 4,
                            .most_tokens = most_tokens,
                            .dtype = HIPKV_FP32};
}

Test(compress, overlapping_groups_worked_out_on_paper) {
    compress_sample sample;
    make_compress_sample(&sample, v4_shape(4, STATE_IN_PAGES, 8));
    const hipkv_compress_args *args = STEP(&sample, 8);
    sample.args.norm = NULL;
    fill_value(args->gates, 0);
    fill_value(args->gate_bias, 0);
    for (int i = 0; i < 8 * 2 * WIDTH; i++) {
        const int token = i / (2 * WIDTH), column = i % (2 * WIDTH);
        set_value(&args->values, token, column, 0,
                  column < WIDTH ? 16 * token : token + column % 2);
    }
    /* Position 0 turns nothing, and position 4 a quarter of a circle. */
    for (int column = 0; column < 64; column++) {
        set_value(&sample.rotation.cos_sin, 0, column, 0, column < 32);
        set_value(&sample.rotation.cos_sin, 4, column, 0, column >= 32);
    }
    RUN(compress, args);
    /* (0 + 1 + 2 + 3) / 4; then (0 + 16 + 32 + 48 + 4 + 5 + 6 + 7) / 8, which e4m3 rounds. */
    cr_assert_eq(cache_value(&sample.cache, 0, 0), 1.5);
    cr_assert_eq(cache_value(&sample.cache, 0, 511), 2.5);
    cr_assert_eq(cache_value(&sample.cache, 1, 0), 15);
    cr_assert_eq(cache_element_scale(&sample.cache, 1, 0), 0.0625);
    cr_assert_eq(cache_value(&sample.cache, 1, 510), -15.25);
    cr_assert_eq(cache_value(&sample.cache, 1, 511), 14.75);
    cr_assert_eq(get_value(&args->out, 7, 510, 0), 14.75);
}

static hipkv_compress_args rows_of(hipkv_compress_args args, int64_t first, int64_t count) {
    hipkv_tensor *tensors[] = {&args.values,   &args.gates, &args.positions, &args.state_slots,
                               &args.requests, &args.slots, &args.out};
    for (int i = 0; i < COUNT_OF(tensors); i++)
        if (tensors[i]->data) {
            tensors[i]->data = device_element(tensors[i], first, 0, 0);
            tensors[i]->shape[0] = count;
        }
    return args;
}

/* Real gates round differently in the reference, so it judges one call within a tolerance, and
 * chunks and the general kernel are held to that call's bits. */
static void check_chunks_and_drafts(compress_shape shape) {
    enum { DRAFTS = 3 };
    const int length = shape.most_tokens;
    compress_sample sample;
    make_compress_sample(&sample, shape);
    hipkv_compress_args whole = *STEP(&sample, 0, length);
    whole.cache = NULL;
    whole.rotation = NULL;
    whole.slots = (hipkv_tensor){0};
    fill_normal(whole.values, 1);
    fill_normal(whole.gates, 3);
    whole.gate_bias = shape.ratio > 2 ? fill_normal(whole.gate_bias, 1) : (hipkv_tensor){0};
    hipkv_compress_args chunked = whole, strided = whole, exact = whole;
    chunked.out = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, length + 1, WIDTH);
    strided.out = NEW_TENSOR(HIPKV_FP32, LAYOUT_STRIDED, length + 1, WIDTH);
    exact.out = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, length + 1, WIDTH);
    const size_t row_bytes = (size_t)whole.values.strides[0] * sizeof(float);
    chunked.values.data = mirror_alloc(row_bytes * (size_t)length);
    mirror_upload();
    for (int64_t first = 0, accepted = 0; first < length; first += accepted) {
        const bool has_drafts = first % shape.ratio >= shape.ratio - 6 && first > length / 2;
        const int64_t drawn = has_drafts ? 1 + DRAFTS : 1 + random_below(2 * shape.ratio + 9);
        const int64_t count = drawn < length - first ? drawn : length - first;
        accepted = has_drafts ? 1 + random_below(count) : count;
        hipkv_compress_args step = rows_of(chunked, first, count);
        step.flags |= has_drafts ? HIPKV_COMPRESS_DECODE : 0;
        HIP_MUST(hipMemsetAsync(step.values.data, 0x42, (size_t)count * row_bytes, NULL));
        HIP_MUST(hipMemcpy(step.values.data, device_element(&whole.values, first, 0, 0),
                           (size_t)accepted * row_bytes, hipMemcpyDefault));
        ASSERT_SUCCESS(hipkv_compress(&step, NULL));
    }
    ASSERT_SUCCESS(hipkv_compress(&whole, NULL));
    ASSERT_SUCCESS(hipkv_compress(&strided, NULL));
    reference_compress(&exact, NULL);
    for (int row = shape.ratio - 1; row < length; row += shape.ratio) {
        accept_row(&whole.out, row);
        accept_row(&chunked.out, row);
        accept_row(&strided.out, row);
        for (int d = 0; d < WIDTH; d++) {
            const double got = get_value(&whole.out, row, d, 0);
            if (got != get_value(&chunked.out, row, d, 0) ||
                got != get_value(&strided.out, row, d, 0) ||
                !(distance(got, get_value(&exact.out, row, d, 0)) < 2e-5))
                cr_assert_fail("ratio %d, row %d, element %d is %g", shape.ratio, row, d, got);
        }
    }
}

Test(compress, chunks_and_rejected_drafts_give_the_bits_of_one_call) {
    FOR_EACH (state_kind, state, STATE_IN_PAGES, STATE_IN_RINGS)
        FOR_EACH (int, ratio, 2, 4, 128) {
            check_chunks_and_drafts(v4_shape(ratio, state, ratio == 128 ? 256 : 48));
            mirror_free_all();
        }
}

Test(compress, rows_without_rope_and_those_of_v41) {
    for (hipkv_format format = HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE;
         format <= HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT; format++)
        FOR_EACH (tensor_layout, layout, LAYOUT_DENSE, LAYOUT_MISALIGNED)
            FOR_EACH (state_kind, state, STATE_IN_RINGS, NO_STATE) {
                compress_sample sample;
                make_compress_sample(&sample, (compress_shape){.format = format,
                                                               .cache_dtype = any_e4m3(),
                                                               .ratio = 2,
                                                               .flags = ROUND_NORMED,
                                                               .state = state,
                                                               .page_size = 8,
                                                               .most_tokens = 20,
                                                               .dtype = HIPKV_FP32,
                                                               .layout = layout});
                STEP(&sample, 7, 0, 2);
                ASSERT_AGREES(compress, &sample.args, NULL);
                STEP(&sample, 1, 9, 1);
                ASSERT_AGREES(compress, &sample.args, NULL);
                mirror_free_all();
            }
}

/* Request 0 starts after the two pages that request 1 fills later in the same call. */
Test(compress, a_prefix_hit_reads_what_another_request_saves_in_the_same_call) {
    compress_sample sample;
    make_compress_sample(&sample, v4_shape(4, STATE_IN_PAGES, 12));
    const hipkv_tensor *pages = &sample.state_table.pages;
    for (int column = 0; column < 2; column++)
        set_index(pages, 0, column, get_index(pages, 1, column));
    sample.lengths[0] = 8;
    RUN_STEP(&sample, 4, 8);
    cr_assert_lt(fabs(get_value(&sample.args.out, 3, 0, 0)), 100); /* the sentinel is 3e38 */
}

Test(compress, a_missing_page_is_left_out_of_the_softmax) {
    FOR_EACH (int64_t, page, -1, 1000) {
        compress_sample sample;
        make_compress_sample(&sample, v4_shape(4, STATE_IN_PAGES, 8));
        set_index(&sample.state_table.pages, 0, 0, page);
        sample.lengths[0] = 4;
        const hipkv_launch launch = RUN_STEP(&sample, 4);
        ASSERT_FAULT(&launch, page < 0 ? HIPKV_FAULT_NONE : HIPKV_FAULT_PAGE, page < 0 ? 0 : 3, 0);
    }
}

/* From 512 rows on, a block has several. */
Test(compress, a_long_prefill_shares_blocks_among_rows) {
    FOR_EACH (compress_shape, shape, v4_shape(4, STATE_IN_PAGES, 520),
              v4_shape(4, STATE_IN_RINGS, 520), v4_shape(128, STATE_IN_RINGS, 520)) {
        shape.format = HIPKV_FORMAT_INDEXER;
        compress_sample sample;
        make_compress_sample(&sample, shape);
        RUN_STEP(&sample, 3, 6, 1);
        RUN_STEP(&sample, 513, 255, 2);
        mirror_free_all();
    }
}

/* On Hopper the second launch runs beside the first. From 8,192 rows on, a cluster has 64. */
Test(compress, a_resumed_chunk_agrees_when_its_launches_overlap) {
    const int tokens = has_small_sizes() ? 20 : 8250;
    FOR_EACH (state_kind, state, STATE_IN_PAGES, STATE_IN_RINGS)
        FOR_EACH (int, ratio, 2, 4, 128) {
            compress_sample sample;
            make_compress_sample(&sample, v4_shape(ratio, state, tokens + 127));
            RUN_STEP(&sample, 127, 121, 125);
            RUN_STEP(&sample, tokens, 9, 4);
            mirror_free_all();
        }
}

Test(compress, decode_is_one_launch) {
    compress_sample sample;
    make_compress_sample(&sample, v4_shape(128, STATE_IN_RINGS, 1));
    STEP(&sample, 1, 1, 1);
    sample.args.flags |= HIPKV_COMPRESS_DECODE;
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    ASSERT_SUCCESS(hipkv_compress(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    cr_assert_eq(plan.num_kernels, 1);
    cr_assert_str_eq(plan.kernel, "compress_long");
}

/* The requests end groups at different steps, and two have drafts. */
Test(compress, short_decode_steps_have_a_kernel_of_their_own) {
    FOR_EACH (hipkv_format, format, HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FORMAT_DEEPSEEK_V41,
              HIPKV_FORMAT_INDEXER_SHUFFLED)
        FOR_EACH (int, ratio, 2, 4)
            FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ) {
                compress_shape shape =
                    v4_shape(ratio, one_in(2) ? STATE_IN_PAGES : STATE_IN_RINGS, 16);
                shape.format = format;
                shape.cache_dtype = dtype;
                compress_sample sample;
                make_compress_sample(&sample, shape);
                sample.args.scaling.is_power_of_two = true;
                RUN_STEP(&sample, 0, 6, 1);
                sample.args.flags |= HIPKV_COMPRESS_DECODE;
                for (int step = 0; step < 4; step++)
                    RUN_STEP(&sample, 1, 2, 3);
                hipkv_plan plan = HIPKV_INIT(hipkv_plan);
                ASSERT_SUCCESS(
                    hipkv_compress(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
                cr_assert_str_eq(plan.kernel, "compress_step");
                mirror_free_all();
            }
}

Test(compress, rows_and_states_past_four_gib_are_reached) {
    for (int i = 0; i < 5; i++) {
        compress_sample sample;
        make_compress_sample(&sample, v4_shape(2, STATE_IN_RINGS, 4));
        hipkv_compress_args *args = &sample.args;
        RUN_STEP(&sample, 0, 0, 1);
        STEP(&sample, 0, 0, 3);
        *args = rows_of(*args, 0, 3);
        hipkv_tensor *tensors[] = {&args->values, &args->gates, &args->value_states,
                                   &args->gate_states, &args->out};
        *tensors[i] = spread(*tensors[i]);
        RUN(compress, args);
        mirror_free_all();
    }
}

static compress_shape any_shape(void) {
    compress_shape shape = {
        .format = (hipkv_format)ONE_OF(HIPKV_FORMAT_PLAIN, HIPKV_FORMAT_DEEPSEEK_V4,
                                       HIPKV_FORMAT_INDEXER, HIPKV_FORMAT_INDEXER_SHUFFLED),
        .cache_dtype = any_e4m3()};
    if (shape.format == HIPKV_FORMAT_PLAIN && !one_in(3))
        shape.cache_dtype = one_in(4) ? HIPKV_FP8_E5M2 : any_real_type();
    shape.ratio = (int)ONE_OF(1, 2, 2, 4, 4, 4, 8, 32);
    shape.state = (state_kind)ONE_OF(STATE_IN_PAGES, STATE_IN_PAGES, STATE_IN_RINGS, STATE_IN_RINGS,
                                     NO_STATE);
    shape.flags = (uint32_t)ONE_OF(0, ROUND_NORMED, ROUND_ROTATED, ROUND_NORMED | ROUND_ROTATED);
    if (shape.state != NO_STATE && one_in(2))
        shape.flags |= OVERLAP;
    if (shape.format >= HIPKV_FORMAT_INDEXER && one_in(2))
        shape.flags |= HIPKV_INDEXER_HADAMARD;
    const int span = shape.ratio * (shape.flags & OVERLAP ? 2 : 1);
    shape.page_size = (int)random_below(5) + (shape.state == STATE_IN_RINGS ? span : 1);
    shape.most_tokens = 2 * (shape.ratio + 6);
    shape.dtype = one_in(3) ? any_real_type() : HIPKV_FP32;
    shape.layout = one_in(2) ? any_layout() : LAYOUT_DENSE;
    return shape;
}

/* Garbage that leaves the state whole, so that a later step may read it. */
static void spoil_step(compress_sample *sample) {
    hipkv_compress_args *args = &sample->args;
    const int64_t rows = args->positions.shape[0], last = rows - 1;
    const int64_t slots = cache_slots(&sample->cache);
    set_index(&args->slots, random_below(rows), 0, ONE_OF(-1, slots, INT64_C(1) << 32));
    set_index(&args->positions, last, 0, ONE_OF(-1, INT32_MAX, INT64_C(1) << 32));
    set_index(&args->state_slots, last, 0, ONE_OF(-5, 0, INT32_MAX));
    if (args->requests.data && one_in(2)) {
        set_index(&args->positions, last, 0, sample->shape.ratio - 1);
        set_index(&args->requests, last, 0, ONE_OF(-1, COMPRESS_REQUESTS));
    }
    args->out = optional(args->out);
}

Test(compress, any_steps_agree_with_the_reference) {
    for (int seed = 0; seed < 50; seed++) {
        random_seed(seed);
        compress_sample sample;
        make_compress_sample(&sample, any_shape());
        hipkv_compress_args *args = &sample.args;
        const bool is_key = sample.cache.rope_dim == 0;
        sample.rotation.pairing = one_in(4) ? HIPKV_PAIRING_HALVES : HIPKV_PAIRING_ADJACENT;
        sample.rotation.turns_last = one_in(2);
        sample.rotation.cos_sin.shape[0] -= one_in(4) ? sample.shape.most_tokens / 2 : 0;
        sample.rotation.cos_sin.shape[1] = is_key ? ONE_OF(16, 48, 64) : 64;
        args->rotation = one_in(5) ? NULL : args->rotation;
        args->norm = one_in(5) ? NULL : args->norm;
        args->gate_bias = optional(args->gate_bias);
        args->scaling = sample.cache.format ? any_scaling() : args->scaling;
        args->reserved_slot = random_below(2);
        args->flags |= args->reserved_slot ? HIPKV_WRITE_SKIP_RESERVED : 0;
        for (int step = 0; step < 2; step++) {
            int64_t counts[COMPRESS_REQUESTS];
            for (int request = 0; request < COMPRESS_REQUESTS; request++)
                counts[request] = random_below(sample.shape.most_tokens / 2 + 1);
            /* With pages, no step of these breaks decode's promise. */
            if (step && sample.shape.state == STATE_IN_PAGES && one_in(2))
                args->flags |= HIPKV_COMPRESS_DECODE;
            next_compress_step(&sample, counts);
            spoil_step(&sample);
            args->live_count = step ? any_live_count(args->positions.shape[0]) : NULL;
            RUN(compress, args);
        }
        mirror_free_all();
    }
}

Test(compress, bad_arguments_are_named) {
    compress_sample sample;
    make_compress_sample(&sample, v4_shape(4, STATE_IN_PAGES, 4));
    const hipkv_compress_args good = *STEP(&sample, 4);
    const hipkv_tensor none = {0};
    const hipkv_cache keys = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 4, 1);
    hipkv_cache wide = sample.cache;
    wide.format = HIPKV_FORMAT_DEEPSEEK_V32;
    wide.nope_dim = 512;
#define REFUSED(...) ASSERT_CHANGE_REFUSED(compress, good, __VA_ARGS__)
    REFUSED(bad.ratio = 0, ARGUMENT, "ratio is 0");
    REFUSED(bad.ratio = 3, UNSUPPORTED, "a power of two");
    REFUSED(bad.flags = 0, UNSUPPORTED, "width of 1024; expected 128 or 512 without overlap");
    REFUSED(bad.flags |= HIPKV_INDEXER_HADAMARD, UNSUPPORTED, "an indexer cache");
    REFUSED(bad.gates.dtype = HIPKV_BF16, DTYPE, "gates has");
    REFUSED(bad.gates = none, ARGUMENT, "gates is absent");
    REFUSED(bad.gate_bias.shape[0] = 2, ARGUMENT, "gate_bias");
    REFUSED(bad.state_slots = none, ARGUMENT, "state_slots");
    REFUSED(bad.gate_states.shape[1] = 3, ARGUMENT, "gate_states");
    REFUSED(bad.state_table = NULL, ARGUMENT, "requests is set");
    REFUSED((bad.state_table = NULL, bad.requests = none), ARGUMENT, "[any, 8 or more, 1024]");
    REFUSED(bad.requests = none, ARGUMENT, "5 or more");
    REFUSED(bad.cache = NULL, ARGUMENT, "cache is null");
    REFUSED(bad.cache = &keys, UNSUPPORTED, "expected an MLA format");
    REFUSED(bad.cache = &wide, ARGUMENT, "rows of 576 elements");
    REFUSED(bad.out.shape[1] = 448, ARGUMENT, "out has");
    REFUSED(sample.rotation.cos_sin.shape[1] = 48, UNSUPPORTED, "a multiple of 32");
    REFUSED(sample.rotation.cos_sin.shape[1] = 32, ARGUMENT, "the cache's rope_dim");
    REFUSED(sample.rotation.turns_last = 2, ARGUMENT, "turns_last is 2");
    REFUSED(sample.state_table.world_size = 2, UNSUPPORTED, "world_size");
}
