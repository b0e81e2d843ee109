/* What the tests share. Criterion starts a process, and so a GPU context, for each test: a test
 * loops over its cases, and calls mirror_free_all between them. */
#ifndef HK_TESTS_CHECK_H
#define HK_TESTS_CHECK_H

#include <criterion/criterion.h>
#include <string.h>

#include "harness/samples.h"
#include "reference/reference.h"

#define FOR_EACH(type, name, ...)                                                                  \
    for (__typeof__(type) name##_values[] = {__VA_ARGS__}, *name##_at = name##_values, name;       \
         name##_at < name##_values + COUNT_OF(name##_values) && (name = *name##_at, true);         \
         name##_at++)

/* `problem` is null, or says what is wrong. */
#define ASSERT_NONE(problem)                                                                       \
    do {                                                                                           \
        const char *found = (problem);                                                             \
        cr_assert_null(found, "%s", found);                                                        \
    } while (0)

#define ASSERT_SUCCESS(call) ASSERT_NONE((call) == HIPKV_SUCCESS ? NULL : hipkv_last_error())

/* The operation leaves every byte of every buffer as its reference does. The mirrors then hold the
 * result, for comparing with values worked out on paper. */
#define ASSERT_AGREES(operation, args, launch) ASSERT_NONE(MIRROR_RUN(operation, args, launch))

/* The call fails with this status and text, and changes no byte. */
#define ASSERT_REFUSED(status, fragment, call)                                                     \
    do {                                                                                           \
        mirror_upload();                                                                           \
        cr_assert_str_eq(hipkv_status_name(call), hipkv_status_name(status));                      \
        cr_assert_not_null(strstr(hipkv_last_error(), fragment), "%s", hipkv_last_error());        \
        ASSERT_NONE(mirror_difference());                                                          \
    } while (0)

/* With `change` made to its copy `bad`, the call `good` is refused. */
#define ASSERT_CHANGE_REFUSED(operation, good, change, status, fragment)                           \
    do {                                                                                           \
        hipkv_##operation##_args bad = good;                                                       \
        change;                                                                                    \
        ASSERT_REFUSED(HIPKV_ERROR_##status, fragment, hipkv_##operation(&bad, NULL));             \
    } while (0)

#define ASSERT_FAULT(launch, fault_kind, fault_row, fault_column)                                  \
    do {                                                                                           \
        const hipkv_fault_info info = hipkv_decode_fault(                                          \
            *(hipkv_fault *)mirror_download((launch)->fault, sizeof(hipkv_fault)));                \
        cr_assert(info.kind == (fault_kind) && info.row == (fault_row) &&                          \
                      info.column == (fault_column),                                               \
                  "fault of kind %d at (%d, %d)", info.kind, info.row, info.column);               \
    } while (0)

/* A copy of a dense tensor of a few rows, whose last row starts more than 4 GiB after its first. */
static inline hipkv_tensor spread(hipkv_tensor near) {
    const size_t size = hipkv_dtype_size(near.dtype), gaps = (size_t)near.shape[0] - 1;
    const size_t row_bytes = (size_t)near.strides[0] * size;
    const size_t stride = ((size_t)4 << 30) / gaps / 1024 * 1024 + 1024;
    hipkv_tensor far = near;
    far.strides[0] = (int64_t)(stride / size);
    far.data = mirror_alloc_unwatched(gaps * stride + row_bytes);
    for (int64_t row = 0; row < near.shape[0]; row++) {
        mirror_watch(device_element(&far, row, 0, 0), row_bytes);
        memcpy(host_element(&far, row, 0, 0), host_element(&near, row, 0, 0), row_bytes);
    }
    return far;
}

#endif
