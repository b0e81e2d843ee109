#include "harness/attention_samples.h"
#include "reference/merge_attention.h"
#include "reference/pool.h"
#include "tool/selftest/selftest.h"

static const char *selftest_slice_update(void) {
    hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 33,
                                   .num_pages = 3, .nope_dim = 256);
    allocate_cache(&cache, 0);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    /* Across a page boundary, padding, past the cache, the last slot, and one that is not live. */
    const hipkv_tensor table =
        NEW_INDICES(HIPKV_INT32, 30, -1, 97, 98, 0, 0, 0, 0, 7, 0, 7, 1, 3, 1, 1);
    for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
        const hipkv_slice_update_args args =
            HIPKV_MAKE(hipkv_slice_update_args, .cache = &cache, .live_count = new_count(4),
                       .source = fill_bits(NEW_TENSOR(cache.dtype, layout, 8, cache.nope_dim)),
                       .slices = hipkv_tensor_2d(table.data, table.dtype, 3, 5));
        RETURN_PROBLEM(MIRROR_RUN(slice_update, &args, &launch));
    }
    return NULL;
}

/* Rows close up within one pool, with their scales, and then its pages change places. */
static const char *check_overlapping_moves(hipkv_format format, int64_t row_bytes) {
    hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .format = format, .num_layers = 2, .num_pages = 3,
                                 .page_size = 16, .row_bytes = row_bytes);
    allocate_pool(&pool, POOL_LISTED, 0, false);
    const hipkv_copy_rows_args rows = HIPKV_MAKE(
        hipkv_copy_rows_args, .flags = HIPKV_COPY_OVERLAPPING, .source = &pool,
        .destination = &pool, .source_slots = NEW_INDICES(HIPKV_INT32, 19, 18, 16, -1, 15, 13),
        .destination_slots = NEW_INDICES(HIPKV_INT64, 17, 16, 15, 18, 14, 13));
    hipkv_launch launch = NEW_LAUNCH(copy_rows, &rows);
    RETURN_PROBLEM(MIRROR_RUN(copy_rows, &rows, &launch));
    const hipkv_copy_pages_args pages =
        HIPKV_MAKE(hipkv_copy_pages_args, .flags = HIPKV_COPY_OVERLAPPING, .source = &pool,
                   .destination = &pool, .source_pages = NEW_INDICES(HIPKV_INT32, 0, 1, 2),
                   .destination_pages = NEW_INDICES(HIPKV_INT32, 1, 2, 0));
    launch = NEW_LAUNCH(copy_pages, &pages);
    return MIRROR_RUN(copy_pages, &pages, &launch);
}

/* Pages go to the pinned host pool, rows come back, and a page is zeroed. */
static const char *selftest_pool_moves(void) {
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    const hipkv_tensor from = NEW_INDICES(HIPKV_INT64, 3, -1, 0, 1000);
    const hipkv_tensor to = NEW_INDICES(HIPKV_INT32, 0, 1, 2, 3);
    for (pool_layout layout = 0; layout < POOL_LAYOUT_COUNT; layout++) {
        hipkv_pool device = HIPKV_MAKE(hipkv_pool, .num_layers = 3, .num_pages = 4, .page_size = 10,
                                       .row_bytes = 656),
                   host = device;
        allocate_pool(&device, POOL_LISTED, 0, false);
        allocate_pool(&host, layout, (int64_t[]){16, 4, 1}[layout], true);
        const hipkv_copy_pages_args pages =
            HIPKV_MAKE(hipkv_copy_pages_args, .source = &device, .destination = &host,
                       .source_pages = from, .destination_pages = to);
        RETURN_PROBLEM(MIRROR_RUN(copy_pages, &pages, &launch));
        const hipkv_copy_rows_args rows =
            HIPKV_MAKE(hipkv_copy_rows_args, .source = &host, .destination = &device,
                       .source_slots = from, .destination_slots = to);
        RETURN_PROBLEM(MIRROR_RUN(copy_rows, &rows, &launch));
        const hipkv_zero_pages_args zero =
            HIPKV_MAKE(hipkv_zero_pages_args, .pool = &device, .pages = from);
        RETURN_PROBLEM(MIRROR_RUN(zero_pages, &zero, &launch));
    }
    RETURN_PROBLEM(check_overlapping_moves(HIPKV_FORMAT_PLAIN, 1152));
    RETURN_PROBLEM(check_overlapping_moves(HIPKV_FORMAT_DEEPSEEK_V4, 584));
    RETURN_PROBLEM(check_overlapping_moves(HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT, 288));
    return check_overlapping_moves(HIPKV_FORMAT_INDEXER_SHUFFLED, 132);
}

static const char *selftest_head_padding(void) {
    for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
        const int heads = layout % 2 ? 12 : 8;
        const hipkv_pad_heads_args pad = HIPKV_MAKE(
            hipkv_pad_heads_args, .source = fill_bits(NEW_TENSOR(HIPKV_BF16, layout, 2, heads, 64)),
            .out = NEW_TENSOR(HIPKV_BF16, layout, 2, hipkv_padded_heads(heads), 64));
        RETURN_PROBLEM(MIRROR_RUN(pad_heads, &pad, NULL));
        const hipkv_unpad_heads_args unpad =
            HIPKV_MAKE(hipkv_unpad_heads_args, .source = pad.out,
                       .out = NEW_TENSOR(HIPKV_BF16, layout, 2, heads, 64));
        RETURN_PROBLEM(MIRROR_RUN(unpad_heads, &unpad, NULL));
    }
    return NULL;
}

/* In place, so that a sanitiser sees the accesses that could race. */
static const char *selftest_merge_attention(void) {
    enum { PARTS = 3, ROWS = 2, HEADS = 3, DIM = 512 };
    for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
        const hipkv_dtype dtype = (hipkv_dtype[]){HIPKV_BF16, HIPKV_FP32, HIPKV_FP16}[layout % 3];
        hipkv_tensor outs[PARTS], lses[PARTS];
        for (int i = 0; i < PARTS; i++) {
            outs[i] = fill_normal(NEW_TENSOR(dtype, layout, ROWS, HEADS, DIM), 1);
            lses[i] = fill_normal(NEW_TENSOR(HIPKV_FP32, layout, ROWS, HEADS), 2);
        }
        hipkv_merge_attention_args args =
            HIPKV_MAKE(hipkv_merge_attention_args, .part_outs = outs, .part_lses = lses,
                       .num_parts = 2, .out = outs[0], .lse = lses[0],
                       .sinks = fill_normal(NEW_TENSOR(HIPKV_FP32, layout, HEADS), 2));
        RETURN_PROBLEM(mirror_run_merge_attention(&args));
        args.num_parts = PARTS;
        RETURN_PROBLEM(mirror_run_merge_attention(&args));
        const hipkv_rotation rotation = new_inverse_rotation(dtype, layout, ROWS, 64);
        args.inverse_rotation = &rotation;
        RETURN_PROBLEM(mirror_run_merge_attention(&args));
    }
    return NULL;
}

const selftest moves_selftests[] = {SELFTEST(slice_update),
                                    SELFTEST(pool_moves),
                                    SELFTEST(head_padding),
                                    SELFTEST(merge_attention),
                                    {0}};
