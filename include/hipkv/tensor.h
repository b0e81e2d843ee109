/* Element types, and views of device memory. */
#ifndef HIPKV_TENSOR_H
#define HIPKV_TENSOR_H

#include "base.h"

typedef int32_t hipkv_dtype;
enum {
    HIPKV_DTYPE_NONE = 0,
    HIPKV_BF16 = 1,
    HIPKV_FP16 = 2,
    HIPKV_FP32 = 3,
    HIPKV_FP8_E4M3 = 4,      /* OCP: bias 7, largest value 448 */
    HIPKV_FP8_E4M3_FNUZ = 5, /* bias 8, largest value 240, no negative zero */
    HIPKV_FP8_E5M2 = 6,
    HIPKV_INT32 = 7,
    HIPKV_INT64 = 8,
    HIPKV_UINT8 = 9
};

/* Bytes in one element, or 0 for an unknown type. */
HIPKV_API size_t hipkv_dtype_size(hipkv_dtype dtype);

/* A short name such as "bf16", or "unknown". */
HIPKV_API const char *hipkv_dtype_name(hipkv_dtype dtype);

#define HIPKV_MAX_RANK 4

/* A view that owns nothing. A zeroed tensor is an optional argument left out. `data` needs only
 * the alignment of one element, and may be null when there are no elements. */
typedef struct hipkv_tensor {
    void *data;
    hipkv_dtype dtype;
    int32_t rank;
    int64_t shape[HIPKV_MAX_RANK];
    int64_t strides[HIPKV_MAX_RANK]; /* in elements; all zero means dense and row-major */
} hipkv_tensor;

/* Dense tensors. */
static inline hipkv_tensor hipkv_tensor_1d(void *data, hipkv_dtype dtype, int64_t length) {
    hipkv_tensor tensor = {data, dtype, 1, {length, 0, 0, 0}, {1, 0, 0, 0}};
    return tensor;
}

static inline hipkv_tensor hipkv_tensor_2d(void *data, hipkv_dtype dtype, int64_t rows,
                                           int64_t columns) {
    hipkv_tensor tensor = {data, dtype, 2, {rows, columns, 0, 0}, {columns, 1, 0, 0}};
    return tensor;
}

static inline hipkv_tensor hipkv_tensor_3d(void *data, hipkv_dtype dtype, int64_t rows,
                                           int64_t heads, int64_t columns) {
    hipkv_tensor tensor = {
        data, dtype, 3, {rows, heads, columns, 0}, {heads * columns, columns, 1, 0}};
    return tensor;
}

#endif
