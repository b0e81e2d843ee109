#include <math.h>

#include "indexer_check.h"

TestSuite(kpool, .fini = mirror_free_all);

static hipkv_tensor new_run(int64_t first, int64_t count, int64_t step) {
    const hipkv_tensor run = BLANK_INTS(count);
    for (int64_t i = 0; i < count; i++)
        set_index(&run, i, 0, first + i * step);
    return run;
}

static hipkv_tensor some_rows(hipkv_tensor tensor, int64_t first, int64_t count) {
    tensor.data = device_element(&tensor, first, 0, 0);
    tensor.shape[0] = count;
    return tensor;
}

/* One request's first tokens, in pools of four. */
typedef struct prompt {
    hipkv_cache cache;
    hipkv_block_table table;
    hipkv_kpool_set_args args;
} prompt;

static void make_prompt(prompt *p, int64_t length, int64_t ring_size) {
    p->cache = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 4, 8);
    p->table = new_shuffled_table(4, 2, 4);
    p->args = new_kpool_set(&p->cache, &p->table, HIPKV_BF16, LAYOUT_DENSE, new_run(1, length, 0),
                            new_run(0, length, 1), 4, ring_size);
}

Test(kpool, a_pool_worked_out_on_paper) {
    FOR_EACH_E4M3 (dtype) {
        prompt p;
        make_prompt(&p, 4, 4);
        p.cache.dtype = dtype;
        fill_value(p.args.keys, 0);
        fill_value(p.args.gates, 1);
        fill_value(p.args.gate_bias, 0);
        /* Weights of 1/8, 1/8, 1/4 and 1/2 give 165, and the rotation 14.5625 everywhere. */
        for (int i = 0; i < 4; i++) {
            set_value(&p.args.keys, i, 0, 0, (double[]){8, 32, 128, 256}[i]);
            set_value(&p.args.gate_bias, i, 0, 0, log((double[]){1, 1, 2, 4}[i]));
        }
        RUN(kpool_set, &p.args);
        const int64_t slot = table_slot(&p.table, 1, 0, NULL, 0, 0);
        /* A divisor of 224 would give 1/8. */
        cr_assert_eq(cache_element_scale(&p.cache, slot, 0), 0.0625);
        for (int d = 0; d < DIM; d++)
            cr_assert_eq(cache_value(&p.cache, slot, d), 15);
    }
}

/* Real gates round differently in the reference, so chunks are held to the bits of one call. */
Test(kpool, chunks_and_rejected_drafts_give_the_bits_of_one_call) {
    enum { LENGTH = 64, DRAFTS = 4 };
    prompt p;
    make_prompt(&p, LENGTH, 4 + DRAFTS);
    fill_normal(p.args.keys, 1);
    fill_normal(p.args.gates, 3);
    fill_normal(p.args.gate_bias, 1);
    hipkv_cache whole = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 4, 8);
    hipkv_kpool_set_args args = p.args;
    args.cache = &whole;
    mirror_upload();
    ASSERT_SUCCESS(hipkv_kpool_set(&args, NULL));
    mirror_download(whole.data, cache_bytes(&whole));
    reference_kpool_set(&p.args, NULL);
    double error = 0, norm = 0;
    for (int i = 0; i < LENGTH / 4 * DIM; i++) {
        const int64_t slot = table_slot(&p.table, 1, i / DIM, NULL, 0, 0);
        error += pow(cache_value(&whole, slot, i % DIM) - cache_value(&p.cache, slot, i % DIM), 2);
        norm += pow(cache_value(&p.cache, slot, i % DIM), 2);
    }
    cr_assert_lt(sqrt(error / norm), 5e-3);

    for (int repeat = 0; repeat < 10; repeat++) {
        const hipkv_cache chunked = new_indexer_cache(HIPKV_FORMAT_INDEXER, HIPKV_FP8_E4M3, 4, 8);
        args.cache = &chunked;
        args.keys = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, LENGTH, DIM);
        for (int64_t first = 0, accepted = 0; first < LENGTH; first += accepted) {
            const bool has_drafts = first > 20;
            const int64_t drawn = has_drafts ? 1 + DRAFTS : 1 + random_below(13);
            const int64_t count = drawn < LENGTH - first ? drawn : LENGTH - first;
            accepted = has_drafts ? 1 + random_below(count) : count;
            HIP_MUST(hipMemsetAsync(args.keys.data, 0x42, sizeof(uint16_t[LENGTH][DIM]), NULL));
            HIP_MUST(hipMemcpy(args.keys.data, device_element(&p.args.keys, first, 0, 0),
                               (size_t)accepted * DIM * 2, hipMemcpyDefault));
            args.gates = some_rows(p.args.gates, first, count);
            args.positions = some_rows(p.args.positions, first, count);
            args.requests.shape[0] = count;
            ASSERT_SUCCESS(hipkv_kpool_set(&args, NULL));
        }
        mirror_download(chunked.data, cache_bytes(&chunked));
        for (int i = 0; i < LENGTH / 4 * DIM; i++) {
            const int64_t slot = table_slot(&p.table, 1, i / DIM, NULL, 0, 0);
            cr_assert_eq(cache_value(&chunked, slot, i % DIM), cache_value(&whole, slot, i % DIM));
        }
    }
}

/* Two decoding requests swap their rows of the batch in every step, and keep their states. */
Test(kpool, rings_follow_their_states_through_a_reordered_batch) {
    prompt p;
    make_prompt(&p, 2, 4);
    p.args.requests = (hipkv_tensor){0};
    fill_value(p.args.gates, 0);
    fill_value(p.args.gate_bias, 0);
    fill_value(p.args.keys, 0);
    for (int step = 0; step < 4; step++) {
        p.table = TABLE(4, 2, step % 2, 1 - step % 2);
        p.args.states = INTS(step % 2, 1 - step % 2);
        p.args.positions = INTS(step, step);
        for (int row = 0; row < 2; row++)
            set_value(&p.args.keys, row, 0, 0, (row + step) % 2 ? -16 * step : 64);
        RUN(kpool_set, &p.args);
    }
    cr_assert_eq(cache_value(&p.cache, 0, 0), 5.5); /* 64 / 128^0.5, in e4m3 */
    cr_assert_eq(cache_value(&p.cache, 4, 0), -2);  /* -24 / 128^0.5 */
}

Test(kpool, a_ring_in_a_padded_page_touches_only_its_payload) {
    enum { PAGE_BYTES = 38016, STRIDE = PAGE_BYTES / 2 };
    prompt p;
    make_prompt(&p, 6, 4);
    uint8_t *pool = mirror_alloc((size_t)5 * PAGE_BYTES);
    p.args.key_rings = (hipkv_tensor){pool, HIPKV_BF16, 3, {5, 4, DIM}, {STRIDE, DIM, 1}};
    p.args.gate_rings = p.args.key_rings;
    p.args.gate_rings.data = pool + 1024;
    p.args.states = INTS(-1, 3);
    RUN(kpool_set, &p.args);
    const uint8_t *bytes = mirror_host(pool);
    for (int i = 0; i < 5 * PAGE_BYTES; i++)
        cr_assert_eq(bytes[i] != MIRROR_SENTINEL, i >= 114048 && i <= 116095);
}

/* Tokens 2 to 4 finish a pool whose start is in the rings, and begin the next. */
Test(kpool, rows_and_rings_past_four_gib_are_reached) {
    for (int i = 0; i < 4; i++) {
        prompt p;
        make_prompt(&p, 3, 4);
        p.args.positions = INTS(2, 3, 4);
        fill_whole(p.args.key_rings, 3);
        hipkv_tensor *tensors[] = {&p.args.keys, &p.args.gates, &p.args.key_rings,
                                   &p.args.gate_rings};
        *tensors[i] = spread(*tensors[i]);
        RUN(kpool_set, &p.args);
        mirror_free_all();
    }
}

Test(kpool, any_set_agrees_with_the_reference) {
    for (int seed = 0; seed < 60; seed++) {
        random_seed(seed);
        const int64_t requests = 1 + random_below(5), pool_size = ONE_OF(1, 2, 4, 4, 8);
        const int64_t rows = any_size(90), pools = 130 / pool_size;
        const hipkv_cache cache = any_indexer_cache(any_e4m3(), DIM, requests * (pools + 100));
        hipkv_block_table table =
            new_shuffled_table(cache.page_size, requests, pools / cache.page_size + 1);
        set_index(&table.pages, random_below(requests), 0, ONE_OF(-1, INT32_MAX, cache.num_pages));
        hipkv_kpool_set_args args =
            new_kpool_set(&cache, &table, any_real_type(), any_layout(), any_vector(rows),
                          any_vector(rows), pool_size, pool_size + random_below(6));
        /* Each request has one run of rows; garbage may come after it. */
        for (int64_t row = 0, request = requests, position = 0, left = 0; row < rows;
             row++, left--) {
            if (left <= 0 && !one_in(3)) {
                request--;
                position =
                    ONE_OF(random_below(40), random_below(40), random_below(40), INT32_MAX - 3, -2);
                left = 1 + any_size(60);
            }
            set_index(&args.requests, row, 0, left > 0 ? request : ONE_OF(-1, requests, INT32_MAX));
            set_index(&args.positions, row, 0, position++);
        }
        args.states = optional(fill_distinct(any_vector(requests), requests + 1));
        args.scaling = any_scaling();
        args.live_count = any_live_count(rows);
        fill_whole(args.key_rings, 3);
        RUN(kpool_set, &args);
        mirror_free_all();
    }
}

/* Pools of two have exact sums of squares. Position 8 is past the angles. */
Test(kpool, a_norm_and_rope_come_before_the_hadamard_matrix) {
    for (int i = 0; i < 4; i++) {
        prompt p;
        make_prompt(&p, 10, 4);
        p.args.gate_bias.shape[0] = 2;
        const hipkv_norm norm =
            HIPKV_MAKE(hipkv_norm, .kind = HIPKV_NORM_RMS, .epsilon = 0.01,
                       .weight = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, DIM), 1));
        const hipkv_rotation rotation =
            HIPKV_MAKE(hipkv_rotation, .positions = p.args.positions, .turns_last = i / 2,
                       .pairing = i % 2 ? HIPKV_PAIRING_HALVES : HIPKV_PAIRING_ADJACENT,
                       .cos_sin = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 7, 64), 1));
        p.args.norm = i ? &norm : NULL;
        p.args.rotation = &rotation;
        const hipkv_launch launch = RUN(kpool_set, &p.args);
        ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 9, 0);
    }
}

Test(kpool, the_tail_follows_the_history) {
    hipkv_kpool_expand_args args =
        HIPKV_MAKE(hipkv_kpool_expand_args, .pools = INT_ROWS(4, 0, -1, 9, 2, -1, 3, 1, 7),
                   .ends = INTS(3, 20, 8, 9), .tokens = BLANK_INTS(4, 5), .lengths = BLANK_INTS(4),
                   .pool_size = 2);
    const hipkv_launch launch = RUN(kpool_expand, &args);
    ASSERT_HOLDS(args.tokens, 0, 1, 2, -1, -1, 18, 19, 4, 5, -1, -1, -1, 6, 7, -1, 2, 3, -1, -1, 8);
    ASSERT_HOLDS(args.lengths, 3, 4, 4, 5);
    ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 3, 2);
}

Test(kpool, any_expansion_agrees_with_the_reference) {
    for (int seed = 0; seed < 100; seed++) {
        random_seed(seed);
        const int64_t together = ONE_OF(1, 3), entries = random_below(4), rows = entries * together;
        const int64_t k = any_size(600), pool_size = ONE_OF(1, 4, 4, 16);
        hipkv_kpool_expand_args args = HIPKV_MAKE(
            hipkv_kpool_expand_args, .pools = fill_drawn(any_matrix(rows, k), k + 1, seed % 2),
            .tokens = any_matrix(rows, (k + 1) * pool_size - 1 + any_size(200)),
            .lengths = optional(any_vector(rows)), .pool_size = (int32_t)pool_size,
            .rows_per_request = (int32_t)together, .live_count = any_live_count(rows));
        *(one_in(2) ? &args.ends : &args.positions) =
            fill_drawn(any_vector(one_in(3) ? rows : entries), 3 * (k + 1) * pool_size, seed % 2);
        RUN(kpool_expand, &args);
        mirror_free_all();
    }
}

Test(kpool, bad_arguments_are_named) {
    prompt p;
    make_prompt(&p, 5, 4);
    ASSERT_CHANGE_REFUSED(kpool_set, p.args, bad.gate_bias.shape[0] = 3, UNSUPPORTED,
                          "a power of two");
    ASSERT_CHANGE_REFUSED(kpool_set, p.args, bad.key_rings.shape[1] = 3, ARGUMENT,
                          "[any, 4 or more, 128]");
    const hipkv_cache narrow = new_indexer_cache(HIPKV_FORMAT_INDEXER_64, HIPKV_FP8_E4M3, 4, 4);
    ASSERT_CHANGE_REFUSED(kpool_set, p.args, bad.cache = &narrow, UNSUPPORTED, "nope_dim is 64");
    ASSERT_CHANGE_REFUSED(kpool_set, p.args, bad.gates.dtype = HIPKV_FP16, DTYPE, "gates has");
    ASSERT_CHANGE_REFUSED(kpool_set, p.args, bad.requests = (hipkv_tensor){0}, ARGUMENT,
                          "5 or more");
    const hipkv_kpool_expand_args expand =
        HIPKV_MAKE(hipkv_kpool_expand_args, .pools = INT_ROWS(1, 0), .ends = INTS(7),
                   .tokens = BLANK_INTS(1, 7), .pool_size = 4);
    ASSERT_CHANGE_REFUSED(kpool_expand, expand, bad.pool_size = 0, ARGUMENT, "pool_size is 0");
    ASSERT_CHANGE_REFUSED(kpool_expand, expand, bad.tokens.shape[1] = 6, ARGUMENT, "7 or more");
}
