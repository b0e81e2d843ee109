/* Ordinary caches: where each layout puts an element, what its scales mean, and what is refused. */
#include "reference/kv_cache.h"

#include <float.h>

#include "format_check.h"

TestSuite(kv_cache, .fini = mirror_free_all);

#define FOR_EACH_LAYOUT(name)                                                                      \
    for (hipkv_kv_layout name = HIPKV_KV_NHD; name <= HIPKV_KV_COMBINED; name++)

/* Two pages and two heads, with as many rows in a page as elements in a head. */
static hipkv_kv_cache square_cache(hipkv_kv_layout layout, hipkv_dtype dtype, int32_t side) {
    return HIPKV_MAKE(hipkv_kv_cache, .layout = layout, .dtype = dtype, .page_size = side,
                      .num_pages = 2, .num_heads = 2, .key_dim = side);
}

static hipkv_tensor new_heads(const hipkv_kv_cache *cache, int64_t rows) {
    return NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, rows, cache->num_heads, cache->key_dim);
}

static hipkv_kv_set_args new_set(const hipkv_kv_cache *cache, hipkv_tensor slots) {
    return HIPKV_MAKE(hipkv_kv_set_args, .cache = cache, .slots = slots,
                      .keys = fill_value(new_heads(cache, slots.shape[0]), 0),
                      .values = fill_value(new_heads(cache, slots.shape[0]), 0));
}

static hipkv_kv_get_args new_get(const hipkv_kv_cache *cache, hipkv_tensor slots) {
    return HIPKV_MAKE(hipkv_kv_get_args, .cache = cache, .slots = slots,
                      .keys = new_heads(cache, slots.shape[0]),
                      .values = new_heads(cache, slots.shape[0]));
}

static void assert_round_trip(const hipkv_kv_set_args *set) {
    ASSERT_AGREES(kv_set, set, NULL);
    const hipkv_kv_get_args get = new_get(set->cache, set->slots);
    ASSERT_AGREES(kv_get, &get, NULL);
    const size_t bytes = (size_t)(get.keys.shape[0] * get.keys.strides[0]) * 2;
    cr_assert_arr_eq(mirror_host(get.keys.data), mirror_host(set->keys.data), bytes);
    cr_assert_arr_eq(mirror_host(get.values.data), mirror_host(set->values.data), bytes);
}

/* The offsets, in elements, are worked out from the shapes in docs/formats.md. */
Test(kv_cache, golden_bytes) {
    static const struct {
        hipkv_dtype dtype;
        int32_t side, slot, column;
        uint8_t one[4], minus_two[4];
        size_t offsets[5][KV_HALVES];
    } cases[] = {{HIPKV_BF16,
                  16,
                  16 + 9,
                  11,
                  {0x80, 0x3F},
                  {0x00, 0xC0},
                  {{827, 827}, {923, 923}, {971, 953}, {971, 985}, {1643, 1659}}},
                 {HIPKV_FP8_E4M3,
                  32,
                  32 + 19,
                  21,
                  {0x38},
                  {0xC0},
                  {{3317, 3317}, {3701, 3701}, {3893, 3763}, {3893, 3923}, {6613, 6645}}},
                 {HIPKV_FP32,
                  8,
                  8 + 5,
                  6,
                  {0, 0, 0x80, 0x3F},
                  {0, 0, 0, 0xC0},
                  {{222, 222}, {238, 238}, {246, 245}, {246, 249}, {438, 446}}}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        FOR_EACH_LAYOUT(layout) {
            hipkv_kv_cache cache = square_cache(layout, cases[i].dtype, cases[i].side);
            allocate_kv_cache(&cache, KV_NO_SCALES, 0);
            const hipkv_kv_set_args set = new_set(&cache, INTS(cases[i].slot));
            set_value(&set.keys, 0, 1, cases[i].column, 1);
            set_value(&set.values, 0, 1, cases[i].column, -2);
            assert_round_trip(&set);
            const size_t size = hipkv_dtype_size(cache.dtype);
            const size_t *offsets = cases[i].offsets[layout - HIPKV_KV_NHD];
            const char *keys = mirror_host(cache.keys);
            const char *values = cache.values ? mirror_host(cache.values) : keys;
            cr_assert_arr_eq(keys + offsets[KV_KEYS] * size, cases[i].one, size);
            cr_assert_arr_eq(values + offsets[KV_VALUES] * size, cases[i].minus_two, size);
        }
}

Test(kv_cache, given_scales_divide_for_the_tensor_or_for_each_head) {
    hipkv_kv_cache cache = square_cache(HIPKV_KV_NHD, HIPKV_FP8_E4M3, 16);
    allocate_kv_cache(&cache, KV_NO_SCALES, 0);
    const hipkv_tensor scales = zero_rows(HIPKV_FP32, 1, 4);
    PUT_VALUES(scales, 0, 0, 1, 2, 4, 8);
    FOR_EACH (int64_t, count, 1, 2) {
        cache.key_scales = hipkv_tensor_1d(scales.data, HIPKV_FP32, count);
        cache.value_scales = hipkv_tensor_1d((float *)scales.data + 2, HIPKV_FP32, count);
        const hipkv_kv_set_args set = new_set(&cache, INTS(0));
        fill_value(set.keys, 8);
        fill_value(set.values, 8);
        assert_round_trip(&set);
        ASSERT_BYTES((char *)cache.keys + 15, 0x50, count == 1 ? 0x50 : 0x48);
        ASSERT_BYTES((char *)cache.values + 15, 0x40, count == 1 ? 0x40 : 0x38);
    }
}

/* AITER keeps them as [pages, heads, page_size], or as [heads, slots]. */
Test(kv_cache, the_writer_makes_a_scale_for_each_token_and_head) {
    FOR_EACH (int, is_heads_first, 0, 1) {
        hipkv_kv_cache cache = square_cache(HIPKV_KV_SHUFFLED, HIPKV_FP8_E4M3_FNUZ, 16);
        allocate_kv_cache(&cache, KV_NO_SCALES, 0);
        const hipkv_tensor scales = zero_rows(HIPKV_FP32, 2, 64);
        cache.key_scales = hipkv_tensor_3d(scales.data, HIPKV_FP32, 2, 2, 16);
        if (is_heads_first)
            memcpy(cache.key_scales.strides, (int64_t[]){16, 32, 1}, 3 * sizeof(int64_t));
        cache.value_scales = cache.key_scales;
        cache.value_scales.data = (float *)scales.data + 64;
        hipkv_kv_set_args set = new_set(&cache, INTS(3));
        set.scaling.divisor = 240;
        set_value(&set.keys, 0, 1, 15, -60);
        set_value(&set.values, 0, 0, 0, 480);
        assert_round_trip(&set);
        const int second_head = is_heads_first ? 35 : 19;
        ASSERT_VALUES(scales, 0, 2, 0, FLT_MIN, 0);
        ASSERT_VALUES(scales, 0, second_head, 0.25);
        ASSERT_VALUES(scales, 1, 3, 2);
        ASSERT_BYTES((char *)cache.keys + 256 + 48 + 15, 0xFF);
        ASSERT_BYTES((char *)cache.values + 3, 0x7F);
    }
}

/* Keys and values share each page, and the pages are 1 MiB apart. */
Test(kv_cache, pages_past_4_gib_are_reached) {
    enum { STRIDE_BYTES = 1 << 20, HALF_BYTES = 1024 };
    FOR_EACH_LAYOUT(layout) {
        hipkv_kv_cache cache = square_cache(layout, HIPKV_BF16, 16);
        cache.num_pages = 4098;
        cache.page_stride = STRIDE_BYTES / 2;
        char *pool = cache.keys = mirror_alloc_unwatched(kv_bytes(&cache, KV_KEYS));
        cache.values = layout == HIPKV_KV_COMBINED ? NULL : pool + HALF_BYTES;
        FOR_EACH (int64_t, page, 0, 1, 2047, 2048, 4096, 4097)
            mirror_watch(pool + page * STRIDE_BYTES, (size_t)3 * HALF_BYTES);
        const hipkv_kv_set_args set =
            new_set(&cache, INTS(0, 2047 * 16 + 15, 2048 * 16L, 4096 * 16L, 4097 * 16 + 9));
        fill_bits(set.keys);
        fill_bits(set.values);
        assert_round_trip(&set);
        mirror_free_all();
    }
}

Test(kv_cache, tensors_past_4_gib_are_reached) {
    hipkv_kv_cache cache = square_cache(HIPKV_KV_NHD, HIPKV_BF16, 16);
    allocate_kv_cache(&cache, KV_NO_SCALES, 0);
    hipkv_kv_set_args set = new_set(&cache, INTS(5, 0, 19));
    set.keys = spread(fill_bits(set.keys));
    set.values = spread(fill_bits(set.values));
    ASSERT_AGREES(kv_set, &set, NULL);
    const hipkv_kv_get_args get =
        HIPKV_MAKE(hipkv_kv_get_args, .cache = &cache, .slots = INTS(0, 19, 5), .keys = set.keys,
                   .values = set.values);
    ASSERT_AGREES(kv_get, &get, NULL);
}

Test(kv_cache, no_rows_and_queries_need_no_memory) {
    const hipkv_kv_cache cache = square_cache(HIPKV_KV_COMBINED, HIPKV_BF16, 16);
    FOR_EACH (int64_t, rows, 0, 1000, INT32_MAX) {
        const hipkv_tensor heads = hipkv_tensor_3d(NULL, HIPKV_BF16, rows, 2, 16);
        const hipkv_tensor slots = hipkv_tensor_1d(NULL, HIPKV_INT64, rows);
        const hipkv_kv_set_args set = HIPKV_MAKE(hipkv_kv_set_args, .cache = &cache, .slots = slots,
                                                 .keys = heads, .values = heads);
        const hipkv_kv_get_args get = HIPKV_MAKE(hipkv_kv_get_args, .cache = &cache, .slots = slots,
                                                 .keys = heads, .values = heads);
        hipkv_plan plan = HIPKV_INIT(hipkv_plan);
        const hipkv_launch query = HIPKV_MAKE(hipkv_launch, .plan = &plan);
        if (rows == INT32_MAX) {
            ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "expected at most 1073741823",
                           hipkv_kv_set(&set, &query));
            continue;
        }
        ASSERT_SUCCESS(hipkv_kv_set(&set, &query));
        cr_assert_str_eq(plan.kernel, rows ? "kv_set" : "");
        ASSERT_SUCCESS(hipkv_kv_get(&get, &query));
        cr_assert_str_eq(plan.kernel, rows ? "kv_get" : "");
        const hipkv_status status = rows ? HIPKV_ERROR_ARGUMENT : HIPKV_SUCCESS;
        cr_assert(hipkv_kv_set(&set, NULL) == status && hipkv_kv_get(&get, NULL) == status);
    }
}

Test(kv_cache, bad_arguments_are_named) {
    hipkv_kv_cache good = square_cache(HIPKV_KV_NHD, HIPKV_FP8_E4M3, 16);
    allocate_kv_cache(&good, KV_TOKEN_SCALES, 0);
    hipkv_kv_cache cache = good;
    const hipkv_kv_set_args set = new_set(&cache, INTS(0, 1));
#define REFUSED(change, status, fragment)                                                          \
    ASSERT_CHANGE_REFUSED(kv_set, set, (cache = good, change), status, fragment)
    REFUSED(bad.cache = NULL, ARGUMENT, "hipkv_kv_set: cache is null");
    REFUSED(cache.layout = 0, ARGUMENT, "cache.layout is 0");
    REFUSED(cache.layout = 6, UNSUPPORTED, "cache.layout is 6");
    REFUSED(cache.dtype = HIPKV_INT32, DTYPE, "cache has type int32");
    REFUSED(cache.dtype = HIPKV_BF16, ARGUMENT, "cache has scales");
    REFUSED(cache.page_size = 0, ARGUMENT, "cache.page_size is 0");
    REFUSED(cache.num_pages = 1 << 27, UNSUPPORTED, "cache.num_pages is 134217728");
    REFUSED(cache.num_heads = INT64_MAX, UNSUPPORTED, "cache.num_heads is 9223372036854775807");
    REFUSED(cache.key_dim = 65537, UNSUPPORTED, "cache.key_dim is 65537");
    REFUSED(cache.values = NULL, ARGUMENT, "cache.values is null");
    REFUSED(cache.head_stride = 15, ARGUMENT, "cache.head_stride is 15");
    REFUSED(cache.row_stride = 31, ARGUMENT, "cache.row_stride is 31");
    REFUSED(cache.page_stride = 511, ARGUMENT, "cache.page_stride is 511");
    REFUSED(cache.page_stride = INT64_MAX, UNSUPPORTED, "cache.page_stride is 9223372036854775807");
    REFUSED((cache.layout = HIPKV_KV_HND, cache.head_stride = 255), ARGUMENT, "head_stride is 255");
    REFUSED((cache.layout = HIPKV_KV_ROCM_PAGED, cache.key_dim = 24), ARGUMENT,
            "cache.key_dim is 24; expected a multiple of 16");
    REFUSED((cache.layout = HIPKV_KV_ROCM_PAGED, cache.row_stride = 16), ARGUMENT,
            "cache.row_stride is 16; expected 0");
    REFUSED((cache.layout = HIPKV_KV_SHUFFLED, cache.page_size = 8), ARGUMENT,
            "cache.page_size is 8; expected a multiple of 16");
    REFUSED(cache.layout = HIPKV_KV_COMBINED, ARGUMENT, "cache.values is set");
    REFUSED(cache.value_scales = (hipkv_tensor){0}, ARGUMENT, "cache.value_scales is missing");
    REFUSED(cache.key_scales.shape[2] = 8, ARGUMENT, "expected [2, 2, 16]");
    REFUSED(cache.key_scales.strides[1] = 0, ARGUMENT, "cache.key_scales has stride 0");
    REFUSED(cache.key_scales = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 3), ARGUMENT,
            "cache.key_scales has shape [3]; expected [2]");
    REFUSED(bad.keys.dtype = HIPKV_FP8_E4M3, UNSUPPORTED, "keys has type fp8_e4m3");
    REFUSED(bad.values.shape[1] = 1, ARGUMENT, "values has shape [2, 1, 16]");
    REFUSED(bad.scaling.divisor = 1, ARGUMENT, "scaling.divisor is 1");

    cache = good;
    const hipkv_kv_get_args get = new_get(&cache, set.slots);
    ASSERT_CHANGE_REFUSED(kv_get, get, bad.keys.strides[1] = 0, ARGUMENT, "keys has stride 0");
    ASSERT_CHANGE_REFUSED(kv_get, get, bad.keys.strides[0] = 16, ARGUMENT,
                          "keys has elements that share memory");
    ASSERT_CHANGE_REFUSED(kv_get, get, bad.values.strides[1] = -15, ARGUMENT,
                          "values has elements that share memory");
    ASSERT_AGREES(kv_set, &set, NULL);
}
