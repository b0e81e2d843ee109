#include "harness/draws.h"

bool one_in(int64_t cases) {
    return random_below(cases) == 0;
}

int64_t any_size(int64_t most) {
    return one_in(16) ? 0 : 1 + random_below(one_in(3) ? most : most / 16 + 1);
}

static hipkv_dtype any_index_type(void) {
    return one_in(2) ? HIPKV_INT32 : HIPKV_INT64;
}

hipkv_tensor any_tensor(hipkv_dtype dtype, int rank, const int64_t *shape) {
    hipkv_tensor tensor = new_tensor(dtype, (tensor_layout)random_below(LAYOUT_COUNT), rank, shape);
    if (shape[0] > 0 && one_in(6)) {
        tensor.data = device_element(&tensor, shape[0] - 1, 0, 0);
        tensor.strides[0] = -tensor.strides[0];
    }
    return tensor;
}

hipkv_tensor any_vector(int64_t length) {
    return any_tensor(any_index_type(), 1, &length);
}

hipkv_tensor any_matrix(int64_t rows, int64_t columns) {
    return any_tensor(any_index_type(), 2, (int64_t[]){rows, columns});
}

hipkv_tensor optional(hipkv_tensor tensor) {
    return one_in(3) ? (hipkv_tensor){0} : tensor;
}

const int32_t *any_live_count(int64_t rows) {
    return one_in(2) ? NULL
                     : new_count((int32_t)ONE_OF(random_below(rows + 1), rows - 1, rows, rows + 1,
                                                 ONE_OF(0, INT32_MIN, INT32_MAX)));
}

int64_t garbage(int64_t bound) {
    return ONE_OF(-1, -1, -2, INT32_MIN, INT64_MIN, bound, bound + 1, INT32_MAX - 1, INT32_MAX,
                  INT64_C(1) << 31, (INT64_C(1) << 32) + 1, INT64_MAX, (int64_t)random_bits());
}
