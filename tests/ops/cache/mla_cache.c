/* MLA set and get where no element changes type. */
#include "check.h"

TestSuite(mla_cache, .fini = mirror_free_all);

enum { NOPE = 512, ROPE = 64 };

static hipkv_cache plain_cache(hipkv_dtype dtype, int32_t page_size, int64_t num_pages) {
    return HIPKV_MAKE(hipkv_cache, .dtype = dtype, .page_size = page_size, .num_pages = num_pages,
                      .nope_dim = NOPE, .rope_dim = ROPE);
}

static hipkv_tensor new_part(const hipkv_cache *cache, tensor_layout layout, int64_t rows,
                             int32_t width) {
    return width ? NEW_TENSOR(cache->dtype, layout, rows, width) : (hipkv_tensor){0};
}

static hipkv_mla_get_args new_get(const hipkv_cache *cache, hipkv_tensor slots,
                                  tensor_layout layout) {
    return HIPKV_MAKE(hipkv_mla_get_args, .cache = cache, .slots = slots,
                      .nope = new_part(cache, layout, slots.shape[0], cache->nope_dim),
                      .rope = new_part(cache, layout, slots.shape[0], cache->rope_dim));
}

static hipkv_mla_set_args new_set(const hipkv_cache *cache, hipkv_tensor slots,
                                  tensor_layout layout) {
    const hipkv_mla_get_args parts = new_get(cache, slots, layout);
    return HIPKV_MAKE(hipkv_mla_set_args, .cache = cache, .slots = slots,
                      .nope = fill_bits(parts.nope),
                      .rope = cache->rope_dim ? fill_bits(parts.rope) : parts.rope);
}

static size_t row_bytes(const hipkv_tensor *dense) {
    return (size_t)dense->shape[1] * hipkv_dtype_size(dense->dtype);
}

static bool have_same_rows(const hipkv_tensor *a, const hipkv_tensor *b, int64_t rows) {
    return !a->data ||
           !memcmp(mirror_host(a->data), mirror_host(b->data), (size_t)rows * row_bytes(a));
}

static bool holds_only(const void *device, size_t bytes, int value) {
    const uint8_t *host = mirror_host(device);
    return host[0] == value && !memcmp(host, host + 1, bytes - 1);
}

static bool is_untouched(const hipkv_cache *cache, int64_t slot) {
    return holds_only(cache_row(cache, slot), cache_row_bytes(cache), MIRROR_SENTINEL);
}

static bool holds_row(const hipkv_mla_set_args *set, int64_t slot, int64_t row) {
    return !memcmp(mirror_host(cache_row(set->cache, slot)), host_element(&set->nope, row, 0, 0),
                   row_bytes(&set->nope));
}

static void assert_round_trip(const hipkv_mla_set_args *set, const hipkv_mla_get_args *get,
                              const hipkv_launch *launch) {
    ASSERT_AGREES(mla_set, set, launch);
    ASSERT_AGREES(mla_get, get, launch);
    cr_assert(have_same_rows(&set->nope, &get->nope, set->slots.shape[0]));
    cr_assert(have_same_rows(&set->rope, &get->rope, set->slots.shape[0]));
}

/* Random bits hold every kind of NaN, which a copy through floats would change. */
Test(mla_cache, every_size_and_pattern_is_bit_exact_with_pdl_on_or_off) {
    enum { POOL_ROWS = 50000, MOST = 4096 };
    enum { SEQUENTIAL, SHUFFLED, SHUFFLED_WITH_PDL };
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP8_E4M3) {
        hipkv_cache cache = plain_cache(dtype, 1, POOL_ROWS);
        allocate_cache(&cache, 0);
        random_bytes(mirror_host(cache.data), cache_bytes(&cache));
        hipkv_tensor slots = NEW_TENSOR(HIPKV_INT64, LAYOUT_DENSE, MOST);
        const hipkv_mla_get_args sources = new_get(&cache, slots, LAYOUT_DENSE);
        hipkv_mla_get_args get = new_get(&cache, slots, LAYOUT_DENSE);
        FOR_EACH (int64_t, rows, 4, 64, 128, 256, 511, 512, 1024, MOST)
            FOR_EACH (int, pattern, SEQUENTIAL, SHUFFLED, SHUFFLED_WITH_PDL) {
                const bool has_pdl = pattern == SHUFFLED_WITH_PDL;
                if (has_pdl && rows != 4 && rows != 511 && rows != 512 && rows != MOST)
                    continue;
                slots.shape[0] = rows;
                fill_distinct(slots, POOL_ROWS);
                for (int64_t i = 0; i < rows && pattern == SEQUENTIAL; i++)
                    set_index(&slots, i, 0, i);
                random_bytes(mirror_host(sources.nope.data),
                             (size_t)rows * row_bytes(&sources.nope));
                random_bytes(mirror_host(sources.rope.data),
                             (size_t)rows * row_bytes(&sources.rope));
                const hipkv_mla_set_args set =
                    HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = slots,
                               .nope = sources.nope, .rope = sources.rope);
                get.slots = slots;
                assert_round_trip(
                    &set, &get, &HIPKV_MAKE(hipkv_launch, .flags = has_pdl ? HIPKV_LAUNCH_PDL : 0));
            }
        mirror_free_all();
    }
}

Test(mla_cache, any_width_layout_and_alignment_works) {
    static const int32_t widths[][2] = {{512, 64}, {512, 0}, {448, 64}, {1, 0}, {13, 7}, {4096, 8}};
    for (int i = 0; i < COUNT_OF(widths); i++)
        for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++)
            FOR_EACH (hipkv_dtype, dtype, HIPKV_FP16, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP32)
                FOR_EACH (int, misalignment, 0, 1) {
                    hipkv_cache cache = plain_cache(dtype, 33, 3);
                    cache.nope_dim = widths[i][0];
                    cache.rope_dim = widths[i][1];
                    cache.row_stride = cache.nope_dim + cache.rope_dim + 16 * (int)(layout % 2);
                    cache.page_stride = 40 * cache.row_stride;
                    allocate_cache(&cache, misalignment);
                    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
                    const hipkv_tensor slots = NEW_INDICES(HIPKV_INT32, 98, -1, 0, 99, 33, 1000);
                    const hipkv_mla_set_args set = new_set(&cache, slots, layout);
                    ASSERT_AGREES(mla_set, &set, &launch);
                    ASSERT_FAULT(&launch, HIPKV_FAULT_SLOT, 3, 0);
                    const hipkv_mla_get_args get = new_get(&cache, slots, layout);
                    ASSERT_AGREES(mla_get, &get, &launch);
                    mirror_free_all();
                }
}

Test(mla_cache, rope_free_rows_need_no_rope_tensor) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP8_E4M3) {
        hipkv_cache cache = plain_cache(dtype, 640, 2);
        cache.rope_dim = 0;
        allocate_cache(&cache, 0);
        const hipkv_tensor slots = NEW_INDICES(HIPKV_INT64, 1279, 0, 640, 639);
        hipkv_mla_set_args set = new_set(&cache, slots, LAYOUT_DENSE);
        const hipkv_mla_get_args get = new_get(&cache, slots, LAYOUT_DENSE);
        assert_round_trip(&set, &get, NULL);
        set.rope = hipkv_tensor_2d(NULL, dtype, 4, 0);
        assert_round_trip(&set, &get, NULL);
    }
}

Test(mla_cache, page_and_row_strides_are_the_callers) {
    hipkv_cache cache = plain_cache(HIPKV_BF16, 16, 2);
    cache.page_stride = INT64_C(2) * 16 * 576;
    allocate_cache(&cache, 0);
    uint16_t *elements = mirror_host(cache.data);
    elements[19008] = 0x1234;
    hipkv_mla_get_args get = new_get(&cache, NEW_INDICES(HIPKV_INT32, 17), LAYOUT_DENSE);
    ASSERT_AGREES(mla_get, &get, NULL);
    cr_assert_eq(*(uint16_t *)mirror_host(get.nope.data), 0x1234);

    FOR_EACH (int32_t, stride, 132, 584) {
        cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_UINT8, .page_size = 4, .num_pages = 1,
                           .nope_dim = stride);
        allocate_cache(&cache, 0);
        random_bytes(mirror_host(cache.data), cache_bytes(&cache));
        get = new_get(&cache, NEW_INDICES(HIPKV_INT32, 1, 2, 3), LAYOUT_DENSE);
        ASSERT_AGREES(mla_get, &get, NULL);
        cr_assert_arr_eq(mirror_host(get.nope.data), (char *)mirror_host(cache.data) + stride,
                         (size_t)3 * stride);
    }
}

static void assert_far_rows_round_trip(const hipkv_cache *cache, hipkv_tensor slots) {
    for (int64_t i = 0; i < slots.shape[0]; i++)
        watch_cache_row(cache, get_index(&slots, i, 0));
    FOR_EACH (int, misalignment, 0, 1) {
        hipkv_cache shifted = *cache;
        shifted.data = (char *)cache->data + misalignment * hipkv_dtype_size(cache->dtype);
        const hipkv_mla_set_args set = new_set(&shifted, slots, LAYOUT_DENSE);
        const hipkv_mla_get_args get = new_get(&shifted, slots, LAYOUT_DENSE);
        assert_round_trip(&set, &get, NULL);
    }
    mirror_free_all();
}

Test(mla_cache, rows_past_32_bit_offsets_are_reached) {
    hipkv_cache cache = plain_cache(HIPKV_FP8_E4M3, 1, 3728272);
    cache.data = mirror_alloc_unwatched(cache_bytes(&cache));
    cr_assert_eq(cache_row(&cache, 3728271) - (char *)cache.data, INT64_C(2147484096));
    assert_far_rows_round_trip(&cache, NEW_INDICES(HIPKV_INT32, 0, 3728270, 3728271));

    /* Past 2^31 elements, which is 4 GiB, and past 2^32 elements. */
    cache = plain_cache(HIPKV_BF16, 64, 116510);
    cache.data = mirror_alloc_unwatched(cache_bytes(&cache));
    assert_far_rows_round_trip(
        &cache, NEW_INDICES(HIPKV_INT32, 0, 1, 3728270, 3728271, 7456540, 7456541, 7456639));

    FOR_EACH (int64_t, page_stride, 1 << 20, 1002240) {
        cache = plain_cache(HIPKV_FP8_E4M3, 1, 4287);
        cache.page_stride = page_stride;
        cache.data = mirror_alloc_unwatched(cache_bytes(&cache));
        assert_far_rows_round_trip(&cache,
                                   NEW_INDICES(HIPKV_INT64, 0, 2047, 2048, 4096, 2142, 2143, 4286));
    }

    /* A small pool, whose middle row lies across a 4 GiB address boundary. */
    const uint64_t four_gib = UINT64_C(1) << 32, margin = 1 << 20;
    cache = plain_cache(HIPKV_BF16, 1, 910);
    char *start = (char *)mirror_alloc_unwatched(four_gib + 2 * margin) + margin;
    cache.data = start + -(uintptr_t)start % four_gib - (455 * 1152 + 576);
    assert_far_rows_round_trip(&cache, NEW_INDICES(HIPKV_INT32, 0, 454, 455, 456, 909));
}

Test(mla_cache, tensors_past_32_bit_offsets_are_reached) {
    const int64_t stride = (INT64_C(1) << 30) + 1024;
    hipkv_cache cache = plain_cache(HIPKV_BF16, 4, 1);
    cache.rope_dim = 0;
    allocate_cache(&cache, 0);
    hipkv_tensor far = hipkv_tensor_2d(mirror_alloc_unwatched((size_t)(2 * stride + NOPE) * 2),
                                       HIPKV_BF16, 3, NOPE);
    far.strides[0] = stride;
    for (int64_t row = 0; row < 3; row++)
        mirror_watch(device_element(&far, row, 0, 0), row_bytes(&far));
    const hipkv_mla_set_args set =
        HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = NEW_INDICES(HIPKV_INT32, 3, 0, 1),
                   .nope = fill_bits(far));
    ASSERT_AGREES(mla_set, &set, NULL);
    const hipkv_mla_get_args get =
        HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache, .slots = NEW_INDICES(HIPKV_INT32, 0, 1, 3),
                   .nope = far);
    ASSERT_AGREES(mla_get, &get, NULL);
}

Test(mla_cache, more_rows_than_a_16_bit_grid_dimension) {
    enum { ROWS = 70000 };
    hipkv_cache cache = plain_cache(HIPKV_BF16, 16, ROWS / 16);
    cache.nope_dim = cache.rope_dim = 8;
    allocate_cache(&cache, 0);
    const hipkv_tensor slots = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_STRIDED, ROWS), ROWS);
    const hipkv_mla_set_args set = new_set(&cache, slots, LAYOUT_DENSE);
    const hipkv_mla_get_args get = new_get(&cache, slots, LAYOUT_DENSE);
    assert_round_trip(&set, &get, NULL);
}

Test(mla_cache, padding_is_skipped_or_zeroed) {
    hipkv_cache cache = plain_cache(HIPKV_BF16, 4, 2);
    allocate_cache(&cache, 0);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    /* 2^32 + 1 would pass for slot 1 in 32 bits. */
    const hipkv_tensor slots =
        NEW_INDICES(HIPKV_INT64, -1, INT64_MIN, 7, (INT64_C(1) << 32) + 1, 8, INT64_MAX);
    const hipkv_mla_set_args set = new_set(&cache, slots, LAYOUT_DENSE);
    ASSERT_AGREES(mla_set, &set, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_SLOT, 3, 0);
    cr_assert(holds_row(&set, 7, 2));
    cr_assert(holds_only(cache.data, 7 * cache_row_bytes(&cache), MIRROR_SENTINEL));

    const hipkv_launch reading = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    const hipkv_mla_get_args get = new_get(&cache, slots, LAYOUT_DENSE);
    ASSERT_AGREES(mla_get, &get, &reading);
    ASSERT_FAULT(&reading, HIPKV_FAULT_SLOT, 3, 0);
    FOR_EACH (int64_t, row, 0, 1, 3, 4, 5)
        cr_assert(holds_only(device_element(&get.nope, row, 0, 0), row_bytes(&get.nope), 0));
}

Test(mla_cache, only_live_rows_are_moved) {
    FOR_EACH (int32_t, live, INT32_MIN, 0, 5, 8, INT32_MAX) {
        hipkv_cache cache = plain_cache(HIPKV_BF16, 8, 1);
        allocate_cache(&cache, 0);
        const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
        const hipkv_tensor slots = NEW_INDICES(HIPKV_INT32, 0, 1, 2, 3, 4, 5, 6, 1000);
        hipkv_mla_set_args set = new_set(&cache, slots, LAYOUT_DENSE);
        hipkv_mla_get_args get = new_get(&cache, slots, LAYOUT_DENSE);
        set.live_count = get.live_count = new_count(live);
        ASSERT_AGREES(mla_set, &set, &launch);
        ASSERT_AGREES(mla_get, &get, &launch);
        for (int row = 0; row < 7; row++) {
            cr_assert(row < live ? holds_row(&set, row, row) : is_untouched(&cache, row));
            cr_assert_eq(holds_only(device_element(&get.rope, row, 0, 0), row_bytes(&get.rope), 0),
                         row >= live);
        }
        ASSERT_FAULT(&launch, live < 8 ? HIPKV_FAULT_NONE : HIPKV_FAULT_SLOT, live < 8 ? 0 : 7, 0);
    }
}

Test(mla_cache, the_slots_say_how_many_rows_there_are) {
    hipkv_cache cache = plain_cache(HIPKV_BF16, 8, 1);
    allocate_cache(&cache, 0);
    hipkv_mla_set_args set =
        new_set(&cache, NEW_INDICES(HIPKV_INT64, 0, 1, 2, 3, 4, 5, 6, 7), LAYOUT_DENSE);
    set.slots.shape[0] = 5;
    ASSERT_AGREES(mla_set, &set, NULL);
    for (int row = 0; row < 8; row++)
        cr_assert(row < 5 ? holds_row(&set, row, row) : is_untouched(&cache, row));
}

Test(mla_cache, a_reserved_slot_is_skipped_only_on_request) {
    hipkv_cache cache = plain_cache(HIPKV_BF16, 8, 1);
    allocate_cache(&cache, 0);
    hipkv_mla_set_args set = new_set(&cache, NEW_INDICES(HIPKV_INT64, 7, 0, 0), LAYOUT_DENSE);
    memset(host_element(&set.nope, 1, 0, 0), 0xFF, 2 * row_bytes(&set.nope));
    memset(host_element(&set.rope, 1, 0, 0), 0xFF, 2 * row_bytes(&set.rope));
    set.flags = HIPKV_WRITE_SKIP_RESERVED;
    ASSERT_AGREES(mla_set, &set, NULL);
    cr_assert(holds_row(&set, 7, 0) && is_untouched(&cache, 0));
    set.flags = 0;
    ASSERT_AGREES(mla_set, &set, NULL);
    cr_assert(holds_only(cache.data, cache_row_bytes(&cache), 0xFF));
}

/* A get lets the next kernel start at once, and its last row makes the slot and the source that
 * the set then reads. */
Test(mla_cache, pdl_waits_for_slots_and_sources) {
    enum { ROWS = 4096, WIDTH = 128 };
    hipkv_cache from = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_INT32, .page_size = 16,
                                  .num_pages = 1, .nope_dim = WIDTH),
                to = from;
    allocate_cache(&from, 0);
    allocate_cache(&to, 0);
    *(int32_t *)mirror_host(from.data) = 9;
    const hipkv_tensor zeros = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS);
    memset(mirror_host(zeros.data), 0, ROWS * sizeof(int32_t));
    const hipkv_mla_get_args get = new_get(&from, zeros, LAYOUT_STRIDED);
    set_index(&get.nope, ROWS - 1, 0, 3);
    hipkv_tensor last = get.nope;
    last.data = device_element(&get.nope, ROWS - 1, 0, 0);
    last.shape[0] = 1;
    const hipkv_mla_set_args set =
        HIPKV_MAKE(hipkv_mla_set_args, .cache = &to,
                   .slots = hipkv_tensor_1d(last.data, HIPKV_INT32, 1), .nope = last);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .flags = HIPKV_LAUNCH_PDL);
    mirror_upload();
    ASSERT_SUCCESS(hipkv_mla_get(&get, &launch));
    ASSERT_SUCCESS(hipkv_mla_set(&set, &launch));
    reference_mla_get(&get, &launch);
    reference_mla_set(&set, &launch);
    ASSERT_NONE(mirror_difference());
    cr_assert(is_untouched(&to, 3) && !is_untouched(&to, 9));
}

Test(mla_cache, no_rows_and_queries_need_no_memory) {
    const hipkv_cache cache = plain_cache(HIPKV_BF16, 64, 100);
    FOR_EACH (int64_t, rows, 0, 1000) {
        const hipkv_mla_get_args get = HIPKV_MAKE(
            hipkv_mla_get_args, .cache = &cache, .slots = hipkv_tensor_1d(NULL, HIPKV_INT64, rows),
            .nope = hipkv_tensor_2d(NULL, HIPKV_BF16, rows, NOPE),
            .rope = hipkv_tensor_2d(NULL, HIPKV_BF16, rows, ROPE));
        const hipkv_mla_set_args set =
            HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = get.slots, .nope = get.nope,
                       .rope = get.rope);
        hipkv_plan plan = HIPKV_INIT(hipkv_plan);
        const hipkv_launch query = HIPKV_MAKE(hipkv_launch, .plan = &plan);
        ASSERT_SUCCESS(hipkv_mla_set(&set, &query));
        cr_assert_str_eq(plan.kernel, rows ? "mla_set" : "");
        ASSERT_SUCCESS(hipkv_mla_get(&get, &query));
        cr_assert_str_eq(plan.kernel, rows ? "mla_get" : "");
        cr_assert_eq(hipkv_mla_set(&set, NULL), rows ? HIPKV_ERROR_ARGUMENT : HIPKV_SUCCESS);
        cr_assert_eq(hipkv_mla_get(&get, NULL), rows ? HIPKV_ERROR_ARGUMENT : HIPKV_SUCCESS);
    }
    cr_assert_eq(hipGetLastError(), hipSuccess);
}

Test(mla_cache, bad_arguments_are_named) {
    hipkv_cache good_cache = plain_cache(HIPKV_BF16, 4, 2);
    allocate_cache(&good_cache, 0);
    const hipkv_tensor slots = NEW_INDICES(HIPKV_INT32, 0, 1);
    const hipkv_mla_set_args good = new_set(&good_cache, slots, LAYOUT_DENSE);
#define REFUSED(change, status, fragment)                                                          \
    do {                                                                                           \
        hipkv_cache cache = good_cache;                                                            \
        hipkv_mla_set_args set = good;                                                             \
        set.cache = &cache;                                                                        \
        change;                                                                                    \
        ASSERT_REFUSED(HIPKV_ERROR_##status, fragment, hipkv_mla_set(&set, NULL));                 \
    } while (0)
    REFUSED(set.cache = NULL, ARGUMENT, "hipkv_mla_set: cache is null");
    REFUSED(set.flags = 1U << 31, ARGUMENT, "args.flags is 0x80000000");
    REFUSED(set.reserved_slot = 3, ARGUMENT, "HIPKV_WRITE_SKIP_RESERVED");
    REFUSED(set.slots.dtype = HIPKV_FP32, DTYPE, "slots has type fp32; expected int32 or int64");
    REFUSED(set.slots.rank = 2, ARGUMENT, "slots has 2 dimensions");
    REFUSED(set.nope.dtype = HIPKV_INT32, DTYPE, "nope has type int32");
    REFUSED(set.nope.shape[0] = 1, ARGUMENT, "nope has shape [1, 512]; expected [2 or more, 512]");
    REFUSED(set.rope.shape[1] = 32, ARGUMENT, "rope has shape [2, 32]");
    REFUSED(set.rope = (hipkv_tensor){0}, ARGUMENT, "rope is missing");
    REFUSED(set.nope.data = NULL, ARGUMENT, "nope is null");
    REFUSED(set.nope.data = (char *)set.nope.data + 1, ARGUMENT, "a multiple of 2 bytes");
    REFUSED(cache.data = NULL, ARGUMENT, "cache is null");
    REFUSED(cache.format = 99, UNSUPPORTED, "cache.format is 99");
    REFUSED(cache.page_size = 0, ARGUMENT, "cache.page_size is 0");
    REFUSED(cache.num_pages = INT64_C(1) << 29, UNSUPPORTED, "cache.num_pages is 536870912");
    REFUSED(cache.row_stride = 575, ARGUMENT, "cache.row_stride is 575");
    REFUSED(cache.page_stride = 4 * 576 - 1, ARGUMENT, "cache.page_stride is 2303");
    REFUSED(cache.scale = new_scale(2), ARGUMENT, "cache.scale is set");

    hipkv_mla_get_args get = new_get(&good_cache, slots, LAYOUT_DENSE);
    get.nope.strides[0] = 0;
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "nope has stride 0", hipkv_mla_get(&get, NULL));
    ASSERT_AGREES(mla_set, &good, NULL);
}
