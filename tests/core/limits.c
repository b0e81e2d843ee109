/* The documented limits lie exactly where the docs say. The calls here have shapes and no memory.
 */
#include <stdio.h>

#include "check.h"
#include "harness/graph.h"

TestSuite(limits, .fini = mirror_free_all);

enum { DIM = HIPKV_INDEXER_DIM };

#define VECTOR(dtype, ...) hipkv_tensor_1d(NULL, HIPKV_##dtype, __VA_ARGS__)
#define MATRIX(dtype, ...) hipkv_tensor_2d(NULL, HIPKV_##dtype, __VA_ARGS__)
#define BLOCK(dtype, ...) hipkv_tensor_3d(NULL, HIPKV_##dtype, __VA_ARGS__)
#define CALL(operation, ...)                                                                       \
    hipkv_##operation(&HIPKV_MAKE(hipkv_##operation##_args, __VA_ARGS__), launch)

/* Each call has up to three sizes, besides its rows. */
typedef hipkv_status sized_call(int64_t rows, const int64_t *sizes, const hipkv_launch *launch);
#define SIZED_CALL(name)                                                                           \
    static hipkv_status name(int64_t rows, const int64_t *sizes, const hipkv_launch *launch)

SIZED_CALL(mla_get) {
    const hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 1, .num_pages = sizes[0],
                   .nope_dim = (int32_t)sizes[1], .rope_dim = (int32_t)sizes[2]);
    return CALL(mla_get, .cache = &cache, .slots = VECTOR(INT32, rows),
                .nope = MATRIX(BF16, rows, sizes[1]), .rope = MATRIX(BF16, rows, sizes[2]));
}

SIZED_CALL(kv_get) {
    const hipkv_kv_cache cache =
        HIPKV_MAKE(hipkv_kv_cache, .layout = HIPKV_KV_NHD, .dtype = HIPKV_BF16, .page_size = 1,
                   .num_pages = 1, .num_heads = (int32_t)sizes[0], .key_dim = (int32_t)sizes[1],
                   .value_dim = (int32_t)sizes[2]);
    return CALL(kv_get, .cache = &cache, .slots = VECTOR(INT32, rows),
                .keys = BLOCK(BF16, rows, sizes[0], sizes[1]),
                .values = BLOCK(BF16, rows, sizes[0], sizes[2]));
}

SIZED_CALL(zero_pages) {
    const hipkv_pool pool =
        HIPKV_MAKE(hipkv_pool, .num_layers = (int32_t)sizes[0], .num_pages = 1, .page_size = 1,
                   .row_bytes = sizes[1], .page_stride = sizes[1], .layer_stride = sizes[1]);
    return CALL(zero_pages, .pool = &pool, .pages = VECTOR(INT32, rows));
}

SIZED_CALL(merge_attention) {
    hipkv_tensor outs[HIPKV_MAX_MERGE_PARTS + 1], lses[HIPKV_MAX_MERGE_PARTS + 1];
    for (int i = 0; i < COUNT_OF(outs); i++) {
        outs[i] = BLOCK(BF16, rows, sizes[0], sizes[1]);
        lses[i] = MATRIX(FP32, rows, sizes[0]);
    }
    return CALL(merge_attention, .part_outs = outs, .part_lses = lses,
                .num_parts = (int32_t)sizes[2], .out = outs[0]);
}

SIZED_CALL(sparse_mla) {
    const hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 1,
                                         .num_pages = 1, .nope_dim = 512);
    const hipkv_keys keys =
        HIPKV_MAKE(hipkv_keys, .cache = &cache, .slots = MATRIX(INT32, rows, sizes[1]));
    const hipkv_tensor heads = BLOCK(BF16, rows, sizes[0], 512);
    return CALL(sparse_mla, .q = heads, .keys = &keys, .out = heads, .softmax_scale = 1,
                .splits = (int32_t)sizes[2]);
}

SIZED_CALL(topk) {
    return CALL(topk, .scores = MATRIX(FP32, rows, sizes[0]),
                .indices = MATRIX(INT32, rows, sizes[1]));
}

static hipkv_indexer_keys ragged_keys(int64_t rows, int64_t width) {
    const int64_t count = rows ? width : 0;
    return HIPKV_MAKE(hipkv_indexer_keys, .data = MATRIX(FP8_E4M3, count, DIM),
                      .scales = VECTOR(FP32, count), .ends = VECTOR(INT32, rows));
}

SIZED_CALL(indexer_scores) {
    const hipkv_indexer_keys keys = ragged_keys(rows, sizes[1]);
    return CALL(indexer_scores, .flags = HIPKV_INDEXER_FILL_REST,
                .query = BLOCK(FP8_E4M3, rows, sizes[0], DIM),
                .weights = MATRIX(FP32, rows, sizes[0]), .keys = &keys,
                .scores = MATRIX(FP32, rows, sizes[1]));
}

SIZED_CALL(select_tokens) {
    const hipkv_indexer_keys keys = ragged_keys(rows, sizes[1]);
    return CALL(select, .query = BLOCK(FP8_E4M3, rows, sizes[0], DIM),
                .weights = MATRIX(FP32, rows, sizes[0]), .keys = &keys, .k = (int32_t)sizes[2],
                .tokens = MATRIX(INT32, rows, sizes[2]));
}

SIZED_CALL(indexer_quantize) {
    return CALL(indexer_quantize, .query = BLOCK(BF16, rows, sizes[0], DIM),
                .out = BLOCK(FP8_E4M3, rows, sizes[0], DIM),
                .out_weights = MATRIX(FP32, rows, sizes[0]));
}

SIZED_CALL(kpool_expand) {
    return CALL(kpool_expand, .pools = MATRIX(INT32, rows, 1), .ends = VECTOR(INT32, rows),
                .pool_size = (int32_t)sizes[0], .tokens = MATRIX(INT32, rows, 2 * sizes[0]));
}

/* A size of 1 has no limit here. */
static const struct {
    sized_call *call;
    int64_t rows, sizes[3];
} limits[] = {{mla_get, INT32_MAX, {INT32_MAX, 1 << 20, 1 << 20}},
              {kv_get, INT32_MAX, {1 << 16, 1 << 16, 1 << 16}},
              {zero_pages, INT32_MAX, {1 << 16, INT64_C(1) << 40, 1}},
              {merge_attention, INT32_MAX, {INT32_MAX, 1 << 20, 32}},
              {sparse_mla, INT32_MAX, {256, INT32_MAX, 512}},
              {topk, INT32_MAX, {1 << 26, 4096, 1}},
              {indexer_scores, 1 << 24, {64, 1 << 26, 1}},
              {select_tokens, 1 << 24, {64, 1 << 26, 4096}},
              {indexer_quantize, INT32_MAX, {INT32_MAX, 1, 1}},
              {kpool_expand, INT32_MAX, {128, 1, 1}}};

static hipkv_status plan_with(int index, int size, int64_t value) {
    int64_t sizes[] = {1, 1, 1, 1};
    sizes[size] = value;
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    return limits[index].call(sizes[0], sizes + 1, &HIPKV_MAKE(hipkv_launch, .plan = &plan));
}

Test(limits, each_size_is_taken_at_its_limit_and_unsupported_past_it) {
    for (int i = 0; i < COUNT_OF(limits); i++)
        for (int size = 0; size < 4; size++) {
            const int64_t most = size ? limits[i].sizes[size - 1] : limits[i].rows;
            if (most == 1)
                continue;
            const hipkv_status status = plan_with(i, size, most);
            cr_expect_eq(status, HIPKV_SUCCESS, "%s", hipkv_last_error());
            cr_expect_eq(plan_with(i, size, most + 1), HIPKV_ERROR_UNSUPPORTED, "call %d, size %d",
                         i, size);
            char text[32];
            snprintf(text, sizeof text, " %lld", (long long)most);
            cr_expect_not_null(strstr(hipkv_last_error(), text), "%s", hipkv_last_error());
        }
}

/* Each size is within its limit, but attention's rows would take millions of turns in the
 * workspace. Those of the other two need no launch for each turn. */
Test(limits, a_call_of_too_many_turns_is_refused) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .plan = &plan);
    ASSERT_SUCCESS(topk(1 << 24, (int64_t[]){1 << 26, 4096}, &launch));
    ASSERT_SUCCESS(select_tokens(1 << 24, (int64_t[]){64, 1 << 26, 4096}, &launch));
    const int64_t sizes[] = {128, 1 << 16, 64};
    ASSERT_SUCCESS(sparse_mla(1 << 16, sizes, &launch));
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "rows, at these sizes, is 16777216",
                   sparse_mla(1 << 24, sizes, &launch));
}

/* A call's first launch would refuse these outputs, whose rows overlap. */
Test(limits, the_limits_of_later_kernels_are_checked_before_the_first_launch) {
    enum { ROWS = 1 << 24 };
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    const hipkv_launch *launch = &HIPKV_MAKE(hipkv_launch, .plan = &plan);
    const hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 1,
                                         .num_pages = 1, .nope_dim = 512);
    const hipkv_keys shared = HIPKV_MAKE(hipkv_keys, .flags = HIPKV_KEYS_SHARED, .cache = &cache,
                                         .slots = MATRIX(INT32, ROWS, 1 << 16));
    hipkv_tensor heads = BLOCK(BF16, ROWS, 8, 512), tokens = MATRIX(INT32, ROWS, 1 << 16);
    heads.strides[0] = heads.strides[1];
    tokens.strides[0] = tokens.strides[1];
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "rows, at these sizes, is",
                   CALL(sparse_mla, .q = heads, .keys = &shared, .out = heads, .softmax_scale = 1,
                        .splits = 512, .variant = hipkv_sparse_mla_variant(0)));
    const hipkv_indexer_keys keys = ragged_keys(ROWS, 64);
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "rows of this width is 16777216",
                   CALL(select, .query = BLOCK(FP8_E4M3, ROWS, 8, DIM),
                        .weights = MATRIX(FP32, ROWS, 8), .keys = &keys, .k = 8,
                        .blocks = MATRIX(INT32, ROWS, 1), .block_size = 8, .tokens = tokens));
}

static void move_no_rows(const hipkv_launch *launch) {
    const hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 16,
                                         .num_pages = 1, .nope_dim = DIM);
    const hipkv_kv_cache kv_cache =
        HIPKV_MAKE(hipkv_kv_cache, .layout = HIPKV_KV_NHD, .dtype = HIPKV_BF16, .page_size = 16,
                   .num_pages = 1, .num_heads = 8, .key_dim = DIM);
    const hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .num_pages = 1, .row_bytes = DIM);
    const hipkv_tensor none = VECTOR(INT32, 0), heads = BLOCK(BF16, 0, 8, DIM);
    ASSERT_SUCCESS(CALL(mla_set, .cache = &cache, .slots = none, .nope = MATRIX(BF16, 0, DIM)));
    ASSERT_SUCCESS(CALL(mla_convert, .source = &cache, .destination = &cache, .source_slots = none,
                        .destination_slots = none));
    ASSERT_SUCCESS(CALL(slice_update, .cache = &cache, .source = MATRIX(BF16, 0, DIM),
                        .slices = MATRIX(INT32, 3, 0)));
    ASSERT_SUCCESS(CALL(row_offsets, .cache = &cache, .slots = none, .offsets = VECTOR(INT64, 0)));
    ASSERT_SUCCESS(CALL(kv_set, .cache = &kv_cache, .slots = none, .keys = heads, .values = heads));
    ASSERT_SUCCESS(CALL(copy_pages, .source = &pool, .source_pages = none, .destination = &pool,
                        .destination_pages = none));
    ASSERT_SUCCESS(CALL(copy_rows, .source = &pool, .source_slots = none, .destination = &pool,
                        .destination_slots = none));
    ASSERT_SUCCESS(CALL(pad_heads, .source = heads, .out = BLOCK(BF16, 0, 16, DIM)));
    ASSERT_SUCCESS(CALL(unpad_heads, .source = BLOCK(BF16, 0, 16, DIM), .out = heads));
}

static void map_no_rows(const hipkv_launch *launch) {
    const hipkv_tensor none = VECTOR(INT32, 0), rows = MATRIX(INT32, 0, 8);
    const hipkv_block_table table = HIPKV_MAKE(hipkv_block_table, .page_size = 16, .pages = rows);
    ASSERT_SUCCESS(CALL(advance_step, .table = &table, .sampled = none, .seq_lens = none,
                        .tokens = none, .positions = none, .slots = none));
    ASSERT_SUCCESS(CALL(slot_mapping, .table = &table, .seq_lens = none, .slots = none));
    ASSERT_SUCCESS(
        CALL(slice_table, .slots = none, .page_size = 16, .slices = MATRIX(INT32, 3, 0)));
    ASSERT_SUCCESS(CALL(index_to_slot, .table = &table, .indices = rows, .slots = rows));
    ASSERT_SUCCESS(CALL(window_slots, .table = &table, .positions = none, .slots = rows));
    ASSERT_SUCCESS(CALL(pack_indices, .indices = rows, .lengths = none, .packed = none));
    ASSERT_SUCCESS(CALL(kpool_fit, .indices = rows, .topk_tokens = 4, .out = MATRIX(INT32, 0, 4)));
    ASSERT_SUCCESS(CALL(list_pages, .table = &table, .seq_lens = none, .pages = none));
    ASSERT_SUCCESS(CALL(split_pages, .pages = rows, .out = rows, .factor = 1));
    ASSERT_SUCCESS(CALL(block_table_transform, .pages = rows, .out = BLOCK(INT32, 1, 128, 0)));
}

/* Every operation. */
static void call_with_no_rows(hipkv_tensor gate_bias, const hipkv_launch *launch) {
    for (int i = 0; i < COUNT_OF(limits); i++)
        ASSERT_SUCCESS(limits[i].call(0, (int64_t[]){1, 1, 1}, launch));
    move_no_rows(launch);
    map_no_rows(launch);
    const hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .format = HIPKV_FORMAT_INDEXER, .dtype = HIPKV_FP8_E4M3,
                   .page_size = 16, .num_pages = 1, .nope_dim = DIM);
    const hipkv_block_table table = HIPKV_MAKE(hipkv_block_table, .pages = MATRIX(INT32, 0, 1));
    const hipkv_tensor indices = VECTOR(INT32, 0), keys = MATRIX(BF16, 0, DIM);
    ASSERT_SUCCESS(CALL(indexer_set, .cache = &cache, .slots = indices, .keys = keys));
    ASSERT_SUCCESS(CALL(indexer_get, .cache = &cache, .slots = indices,
                        .keys = MATRIX(FP8_E4M3, 0, DIM), .scales = VECTOR(FP32, 0)));
    ASSERT_SUCCESS(CALL(indexer_quantize, .query = BLOCK(BF16, 0, 8, DIM),
                        .weights = MATRIX(FP32, 0, 8), .out = BLOCK(FP8_E4M3, 0, 8, DIM),
                        .out_weights = MATRIX(FP32, 0, 8)));
    ASSERT_SUCCESS(CALL(kpool_set, .cache = &cache, .table = &table, .keys = keys, .gates = keys,
                        .gate_bias = gate_bias, .positions = indices, .requests = indices,
                        .key_rings = BLOCK(BF16, 0, 4, DIM), .gate_rings = BLOCK(BF16, 0, 4, DIM)));
}

Test(limits, no_rows_need_no_memory_eagerly_or_in_a_capture) {
    const hipkv_tensor gate_bias = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 4, DIM);
    call_with_no_rows(gate_bias, NULL);
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    begin_capture(stream);
    call_with_no_rows(gate_bias, &HIPKV_MAKE(hipkv_launch, .stream = stream));
    HIP_MUST(hipGraphExecDestroy(end_capture(stream)));
    cr_assert_eq(hipGetLastError(), hipSuccess);
    HIP_MUST(hipStreamDestroy(stream));
}
