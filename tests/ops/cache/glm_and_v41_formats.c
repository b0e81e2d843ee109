/* The bytes of GLM's rows without RoPE and of DeepSeek-V4.1's, worked out from docs/formats.md. */
#include <float.h>

#include "format_check.h"

TestSuite(glm_and_v41_formats, .fini = mirror_free_all);

/* Each test writes one row, to slot 3 of two pages of two. The widest pages are these. */
enum { POOL_BYTES = 4 * 656 };

static void assert_writes(const hipkv_mla_set_args *set, const uint8_t *pool) {
    ASSERT_AGREES(mla_set, set, NULL);
    cr_assert_arr_eq(mirror_host(set->cache->data), pool, cache_bytes(set->cache));
}

static hipkv_mla_get_args read_back(const hipkv_mla_set_args *set) {
    hipkv_mla_get_args get = blank_get(set->cache, set->nope.dtype, set->slots, 1);
    get.rope = set->cache->rope_dim ? get.rope : (hipkv_tensor){0};
    ASSERT_AGREES(mla_get, &get, NULL);
    return get;
}

Test(glm_and_v41_formats, golden_bytes_without_rope) {
    FOR_EACH (size_t, row_bytes, 528, 656)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP32) {
            uint8_t pool[POOL_BYTES], *row = pool + 3 * row_bytes;
            memset(pool, MIRROR_SENTINEL, sizeof pool);
            memset(row, 0, row_bytes);
            memcpy(row, BYTES(0x7E, 0x38, 0xC0));
            memcpy(row + 510, BYTES(0x7E, 0xE0));
            memcpy(row + 512, (float[]){1, FLT_MIN, FLT_MIN, 0x1p-6F}, 16);

            const hipkv_format format = row_bytes == 528 ? HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE
                                                         : HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE;
            const hipkv_cache cache = allocated(describe_cache(format, HIPKV_FP8_E4M3, 2, 2));
            const hipkv_mla_set_args set = set_of_zeros(&cache, row_dtype, INTS(3));
            PUT_VALUES(set.nope, 0, 0, 448, 1, -2);
            PUT_VALUES(set.nope, 0, 510, 7, -0.5);
            assert_writes(&set, pool);
            const hipkv_mla_get_args get = read_back(&set);
            ASSERT_VALUES(get.nope, 0, 0, 448, 1, -2, 0);
            ASSERT_VALUES(get.nope, 0, 509, 0, 7, -0.5);
        }
}

Test(glm_and_v41_formats, deepseek_v41_golden_bytes) {
    FOR_EACH (bool, is_split, false, true)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32) {
            uint8_t pool[2 * 1536];
            uint8_t *row = pool + (is_split ? 1536 + 512 : 3 * 528);
            uint8_t *scales = is_split ? pool + 1536 + 1024 + 16 : row + 512;
            memset(pool, MIRROR_SENTINEL, sizeof pool);
            memset(row, 0, 512);
            memcpy(row, BYTES(0x7E, 0x38, 0xC0));
            memcpy(row + 32, BYTES(0x7C, 0x74));
            memcpy(row + 448, BYTES(0x78));
            memcpy(row + 510, BYTES(0x7E, 0xE0));
            memset(scales, 105, 16);
            memcpy(scales, BYTES(127, 120));
            memcpy(scales + 14, BYTES(119, 121));

            const hipkv_format format =
                is_split ? HIPKV_FORMAT_DEEPSEEK_V41_SPLIT : HIPKV_FORMAT_DEEPSEEK_V41;
            const hipkv_cache cache = allocated(describe_cache(format, HIPKV_FP8_E4M3, 2, 2));
            const hipkv_mla_set_args set = set_of_zeros(&cache, row_dtype, INTS(3));
            PUT_VALUES(set.nope, 0, 0, 448, 1, -2);
            PUT_VALUES(set.nope, 0, 32, 3, 1.5);
            PUT_VALUES(set.rope, 0, 0, 1);
            PUT_VALUES(set.rope, 0, 62, 7, -0.5);
            assert_writes(&set, pool);
            const hipkv_mla_get_args get = read_back(&set);
            ASSERT_VALUES(get.nope, 0, 31, 0, 3, 1.5);
            ASSERT_VALUES(get.rope, 0, 61, 0, 7, -0.5);
        }
}

/* The groups have every tie, a scale that is a tie, one past 448, and numbers that are not finite.
 */
Test(glm_and_v41_formats, deepseek_v41_fp4_golden_bytes) {
    FOR_EACH (bool, is_split, false, true)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32) {
            uint8_t pool[2 * 768];
            uint8_t *row = pool + (is_split ? 768 + 256 : 3 * 288);
            uint8_t *scales = is_split ? pool + 768 + 512 + 32 : row + 256;
            memset(pool, MIRROR_SENTINEL, sizeof pool);
            memset(row, 0, 256);
            memcpy(row, BYTES(0x07, 0x22, 0x44, 0x66, 0x98));
            memcpy(row + 8, BYTES(0xD7));
            memcpy(row + 16, BYTES(0x27));
            memcpy(row + 24, BYTES(0xF7, 0x07));
            memcpy(row + 255, BYTES(0x2F));
            memset(scales, 0x01, 32);
            memcpy(scales, BYTES(0x38, 0x38, 0x7E, 0x30));
            scales[31] = 0x3C;

            const hipkv_format format =
                is_split ? HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT : HIPKV_FORMAT_DEEPSEEK_V41_FP4;
            const hipkv_cache cache = allocated(describe_cache(format, HIPKV_UINT8, 2, 2));
            const hipkv_mla_set_args set = set_of_zeros(&cache, row_dtype, INTS(3));
            PUT_VALUES(set.nope, 0, 0, 6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.125, -0.5);
            PUT_VALUES(set.nope, 0, 16, 6.375, -3);
            PUT_VALUES(set.nope, 0, 32, 8192, 448);
            PUT_VALUES(set.nope, 0, 48, NAN, -INFINITY, 3);
            PUT_VALUES(set.rope, 0, 62, -9, 1.875);
            assert_writes(&set, pool);
            const hipkv_mla_get_args get = read_back(&set);
            ASSERT_VALUES(get.nope, 0, 0, 6, 0, 1, 1, 2, 2, 4, 4, 0, -0.5);
            ASSERT_VALUES(get.nope, 0, 32, 2688, 448);
            ASSERT_VALUES(get.rope, 0, 62, -9, 1.5);
        }
}

Test(glm_and_v41_formats, aligned_16bit_rows_take_the_fast_kernels) {
    static const struct {
        hipkv_format format;
        const char *write, *gather;
    } kernels[] = {
        {HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE, "mla_quantize", "mla_gather"},
        {HIPKV_FORMAT_DEEPSEEK_V41, "mla_microscaled_write", "mla_microscaled_gather"},
        {HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT, "mla_microscaled_write", "mla_microscaled_gather"}};
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    const hipkv_launch planning = HIPKV_MAKE(hipkv_launch, .plan = &plan);
    for (int i = 0; i < COUNT_OF(kernels); i++) {
        const hipkv_cache cache =
            allocated(describe_cache(kernels[i].format, HIPKV_FP8_E4M3, 2, 2));
        const hipkv_mla_set_args set = set_of_zeros(&cache, HIPKV_BF16, INTS(3));
        ASSERT_SUCCESS(hipkv_mla_set(&set, &planning));
        cr_assert_str_eq(plan.kernel, kernels[i].write);
        ASSERT_SUCCESS(
            hipkv_mla_get(&HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache, .slots = set.slots,
                                      .nope = set.nope, .rope = set.rope),
                          &planning));
        cr_assert_str_eq(plan.kernel, kernels[i].gather);
    }
}

Test(glm_and_v41_formats, a_cache_that_does_not_fit_its_format_is_refused) {
    hipkv_cache cache =
        allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT, HIPKV_UINT8, 2, 2));
    const hipkv_mla_set_args set = set_of_zeros(&cache, HIPKV_BF16, INTS(3));
    ASSERT_CHANGE_REFUSED(mla_set, set, bad.scaling.divisor = 448, ARGUMENT, "expected 2 to 6");
    cache.row_stride = 288;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "row_stride is 288", hipkv_mla_set(&set, NULL));
    cache.dtype = HIPKV_FP8_E4M3;
    ASSERT_REFUSED(HIPKV_ERROR_DTYPE, "cache has type fp8_e4m3", hipkv_mla_set(&set, NULL));
}
