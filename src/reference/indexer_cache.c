#include <math.h>
#include <string.h>

#include "reference/convert.h"
#include "reference/mxfp4.h"
#include "reference/selection.h"

enum { MOST_WIDTH = HIPKV_INDEXER_DIM };

void rotate_by_hadamard(float *values, int width, hipkv_dtype dtype) {
    for (int stride = 1; stride < width; stride *= 2)
        for (int d = 0; d < width; d++)
            if (d / stride % 2 == 0) {
                const float a = values[d], b = values[d + stride];
                values[d] = a + b;
                values[d + stride] = a - b;
            }
    for (int d = 0; d < width; d++)
        values[d] = (float)round_number(dtype, values[d] * (float)(1 / sqrt(width)));
}

static float scale_for_row(const float *values, int width, hipkv_dtype dtype,
                           hipkv_scaling scaling) {
    stored_number numbers[MOST_WIDTH] = {0};
    for (int d = 0; d < width; d++)
        numbers[d] = (stored_number){.dtype = HIPKV_FP32, .host = (void *)&values[d]};
    if (scaling.least_amax == 0)
        scaling.least_amax = 1e-4F;
    return scale_for_numbers(numbers, width, dtype, scaling);
}

void write_indexer_key(const hipkv_cache *cache, const hipkv_cache *scale_cache, int64_t slot,
                       const float *values, hipkv_scaling scaling) {
    if (is_mxfp4(cache->format)) {
        const mxfp4_row key = mxfp4_in_cache(cache, scale_cache, slot);
        write_mxfp4(&key, values, scaling);
        return;
    }
    const int width = cache->nope_dim;
    const float scale = scale_for_row(values, width, cache->dtype, scaling);
    write_number(HIPKV_FP32, mirror_host(cache_row_scales(cache, slot)), scale);
    for (int d = 0; d < width; d++)
        write_number(cache->dtype, mirror_host(cache_element(cache, slot, d)), values[d] / scale);
}

/* A key, or a head of a query, ready to be quantised. False and zeros if its position is padding.
 */
static bool prepare_row(const hipkv_tensor *tensor, int64_t row, int64_t head, uint32_t flags,
                        const hipkv_norm *norm, const hipkv_rotation *rotation,
                        const hipkv_launch *launch, float *values) {
    const int width = (int)tensor->shape[tensor->rank - 1];
    read_values(tensor, row, head, values);
    if (norm)
        normalize_values(norm, values, width);
    round_values(tensor->dtype, values, width);
    const bool is_real = !rotation || rotate_group(rotation, launch, row, 1, values, width);
    round_values(tensor->dtype, values, width);
    if (flags & HIPKV_INDEXER_HADAMARD)
        rotate_by_hadamard(values, width, tensor->dtype);
    return is_real;
}

REFERENCE(indexer_set) {
    for (int64_t row = 0; row < count_live(args->live_count, args->slots.shape[0]); row++) {
        const int64_t slot = written_slot(&args->slots, args->flags, args->reserved_slot,
                                          cache_slots(args->cache), launch, row);
        float values[MOST_WIDTH] = {0};
        if (prepare_row(&args->keys, row, 0, args->flags, args->norm, args->rotation, launch,
                        values) &&
            slot >= 0)
            write_indexer_key(args->cache, args->scale_cache, slot, values, args->scaling);
    }
}

static void get_mxfp4(const hipkv_indexer_get_args *args, int64_t row, int64_t slot) {
    const mxfp4_row to = mxfp4_in_tensors(&args->keys, &args->scales, row, 0);
    const mxfp4_row from = slot < 0 ? to : mxfp4_in_cache(args->cache, args->scale_cache, slot);
    for (int i = 0; i < MXFP4_BYTES; i++)
        *to.bytes[i] = slot < 0 ? 0 : *from.bytes[i];
}

REFERENCE(indexer_get) {
    const hipkv_cache *cache = args->cache;
    const int64_t rows = (args->sequences ? &args->keys : &args->slots)->shape[0], zero = 0;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t slot = row < count_live(args->live_count, rows)
                                 ? gathered_slot(&args->slots, args->sequences, cache->page_size,
                                                 cache->num_pages, launch, row, rows)
                                 : -1;
        if (is_mxfp4(cache->format)) {
            get_mxfp4(args, row, slot);
            continue;
        }
        for (int d = 0; d < cache->nope_dim; d++)
            memcpy(host_element(&args->keys, row, d, 0),
                   slot < 0 ? &zero : mirror_host(cache_element(cache, slot, d)), 1);
        memcpy(host_element(&args->scales, row, 0, 0),
               slot < 0 ? &zero : mirror_host(cache_row_scales(cache, slot)), sizeof(float));
    }
}

REFERENCE(indexer_quantize) {
    if (args->cache)
        reference_indexer_set(
            &HIPKV_MAKE(hipkv_indexer_set_args, .flags = args->flags, .cache = args->cache,
                        .scale_cache = args->scale_cache, .slots = args->slots, .keys = args->keys,
                        .norm = args->norm, .rotation = args->rotation, .scaling = args->scaling,
                        .reserved_slot = args->reserved_slot, .live_count = args->live_count),
            launch);
    const int width = (int)args->query.shape[2];
    const float factor = args->weight_factor == 0 ? 1 : (float)args->weight_factor;
    for (int64_t row = 0; row < count_live(args->live_count, args->query.shape[0]); row++)
        for (int64_t head = 0; head < args->query.shape[1]; head++) {
            float values[MOST_WIDTH] = {0};
            prepare_row(&args->query, row, head, args->flags, NULL, args->rotation, launch, values);
            float scale = 1;
            if (args->out_scales.dtype) {
                const mxfp4_row out = mxfp4_in_tensors(&args->out, &args->out_scales, row, head);
                write_mxfp4(&out, values, args->scaling);
            } else {
                scale = scale_for_row(values, width, args->out.dtype, args->scaling);
                for (int d = 0; d < width; d++)
                    set_value(&args->out, row, head, d, values[d] / scale);
            }
            const float weight =
                args->weights.data ? (float)get_value(&args->weights, row, head, 0) : 1;
            set_value(&args->out_weights, row, head, 0, scale * weight * factor);
        }
}
