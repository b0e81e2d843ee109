/* Small caches and rows for the tests of formats and layouts. */
#ifndef HK_TESTS_FORMAT_CHECK_H
#define HK_TESTS_FORMAT_CHECK_H

#include <math.h>

#include "index_check.h"

#define FOR_EACH_FORMAT(name)                                                                      \
    FOR_EACH (hipkv_format, name, HIPKV_FORMAT_PLAIN, HIPKV_FORMAT_DEEPSEEK_V32,                   \
              HIPKV_FORMAT_DEEPSEEK_V4)

static inline hipkv_cache allocated(hipkv_cache cache) {
    allocate_cache(&cache, 0);
    return cache;
}

static inline hipkv_tensor zero_rows(hipkv_dtype dtype, int64_t rows, int32_t width) {
    return width ? fill_value(NEW_TENSOR(dtype, LAYOUT_DENSE, rows, width), 0) : (hipkv_tensor){0};
}

static inline hipkv_mla_set_args set_of_zeros(const hipkv_cache *cache, hipkv_dtype dtype,
                                              hipkv_tensor slots) {
    return HIPKV_MAKE(hipkv_mla_set_args, .cache = cache, .slots = slots,
                      .nope = zero_rows(dtype, slots.shape[0], cache->nope_dim),
                      .rope = zero_rows(dtype, slots.shape[0], cache->rope_dim));
}

/* Its outputs hold the sentinel. */
static inline hipkv_mla_get_args blank_get(const hipkv_cache *cache, hipkv_dtype dtype,
                                           hipkv_tensor slots, int64_t rows) {
    return HIPKV_MAKE(hipkv_mla_get_args, .cache = cache, .slots = slots,
                      .nope = NEW_TENSOR(dtype, LAYOUT_DENSE, rows, cache->nope_dim),
                      .rope = NEW_TENSOR(dtype, LAYOUT_DENSE, rows, cache->rope_dim));
}

/* Each works on a matrix's mirror, from (row, column) on. */
#define PUT_VALUES(tensor, row, column, ...)                                                       \
    do {                                                                                           \
        const double given[] = {__VA_ARGS__};                                                      \
        for (int at = 0; at < COUNT_OF(given); at++)                                               \
            set_value(&(tensor), row, (column) + at, 0, given[at]);                                \
    } while (0)

#define ASSERT_VALUES(tensor, row, column, ...)                                                    \
    do {                                                                                           \
        const double expected[] = {__VA_ARGS__};                                                   \
        for (int at = 0; at < COUNT_OF(expected); at++) {                                          \
            const double held = get_value(&(tensor), row, (column) + at, 0);                       \
            cr_assert_eq(held, expected[at], "element %d is %g", at, held);                        \
        }                                                                                          \
    } while (0)

#define BYTES(...) (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__})

#define ASSERT_BYTES(device, ...) cr_assert(!memcmp(mirror_host(device), BYTES(__VA_ARGS__)))

#endif
