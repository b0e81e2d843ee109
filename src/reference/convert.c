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
    return (float)read_number(number.dtype, number.host) * (number.is_scaled ? number.scale : 1);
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

int64_t rotation_position(const hipkv_rotation *rotation, const hipkv_launch *launch, int64_t row) {
    const int64_t position = get_index(&rotation->positions, row, 0);
    return is_in_range(position, rotation->cos_sin.shape[0], launch, HIPKV_FAULT_POSITION, row, 0)
               ? position
               : -1;
}

void read_head(const hipkv_tensor *tensor, int64_t row, int64_t head, uint32_t *numbers) {
    for (int64_t i = 0; i < tensor->shape[tensor->rank - 1]; i++)
        numbers[i] =
            encode_number(tensor->dtype, tensor->rank == 2 ? get_value(tensor, row, i, 0)
                                                           : get_value(tensor, row, head, i));
}

void rotate_head(const hipkv_rotation *rotation, int64_t position, hipkv_dtype dtype,
                 uint32_t *numbers) {
    const int64_t pairs = rotation->cos_sin.shape[1] / 2;
    const bool is_adjacent = rotation->pairing == HIPKV_PAIRING_ADJACENT;
    for (int64_t i = 0; i < pairs; i++) {
        uint32_t *first = &numbers[is_adjacent ? 2 * i : i],
                 *second = first + (is_adjacent ? 1 : pairs);
        const float x = (float)decode_number(dtype, *first),
                    y = (float)decode_number(dtype, *second);
        *first = *second = 0;
        if (position < 0)
            continue;
        const float cosine = (float)get_value(&rotation->cos_sin, position, i, 0);
        const float sine = (float)get_value(&rotation->cos_sin, position, pairs + i, 0);
        *first = encode_number(dtype, x * cosine - y * sine);
        *second = encode_number(dtype, y * cosine + x * sine);
    }
}

void normalize_row(const hipkv_norm *norm, const hipkv_tensor *tensor, int64_t row,
                   uint32_t *normalized) {
    const int64_t width = tensor->shape[1];
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < width && norm->kind == HIPKV_NORM_LAYER; i++)
        sum += get_value(tensor, row, i, 0);
    const float mean = (float)(sum / (double)width);
    for (int64_t i = 0; i < width; i++)
        squares += pow(get_value(tensor, row, i, 0) - mean, 2);
    const float factor = 1 / sqrtf((float)(squares / (double)width) + (float)norm->epsilon);
    for (int64_t i = 0; i < width; i++) {
        float value = ((float)get_value(tensor, row, i, 0) - mean) * factor *
                      (float)get_value(&norm->weight, i, 0, 0);
        if (norm->bias.data)
            value += (float)get_value(&norm->bias, i, 0, 0);
        normalized[i] = encode_number(tensor->dtype, value);
    }
}
