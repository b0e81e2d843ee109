#include "reference/access.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

int64_t stride_of(const hipkv_tensor *tensor, int dimension) {
    if (dimension >= tensor->rank)
        return 0;
    int64_t dense_stride = 1;
    for (int i = 0; i < tensor->rank; i++) {
        if (tensor->strides[i])
            return tensor->strides[dimension];
        if (i > dimension)
            dense_stride *= tensor->shape[i];
    }
    return dense_stride;
}

char *device_element(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k) {
    const int64_t offset =
        i * stride_of(tensor, 0) + j * stride_of(tensor, 1) + k * stride_of(tensor, 2);
    return (char *)tensor->data + offset * (int64_t)hipkv_dtype_size(tensor->dtype);
}

void *host_element(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k) {
    return mirror_host(device_element(tensor, i, j, k));
}

int64_t get_index(const hipkv_tensor *tensor, int64_t i, int64_t j) {
    const void *at = host_element(tensor, i, j, 0);
    return tensor->dtype == HIPKV_INT64 ? *(const int64_t *)at : *(const int32_t *)at;
}

void set_index(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t value) {
    void *at = host_element(tensor, i, j, 0);
    if (tensor->dtype == HIPKV_INT64)
        *(int64_t *)at = value;
    else
        *(int32_t *)at = (int32_t)value;
}

double get_value(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k) {
    return read_number(tensor->dtype, host_element(tensor, i, j, k));
}

void set_value(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k, double value) {
    write_number(tensor->dtype, host_element(tensor, i, j, k), value);
}

void accept_row(const hipkv_tensor *tensor, int64_t row) {
    if (!tensor->data)
        return;
    const size_t size = hipkv_dtype_size(tensor->dtype);
    const int64_t heads = tensor->shape[1], columns = tensor->rank == 3 ? tensor->shape[2] : 1;
    const char *start = device_element(tensor, row, 0, 0);
    const size_t bytes =
        (size_t)(device_element(tensor, row, heads - 1, columns - 1) - start) + size;
    char *fetched = must_calloc(bytes, 1);
    HIP_MUST(hipDeviceSynchronize());
    HIP_MUST(hipMemcpy(fetched, start, bytes, hipMemcpyDefault));
    char *mirror = mirror_host(start);
    for (int64_t head = 0; head < heads; head++)
        for (int64_t column = 0; column < columns; column++) {
            const ptrdiff_t offset = device_element(tensor, row, head, column) - start;
            memcpy(mirror + offset, fetched + offset, size);
        }
    free(fetched);
}

double distance(double got, double expected) {
    if (got == expected || (isnan(got) && isnan(expected)))
        return 0;
    return isnan(got - expected) ? INFINITY : fabs(got - expected);
}

float get_scale(const float *scale) {
    return scale ? *(const float *)mirror_host(scale) : 1;
}

int64_t count_live(const int32_t *live_count, int64_t rows) {
    const int64_t count = live_count ? *(const int32_t *)mirror_host(live_count) : rows;
    return count < 0 ? 0 : count > rows ? rows : count;
}

void note_fault(const hipkv_launch *launch, hipkv_fault_kind kind, int64_t row, int64_t column) {
    if (!launch || !launch->fault)
        return;
    const int64_t columns = INT64_C(1) << 25;
    const int64_t position = row * columns + (column < columns ? column : columns - 1);
    const hipkv_fault fault = ((UINT64_C(1) << 56) - 1 - (uint64_t)position) * 256 + (uint64_t)kind;
    hipkv_fault *record = mirror_host(launch->fault);
    if (fault > *record)
        *record = fault;
}

bool is_in_range(int64_t index, int64_t bound, const hipkv_launch *launch, hipkv_fault_kind kind,
                 int64_t row, int64_t column) {
    if (index >= bound)
        note_fault(launch, kind, row, column);
    return index >= 0 && index < bound;
}
