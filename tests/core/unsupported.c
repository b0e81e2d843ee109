/* Models that no kernel serves get the status on which a caller falls back. */
#include "check.h"

TestSuite(unsupported, .fini = mirror_free_all);

enum { ROWS = 2, KEYS = 64, LATER_DTYPE = HIPKV_UINT8 + 1 };

static hipkv_plan plan = {.struct_size = sizeof plan};
static const hipkv_launch planning = {.struct_size = sizeof planning, .plan = &plan};

#define ASSERT_UNSUPPORTED(fragment, call) ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, fragment, call)

static hipkv_cache cache_of(hipkv_format format, hipkv_dtype dtype, int32_t nope, int32_t rope) {
    return HIPKV_MAKE(hipkv_cache, .format = format, .dtype = dtype, .page_size = 16,
                      .num_pages = 4, .nope_dim = nope, .rope_dim = rope);
}

static hipkv_status attend(hipkv_cache cache, int64_t heads) {
    const hipkv_keys keys = HIPKV_MAKE(hipkv_keys, .cache = &cache,
                                       .slots = hipkv_tensor_2d(NULL, HIPKV_INT32, ROWS, KEYS));
    const int64_t width = cache.nope_dim + cache.rope_dim;
    return hipkv_sparse_mla(
        &HIPKV_MAKE(hipkv_sparse_mla_args, .keys = &keys, .softmax_scale = 1,
                    .q = hipkv_tensor_3d(NULL, HIPKV_BF16, ROWS, heads, width),
                    .out = hipkv_tensor_3d(NULL, HIPKV_BF16, ROWS, heads, cache.nope_dim)),
        &planning);
}

static hipkv_status score(hipkv_dtype query_dtype, int64_t width, hipkv_dtype scores_dtype) {
    const hipkv_indexer_keys keys =
        HIPKV_MAKE(hipkv_indexer_keys, .data = hipkv_tensor_2d(NULL, query_dtype, KEYS, width),
                   .scales = hipkv_tensor_1d(NULL, HIPKV_FP32, KEYS),
                   .ends = hipkv_tensor_1d(NULL, HIPKV_INT32, ROWS));
    return hipkv_indexer_scores(
        &HIPKV_MAKE(hipkv_indexer_scores_args, .keys = &keys,
                    .query = hipkv_tensor_3d(NULL, query_dtype, ROWS, 4, width),
                    .weights = hipkv_tensor_2d(NULL, HIPKV_FP32, ROWS, 4),
                    .scores = hipkv_tensor_2d(NULL, scores_dtype, ROWS, KEYS)),
        &planning);
}

Test(unsupported, shapes_and_types_of_attention) {
    const hipkv_cache usual = cache_of(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 512, 64);
    ASSERT_SUCCESS(attend(usual, 256));
    ASSERT_UNSUPPORTED("257 heads", attend(usual, 257));
    ASSERT_UNSUPPORTED("expected 512 or 256",
                       attend(cache_of(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 384, 64), 16));
    ASSERT_UNSUPPORTED("rope_dim is 0",
                       attend(cache_of(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 512, 0), 16));
    ASSERT_UNSUPPORTED("format is 99", attend(cache_of(99, HIPKV_UINT8, 512, 64), 16));
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP32, LATER_DTYPE)
        ASSERT_UNSUPPORTED("keys.cache has type",
                           attend(cache_of(HIPKV_FORMAT_PLAIN, dtype, 512, 64), 16));
}

Test(unsupported, shapes_and_types_of_the_indexer) {
    ASSERT_SUCCESS(score(HIPKV_FP8_E4M3, 128, HIPKV_FP32));
    ASSERT_SUCCESS(score(HIPKV_FP8_E4M3, 64, HIPKV_BF16));
    FOR_EACH (int64_t, width, 16, 96, 256)
        ASSERT_UNSUPPORTED("expected 32, 64 or 128", score(HIPKV_FP8_E4M3, width, HIPKV_FP32));
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, LATER_DTYPE)
        ASSERT_UNSUPPORTED("scores has type", score(HIPKV_FP8_E4M3, 128, dtype));
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16, LATER_DTYPE)
        ASSERT_UNSUPPORTED("query has type", score(dtype, 128, HIPKV_FP32));
    ASSERT_REFUSED(HIPKV_ERROR_DTYPE, "scores has type", score(HIPKV_FP8_E4M3, 128, HIPKV_INT32));
}

Test(unsupported, a_cache_in_another_order_is_no_mistake) {
    hipkv_cache cache = cache_of(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 512, 0);
    cache.page_stride = 512;
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "page_stride is 512", attend(cache, 16));
    cache.row_stride = cache.num_pages * 512;
    ASSERT_UNSUPPORTED("page_stride is 512", attend(cache, 16));
    cache.row_stride = -512;
    ASSERT_UNSUPPORTED("row_stride is -512", attend(cache, 16));
}
