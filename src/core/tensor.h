/* Checking tensors. */
#ifndef HK_CORE_TENSOR_H
#define HK_CORE_TENSOR_H

#include "core/call.h"

/* What a tensor may be: a set of element types, and how it is used. */
#define HK_TYPE(dtype) (UINT32_C(1) << (dtype))
enum {
    HK_INDEX_TYPES = HK_TYPE(HIPKV_INT32) | HK_TYPE(HIPKV_INT64),
    HK_16BIT_TYPES = HK_TYPE(HIPKV_BF16) | HK_TYPE(HIPKV_FP16),
    HK_E4M3_TYPES = HK_TYPE(HIPKV_FP8_E4M3) | HK_TYPE(HIPKV_FP8_E4M3_FNUZ),
    HK_FP8_TYPES = HK_E4M3_TYPES | HK_TYPE(HIPKV_FP8_E5M2),
    HK_FLOAT_TYPES = HK_16BIT_TYPES | HK_FP8_TYPES | HK_TYPE(HIPKV_FP32),
    HK_ALL_TYPES = HK_FLOAT_TYPES | HK_INDEX_TYPES | HK_TYPE(HIPKV_UINT8),
    HK_MATCHED = 1 << 28,
    HK_OPTIONAL = 1 << 29,
    HK_OUTPUT = 1 << 30
};
/* The type of another argument. Any other is a mistake, and not a kernel that is missing. */
#define HK_SAME_TYPE(dtype) (HK_TYPE(dtype) | HK_MATCHED)

/* Each extent is exact, HK_AT_LEAST(n) or HK_ANY. None may pass INT32_MAX. */
typedef struct hk_shape {
    int rank;
    int64_t extents[3];
} hk_shape;
#define HK_SHAPE(...)                                                                              \
    ((hk_shape){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
#define HK_AT_LEAST(extent) (-1 - (int64_t)(extent))
#define HK_ANY HK_AT_LEAST(0)

/* No tensor or cache spans more, so sums of a few offsets cannot overflow. */
#define HK_MAX_SPAN_BYTES (INT64_C(1) << 56)

/* All zeros if it is absent or was refused. */
typedef struct hk_tensor {
    hk_view view;
    int64_t shape[3];
} hk_tensor;

bool hk_is_given(const hipkv_tensor *tensor);

void hk_check_dtype(hk_call *call, const char *name, hipkv_dtype dtype, uint32_t allowed);

hk_tensor hk_check_tensor(hk_call *call, const char *name, const hipkv_tensor *tensor,
                          uint32_t allowed, hk_shape expected);

/* An int32 or int64 tensor of shape [length]. `usage` is HK_OPTIONAL, HK_OUTPUT, both or 0. */
static inline hk_view hk_check_index_vector(hk_call *call, const char *name,
                                            const hipkv_tensor *tensor, uint32_t usage,
                                            int64_t length) {
    return hk_check_tensor(call, name, tensor, HK_INDEX_TYPES | usage, HK_SHAPE(length)).view;
}

static inline bool hk_is_dense_int32(const hk_view *matrix) {
    return matrix->dtype == HIPKV_INT32 && matrix->strides[1] == sizeof(int32_t);
}

#endif
