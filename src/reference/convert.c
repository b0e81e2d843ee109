#include "reference/convert.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "reference/block_table.h"

stored_number tensor_number(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k) {
    return (stored_number){.dtype = tensor->dtype, .host = host_element(tensor, i, j, k)};
}

static float value_of(stored_number number) {
    if (!number.host)
        return 0;
    const double stored = number.is_e2m1 ? read_e2m1(number.host, number.column)
                                         : read_number(number.dtype, number.host);
    return (float)stored * (number.is_scaled ? number.scale : 1);
}

void convert_number(stored_number from, stored_number to, uint32_t flags) {
    const bool sanitizes = flags & HIPKV_WRITE_SANITIZE;
    if (from.dtype == to.dtype && !from.is_scaled && !to.is_scaled && !sanitizes) {
        memmove(to.host, from.host ? from.host : &(int64_t){0}, hipkv_dtype_size(to.dtype));
        return;
    }
    float value = value_of(from);
    if (sanitizes && isnan(value))
        value = 0;
    if (sanitizes && isinf(value) && !to.is_scaled)
        value = copysignf((float)fmin(largest_number(from.is_scaled ? HIPKV_FP32 : from.dtype),
                                      largest_number(to.dtype)),
                          value);
    if (to.is_e2m1)
        write_e2m1(to.host, to.column, value / to.scale);
    else
        write_number(to.dtype, to.host, to.is_scaled ? value / to.scale : value);
}

float scale_for_numbers(const stored_number *group, int count, hipkv_dtype dtype,
                        hipkv_scaling scaling) {
    float amax = scaling.least_amax;
    for (int i = 0; i < count; i++)
        if (isfinite(value_of(group[i])))
            amax = fmaxf(amax, fabsf(value_of(group[i])));
    if (scaling.divisor == 0)
        scaling.divisor = dtype == HIPKV_FP8_E4M3_FNUZ ? 224 : (float)largest_number(dtype);
    const float scale = fmaxf(amax / scaling.divisor, fmaxf(scaling.least_scale, FLT_MIN));
    const float power = ldexpf(1, ilogbf(scale));
    return scaling.is_power_of_two && power < scale ? 2 * power : scale;
}

int64_t written_slot(const hipkv_tensor *slots, uint32_t flags, int64_t reserved_slot,
                     int64_t bound, const hipkv_launch *launch, int64_t row) {
    const int64_t slot = get_index(slots, row, 0);
    if ((flags & HIPKV_WRITE_SKIP_RESERVED) && slot == reserved_slot)
        return -1;
    return is_in_range(slot, bound, launch, HIPKV_FAULT_SLOT, row, 0) ? slot : -1;
}

int64_t gathered_slot(const hipkv_tensor *slots, const hipkv_sequences *sequences,
                      int32_t page_size, int64_t num_pages, const hipkv_launch *launch, int64_t row,
                      int64_t rows) {
    if (!sequences)
        return written_slot(slots, 0, 0, page_size * num_pages, launch, row);
    const hipkv_block_table table = table_of_cache(sequences->table, page_size, num_pages);
    const int64_t count = sequences->indptr.shape[0] - 1;
    if (row == rows - 1 && get_index(&sequences->indptr, count, 0) > rows)
        note_fault(launch, HIPKV_FAULT_LENGTH, row, 0);
    for (int64_t request = 0; request < count; request++) {
        const int64_t first = get_index(&sequences->indptr, request, 0);
        const int64_t start =
            sequences->starts.data ? get_index(&sequences->starts, request, 0) : 0;
        if (first < 0 || start < 0 || row < first ||
            row >= get_index(&sequences->indptr, request + 1, 0))
            continue;
        const int64_t position = start > INT32_MAX ? start : start + row - first;
        return table_slot(&table, request, position, launch, row, 0);
    }
    return -1;
}

int64_t rotation_position(const hipkv_rotation *rotation, const hipkv_launch *launch, int64_t row,
                          int64_t group_size) {
    const int64_t own = get_index(&rotation->positions, row, 0);
    const int64_t position = own < 0 ? own : own / group_size * group_size;
    return is_in_range(position, rotation->cos_sin.shape[0], launch, HIPKV_FAULT_POSITION, row, 0)
               ? position
               : -1;
}

void read_values(const hipkv_tensor *tensor, int64_t row, int64_t head, float *values) {
    for (int64_t i = 0; i < tensor->shape[tensor->rank - 1]; i++)
        values[i] = (float)(tensor->rank == 2 ? get_value(tensor, row, i, 0)
                                              : get_value(tensor, row, head, i));
}

void round_values(hipkv_dtype dtype, float *values, int64_t width) {
    for (int64_t i = 0; i < width; i++)
        values[i] = (float)round_number(dtype, values[i]);
}

void rotate_values(const hipkv_rotation *rotation, int64_t position, float *values, int64_t width) {
    const int64_t pairs = rotation->cos_sin.shape[1] / 2;
    const bool is_adjacent = rotation->pairing == HIPKV_PAIRING_ADJACENT;
    if (position < 0) {
        memset(values, 0, (size_t)width * sizeof *values);
        return;
    }
    if (rotation->turns_last || width > HIPKV_INDEXER_DIM)
        values += width - 2 * pairs;
    for (int64_t i = 0; i < pairs; i++) {
        float *first = &values[is_adjacent ? 2 * i : i],
              *second = first + (is_adjacent ? 1 : pairs);
        const float x = *first, y = *second;
        const float cosine = (float)get_value(&rotation->cos_sin, position, i, 0);
        const float sine = (float)get_value(&rotation->cos_sin, position, pairs + i, 0);
        *first = x * cosine - y * sine;
        *second = y * cosine + x * sine;
    }
}

pair_weights inverse_weights(const hipkv_rotation *rotation, int64_t position, int64_t column,
                             int64_t width) {
    const int64_t turned = rotation->cos_sin.shape[1], pair = (column - (width - turned)) / 2;
    const double sine = get_value(&rotation->cos_sin, position, turned / 2 + pair, 0);
    return (pair_weights){get_value(&rotation->cos_sin, position, pair, 0),
                          column % 2 ? -sine : sine};
}

bool rotate_group(const hipkv_rotation *rotation, const hipkv_launch *launch, int64_t row,
                  int64_t group_size, float *values, int64_t width) {
    const int64_t position = rotation_position(rotation, launch, row, group_size);
    rotate_values(rotation, position, values, width);
    return position >= 0;
}

void normalize_values(const hipkv_norm *norm, float *values, int64_t width) {
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < width && norm->kind == HIPKV_NORM_LAYER; i++)
        sum += values[i];
    const float mean = (float)(sum / (double)width);
    for (int64_t i = 0; i < width; i++)
        squares += pow((double)values[i] - mean, 2);
    const float factor = 1 / sqrtf((float)(squares / (double)width) + (float)norm->epsilon);
    for (int64_t i = 0; i < width; i++) {
        values[i] = (values[i] - mean) * factor;
        if (norm->weight.data)
            values[i] *= (float)get_value(&norm->weight, i, 0, 0);
        if (norm->bias.data)
            values[i] += (float)get_value(&norm->bias, i, 0, 0);
    }
}
