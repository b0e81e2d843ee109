/* What the converting MLA operations do besides numbers: RoPE, sequences, far rows, refusals. */
#include "format_check.h"
#include "harness/graph.h"

TestSuite(mla_convert, .fini = mirror_free_all);

/* Position 0 leaves a pair alone. Position 1 gives the first pair a quarter turn, and doubles the
 * second. */
static hipkv_rotation new_rotation(hipkv_pairing pairing, hipkv_tensor positions) {
    const hipkv_rotation rotation =
        HIPKV_MAKE(hipkv_rotation, .pairing = pairing, .positions = positions,
                   .cos_sin = zero_rows(HIPKV_FP32, 2, 64));
    for (int pair = 0; pair < 32; pair++)
        PUT_VALUES(rotation.cos_sin, 0, pair, 1);
    PUT_VALUES(rotation.cos_sin, 1, 0, 0, 2);
    PUT_VALUES(rotation.cos_sin, 1, 32, 1, 0);
    return rotation;
}

static void add_rotation(hipkv_mla_set_args *set, const hipkv_rotation *rotation) {
    const int64_t rows = set->slots.shape[0];
    set->rotation = rotation;
    set->rope_out = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, rows, 64);
    set->query = fill_value(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, rows, 1, 64), 5);
    set->query_out = fill_value(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, rows, 1, 64), NAN);
}

static hipkv_tensor only_head(hipkv_tensor query) {
    return hipkv_tensor_2d(query.data, query.dtype, query.shape[0], query.shape[2]);
}

Test(mla_convert, rope_turns_key_and_query_under_both_pairings) {
    FOR_EACH_FORMAT(format)
    FOR_EACH (hipkv_pairing, pairing, HIPKV_PAIRING_HALVES, HIPKV_PAIRING_ADJACENT) {
        const hipkv_cache cache = allocated(describe_cache(format, HIPKV_FP8_E4M3, 4, 1));
        const hipkv_rotation rotation = new_rotation(pairing, INTS(1));
        hipkv_mla_set_args set = set_of_zeros(&cache, HIPKV_BF16, INTS(2));
        add_rotation(&set, &rotation);
        PUT_VALUES(set.rope, 0, 0, 1, 2, 3, 4);
        PUT_VALUES(set.rope, 0, 32, 6, 7);
        ASSERT_AGREES(mla_set, &set, NULL);
        const hipkv_mla_get_args get = blank_get(&cache, HIPKV_BF16, set.slots, 1);
        ASSERT_AGREES(mla_get, &get, NULL);
        const hipkv_tensor query = only_head(set.query_out);
        if (pairing == HIPKV_PAIRING_ADJACENT) {
            ASSERT_VALUES(get.rope, 0, 0, -2, 1, 6, 8, 0);
            ASSERT_VALUES(query, 0, 0, -5, 5, 10, 10, 0);
        } else {
            ASSERT_VALUES(get.rope, 0, 0, -6, 4, 0);
            ASSERT_VALUES(get.rope, 0, 32, 1, 14, 0);
            ASSERT_VALUES(query, 0, 0, -5, 10, 0);
        }
        cr_assert_arr_eq(mirror_host(set.rope_out.data), mirror_host(get.rope.data), 128);
    }
}

Test(mla_convert, a_padded_slot_still_gets_its_query) {
    const hipkv_cache cache =
        allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 4, 1));
    const hipkv_rotation rotation = new_rotation(HIPKV_PAIRING_ADJACENT, INTS(0, 0, -1, 2, 0));
    hipkv_mla_set_args set = set_of_zeros(&cache, HIPKV_BF16, INTS(3, -1, 0, 1, 2));
    add_rotation(&set, &rotation);
    set.live_count = new_count(4);
    const hipkv_launch launch = new_launch(0);
    ASSERT_AGREES(mla_set, &set, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 3, 0);
    const hipkv_tensor query = only_head(set.query_out);
    for (int row = 0; row < 5; row++)
        ASSERT_VALUES(query, row, 63, row < 2 ? 5 : 0);
    for (int slot = 0; slot < 4; slot++)
        ASSERT_BYTES(cache_row(&cache, slot), slot == 3 ? 0 : MIRROR_SENTINEL);
}

/* Slot s holds s. */
static hipkv_cache numbered_cache(int32_t page_size, int64_t num_pages) {
    const hipkv_cache cache =
        allocated(describe_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP16, page_size, num_pages));
    for (int64_t slot = 0; slot < cache_slots(&cache); slot++)
        fill_value(hipkv_tensor_1d(cache_row(&cache, slot), HIPKV_FP16, 576), (double)slot);
    return cache;
}

Test(mla_convert, sequences_follow_their_tables_from_their_starts) {
    const hipkv_cache cache = numbered_cache(4, 6);
    const hipkv_block_table table = TABLE(0, 3, 5, 2, 0, 0, 1, 3);
    const hipkv_sequences sequences = HIPKV_MAKE(
        hipkv_sequences, .table = &table, .indptr = INTS(1, 4, 4, 6), .starts = INTS(2, 0, 4));
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP16, HIPKV_BF16, HIPKV_FP32) {
        hipkv_mla_get_args get = blank_get(&cache, dtype, (hipkv_tensor){0}, 7);
        get.sequences = &sequences;
        const hipkv_launch launch = new_launch(0);
        ASSERT_AGREES(mla_get, &get, &launch);
        ASSERT_FAULT(&launch, HIPKV_FAULT_NONE, 0, 0);
        for (int row = 0; row < 7; row++)
            ASSERT_VALUES(get.rope, row, 63, (double[]){0, 22, 23, 8, 12, 13, 0}[row]);
        get.nope.shape[0] = 5;
        ASSERT_AGREES(mla_get, &get, &launch);
        ASSERT_FAULT(&launch, HIPKV_FAULT_LENGTH, 4, 0);
    }
}

Test(mla_convert, a_start_cannot_lead_past_the_table) {
    const hipkv_cache cache = numbered_cache(64, 2);
    const hipkv_block_table table = TABLE(64, 1, 0, 1);
    hipkv_mla_get_args get = blank_get(&cache, HIPKV_BF16, (hipkv_tensor){0}, 16);
    get.sequences =
        &HIPKV_MAKE(hipkv_sequences, .table = &table, .indptr = INTS(0, 16), .starts = INTS(120));
    const hipkv_launch launch = new_launch(0);
    ASSERT_AGREES(mla_get, &get, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_POSITION, 8, 0);
    for (int row = 0; row < 16; row++)
        ASSERT_VALUES(get.nope, row, 0, row < 8 ? 120 + row : 0);
}

Test(mla_convert, more_strided_rows_than_a_16_bit_grid_dimension) {
    enum { ROWS = 70000 };
    hipkv_cache cache = describe_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3, 16, ROWS / 16);
    cache.nope_dim = cache.rope_dim = 8;
    cache.row_stride = 24;
    cache.scale = new_scale(0.3F);
    allocate_cache(&cache, 0);
    random_bytes(mirror_host(cache.data), cache_bytes(&cache));
    const hipkv_mla_get_args get =
        blank_get(&cache, HIPKV_BF16, fill_distinct(BLANK_INTS(ROWS), ROWS), ROWS);
    ASSERT_AGREES(mla_get, &get, NULL);
}

Test(mla_convert, rows_past_4_gib_are_reached) {
    FOR_EACH_FORMAT(format) {
        hipkv_cache cache = describe_cache(format, HIPKV_FP8_E4M3, 64, 120000);
        cache.data = mirror_alloc_unwatched(cache_bytes(&cache));
        const hipkv_tensor slots = INTS(0, 3300000, 3800000, 7679999, 7500000);
        cr_assert_gt(cache_row(&cache, 7500000) - (char *)cache.data, INT64_C(1) << 32);
        for (int i = 0; i < 5; i++)
            watch_cache_row(&cache, get_index(&slots, i, 0));
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP32) {
            hipkv_mla_set_args set = set_of_zeros(&cache, dtype, slots);
            fill_normal(set.nope, 1);
            fill_normal(set.rope, 1);
            set.slots.shape[0] = 4;
            ASSERT_AGREES(mla_set, &set, NULL);
            const hipkv_mla_convert_args convert =
                HIPKV_MAKE(hipkv_mla_convert_args, .source = &cache, .destination = &cache,
                           .source_slots = INTS(7679999), .destination_slots = INTS(7500000));
            ASSERT_AGREES(mla_convert, &convert, NULL);
            const hipkv_mla_get_args get = blank_get(&cache, dtype, slots, 5);
            ASSERT_AGREES(mla_get, &get, NULL);
        }
        mirror_free_all();
    }
}

Test(mla_convert, tensors_past_4_gib_are_reached) {
    const int64_t stride = (INT64_C(1) << 30) + 1024, width = 512 + 64 + 64;
    const hipkv_cache cache =
        allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 4, 1));
    uint16_t *far = mirror_alloc_unwatched((size_t)(2 * stride + width) * 2);
    for (int64_t row = 0; row < 3; row++)
        mirror_watch(far + row * stride, (size_t)width * 2);
    hipkv_tensor nope = hipkv_tensor_2d(far, HIPKV_BF16, 3, 512);
    hipkv_tensor rope = hipkv_tensor_2d(far + 512, HIPKV_BF16, 3, 64);
    hipkv_tensor query = hipkv_tensor_3d(far + 576, HIPKV_BF16, 3, 1, 64);
    nope.strides[0] = rope.strides[0] = query.strides[0] = stride;
    hipkv_rotation rotation = new_rotation(HIPKV_PAIRING_HALVES, INTS(0, 1, 1));
    rotation.cos_sin = spread(rotation.cos_sin);
    const hipkv_mla_set_args set = HIPKV_MAKE(
        hipkv_mla_set_args, .cache = &cache, .slots = INTS(3, 0, 1), .nope = fill_normal(nope, 1),
        .rope = fill_normal(rope, 1), .rotation = &rotation, .rope_out = rope,
        .query = fill_normal(query, 1), .query_out = query);
    ASSERT_AGREES(mla_set, &set, NULL);
    const hipkv_mla_get_args get = HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache,
                                              .slots = INTS(0, 1, 3), .nope = nope, .rope = rope);
    ASSERT_AGREES(mla_get, &get, NULL);
}

/* The get lets the set start at once, and its last row replaces the NaN that the set would read. */
Test(mla_convert, a_replayed_write_waits_for_its_source_under_pdl) {
    const int rows = has_small_sizes() ? 64 : 4096;
    const hipkv_cache from = numbered_cache(2, 1);
    const hipkv_cache to =
        allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 1, 1));
    hipkv_mla_get_args get = blank_get(&from, HIPKV_BF16, BLANK_INTS(rows), rows);
    for (int row = 0; row < rows; row++)
        set_index(&get.slots, row, 0, 1);
    get.live_count = new_count(0);
    const hipkv_mla_set_args set = HIPKV_MAKE(
        hipkv_mla_set_args, .cache = &to, .slots = INTS(0),
        .nope = hipkv_tensor_2d(device_element(&get.nope, rows - 1, 0, 0), HIPKV_BF16, 1, 512),
        .rope = hipkv_tensor_2d(device_element(&get.rope, rows - 1, 0, 0), HIPKV_BF16, 1, 64));
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    const hipkv_launch launch =
        HIPKV_MAKE(hipkv_launch, .flags = HIPKV_LAUNCH_PDL, .stream = stream);
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_mla_get(&get, &launch));
    ASSERT_SUCCESS(hipkv_mla_set(&set, &launch));
    hipGraphExec_t replay = end_capture(stream);
    FOR_EACH (int32_t, live, 3, rows) {
        *(int32_t *)mirror_host(get.live_count) = live;
        fill_value(set.nope, NAN);
        mirror_upload();
        HIP_MUST(hipGraphLaunch(replay, stream));
        reference_mla_get(&get, &launch);
        reference_mla_set(&set, &launch);
        ASSERT_NONE(mirror_difference());
        cr_assert_eq(cache_value(&to, 0, 0), live == rows);
    }
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(mla_convert, no_rows_and_queries_need_no_memory) {
    const hipkv_cache cache = describe_cache(HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FP8_E4M3, 64, 100);
    FOR_EACH (int64_t, rows, 0, 1000) {
        const hipkv_tensor slots = hipkv_tensor_1d(NULL, HIPKV_INT64, rows);
        const hipkv_mla_get_args get =
            HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache, .slots = slots,
                       .nope = hipkv_tensor_2d(NULL, HIPKV_BF16, rows, 448),
                       .rope = hipkv_tensor_2d(NULL, HIPKV_BF16, rows, 64));
        const hipkv_mla_set_args set =
            HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = slots, .nope = get.nope,
                       .rope = get.rope);
        const hipkv_mla_convert_args convert =
            HIPKV_MAKE(hipkv_mla_convert_args, .source = &cache, .destination = &cache,
                       .source_slots = slots, .destination_slots = slots);
        hipkv_plan plan = HIPKV_INIT(hipkv_plan);
        const hipkv_launch query = HIPKV_MAKE(hipkv_launch, .plan = &plan);
        ASSERT_SUCCESS(hipkv_mla_set(&set, &query));
        cr_assert_str_eq(plan.kernel, rows ? "mla_quantize" : "");
        ASSERT_SUCCESS(hipkv_mla_get(&get, &query));
        cr_assert_str_eq(plan.kernel, rows ? "mla_gather" : "");
        ASSERT_SUCCESS(hipkv_mla_convert(&convert, &query));
        cr_assert_str_eq(plan.kernel, rows ? "mla_convert" : "");
        const hipkv_status status = rows ? HIPKV_ERROR_ARGUMENT : HIPKV_SUCCESS;
        cr_assert(hipkv_mla_set(&set, NULL) == status && hipkv_mla_get(&get, NULL) == status &&
                  hipkv_mla_convert(&convert, NULL) == status);
    }
}

Test(mla_convert, bad_writes_are_named) {
    const hipkv_cache good_cache =
        allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 4, 1));
    const hipkv_rotation good_rotation = new_rotation(HIPKV_PAIRING_HALVES, INTS(0, 1));
    hipkv_cache cache;
    hipkv_rotation rotation = good_rotation;
    hipkv_mla_set_args set = set_of_zeros(&good_cache, HIPKV_BF16, INTS(0, 1));
    set.cache = &cache;
    add_rotation(&set, &rotation);
#define REFUSED(change, status, fragment)                                                          \
    ASSERT_CHANGE_REFUSED(mla_set, set, (cache = good_cache, rotation = good_rotation, change),    \
                          status, fragment)
    REFUSED(cache.dtype = HIPKV_FP8_E5M2, UNSUPPORTED, "cache has type fp8_e5m2");
    REFUSED(cache.nope_dim = 448, UNSUPPORTED, "cache.nope_dim is 448; expected 512");
    REFUSED(cache.format = HIPKV_FORMAT_INDEXER, UNSUPPORTED, "cache.format is 3");
    REFUSED(cache.row_stride = 576, ARGUMENT, "cache.row_stride is 576");
    REFUSED((cache.format = 0, cache.dtype = HIPKV_UINT8), DTYPE, "cache has type uint8");
    REFUSED(bad.nope.dtype = HIPKV_FP8_E4M3, UNSUPPORTED, "expected bf16 or fp16 or fp32");
    REFUSED((cache.format = 0, cache.scale = new_scale(2), bad.nope.dtype = HIPKV_FP8_E5M2),
            UNSUPPORTED, "nope has type fp8_e5m2");
    REFUSED(bad.scaling.divisor = 449, ARGUMENT, "scaling.divisor is 449");
    REFUSED(bad.scaling.least_amax = NAN, ARGUMENT, "scaling.least_amax is nan");
    REFUSED((cache.format = 0, bad.scaling.divisor = 448), ARGUMENT, "scaling is set");
    REFUSED(rotation.pairing = 0, ARGUMENT, "rotation.pairing is 0");
    REFUSED(rotation.struct_size = 0, ARGUMENT, "rotation.struct_size is 0");
    REFUSED(rotation.positions.shape[0] = 1, ARGUMENT, "rotation.positions has shape [1]");
    REFUSED(rotation.cos_sin.shape[1] = 32, ARGUMENT, "rotation.cos_sin has shape [2, 32]");
    REFUSED(bad.rotation = NULL, ARGUMENT, "expected a rotation with them");
    REFUSED(bad.rope_out.dtype = HIPKV_FP16, DTYPE, "rope_out has type fp16");
    REFUSED(bad.query = (hipkv_tensor){0}, ARGUMENT, "query is missing");
    REFUSED(bad.query_out = (hipkv_tensor){0}, ARGUMENT, "query_out is missing");
    REFUSED(bad.query_out.shape[1] = 2, ARGUMENT, "query_out has shape [2, 2, 64]");
    REFUSED(bad.query.shape[1] = bad.query_out.shape[1] = INT32_MAX, UNSUPPORTED,
            "the number of heads in query");
    REFUSED((cache.format = 0, bad.rope.shape[1] = cache.rope_dim = 63), ARGUMENT,
            "cache.rope_dim is 63");
    REFUSED((cache.format = 0, bad.rope.dtype = HIPKV_FP8_E4M3), UNSUPPORTED,
            "rope has type fp8_e4m3");
}

Test(mla_convert, bad_gathers_and_conversions_are_named) {
    const hipkv_cache cache =
        allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FP8_E4M3, 4, 1));
    const hipkv_block_table table = TABLE(0, 1, 0), other_pages = TABLE(8, 1, 0);
    const hipkv_sequences good = HIPKV_MAKE(hipkv_sequences, .table = &table, .indptr = INTS(0, 2));
    hipkv_sequences sequences;
    hipkv_mla_get_args get = blank_get(&cache, HIPKV_BF16, (hipkv_tensor){0}, 2);
    get.sequences = &sequences;
#define GET_REFUSED(change, status, fragment)                                                      \
    ASSERT_CHANGE_REFUSED(mla_get, get, (sequences = good, change), status, fragment)
    GET_REFUSED(bad.slots = INTS(0, 1), ARGUMENT, "slots and sequences are both set");
    GET_REFUSED(bad.sequences = NULL, ARGUMENT, "slots is missing");
    GET_REFUSED(bad.rope.shape[0] = 1, ARGUMENT, "rope has shape [1, 64]");
    GET_REFUSED(sequences.flags = 1, ARGUMENT, "sequences.flags is 0x1");
    GET_REFUSED(sequences.table = NULL, ARGUMENT, "sequences.table is null");
    GET_REFUSED(sequences.table = &other_pages, ARGUMENT, "page_size is 8; expected 4");
    GET_REFUSED(sequences.indptr = INTS(0, 1, 2), ARGUMENT, "expected [2 or more, any]");
    GET_REFUSED(sequences.starts = BLANK_INTS(0), ARGUMENT, "sequences.starts has shape [0]");

    const hipkv_cache wider = allocated(describe_cache(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 4, 1));
    const hipkv_mla_convert_args convert =
        HIPKV_MAKE(hipkv_mla_convert_args, .source = &cache, .destination = &cache,
                   .source_slots = INTS(0), .destination_slots = INTS(1));
    ASSERT_CHANGE_REFUSED(mla_convert, convert, bad.destination = &wider, ARGUMENT,
                          "destination.nope_dim is 512; expected 448");
    ASSERT_CHANGE_REFUSED(mla_convert, convert, bad.destination_slots = INTS(1, 2), ARGUMENT,
                          "destination_slots has shape [2]; expected [1]");
    ASSERT_CHANGE_REFUSED(mla_convert, convert, bad.source = NULL, ARGUMENT, "source is null");
}
