/* Small integer tensors, written out and compared by value. */
#ifndef HK_TESTS_INDEX_CHECK_H
#define HK_TESTS_INDEX_CHECK_H

#include <inttypes.h>

#include "check.h"

/* An int32 that nothing has written. */
enum { UNTOUCHED = MIRROR_SENTINEL * 0x01010101 };

#define INTS(...) NEW_INDICES(HIPKV_INT32, __VA_ARGS__)
#define INT_ROWS(rows, ...) in_rows(rows, INTS(__VA_ARGS__))
#define BLANK_INTS(...) NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, __VA_ARGS__)
#define TABLE(size, rows, ...)                                                                     \
    HIPKV_MAKE(hipkv_block_table, .page_size = (size), .pages = INT_ROWS(rows, __VA_ARGS__))

static inline hipkv_tensor in_rows(int64_t rows, hipkv_tensor vector) {
    return hipkv_tensor_2d(vector.data, vector.dtype, rows, vector.shape[0] / rows);
}

/* The mirror of a vector or matrix holds exactly these values, row after row. */
#define ASSERT_HOLDS(tensor, ...)                                                                  \
    do {                                                                                           \
        const int64_t expected[] = {__VA_ARGS__};                                                  \
        const int64_t width = (tensor).rank == 2 ? (tensor).shape[1] : 1;                          \
        cr_assert_eq((tensor).shape[0] * width, COUNT_OF(expected));                               \
        for (int at = 0; at < COUNT_OF(expected); at++) {                                          \
            const int64_t held = get_index(&(tensor), at / width, at % width);                     \
            cr_assert_eq(held, expected[at], #tensor "[%d] is %" PRId64, at, held);                \
        }                                                                                          \
    } while (0)

#endif
