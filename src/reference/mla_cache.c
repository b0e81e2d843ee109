#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "reference/convert.h"
#include "reference/reference.h"

static int width_of(const hipkv_cache *cache) {
    return cache->nope_dim + cache->rope_dim;
}

static stored_number row_number(const hipkv_tensor *nope, const hipkv_tensor *rope, int64_t row,
                                int64_t column) {
    const int64_t nope_dim = nope->shape[1];
    return column < nope_dim ? tensor_number(nope, row, column, 0)
                             : tensor_number(rope, row, column - nope_dim, 0);
}

/* A plain cache's scale does not apply to rows of type `kept`. */
static stored_number cache_number(const hipkv_cache *cache, int64_t slot, int column,
                                  hipkv_dtype kept) {
    stored_number number = {.dtype = cache_element_dtype(cache, column),
                            .is_scaled = cache->format == HIPKV_FORMAT_PLAIN
                                             ? cache->scale && cache->dtype != kept
                                             : column < cache_scaled_columns(cache),
                            .is_e2m1 = layout_of(cache->format).has_e2m1,
                            .column = column};
    if (slot >= 0) {
        number.host = mirror_host(cache_element(cache, slot, column));
        number.scale = cache_element_scale(cache, slot, column);
    }
    return number;
}

static void write_scales(const hipkv_cache *cache, int64_t slot, const stored_number *row,
                         hipkv_scaling scaling) {
    uint8_t *scales = mirror_host(cache_row_scales(cache, slot));
    const format_layout layout = layout_of(cache->format);
    scaling.is_power_of_two |= layout.has_e8m0;
    if (scaling.least_amax == 0)
        scaling.least_amax = layout.least_amax;
    if (scaling.divisor == 0 && layout.has_e2m1)
        scaling.divisor = 6;
    memset(scales, 0, (size_t)layout.scales);
    memset((char *)mirror_host(cache_row(cache, slot)) + layout.row - layout.zeros, 0,
           (size_t)layout.zeros);
    for (int first = 0; first < cache_scaled_columns(cache); first += layout.group_width) {
        const float scale =
            scale_for_numbers(row + first, layout.group_width, cache->dtype, scaling);
        set_cache_scale(cache, slot, first / layout.group_width,
                        layout.has_e2m1 ? fmaxf(scale, 0x1p-9F) : scale);
    }
}

/* `keeps_codes`: numbers of the cache's own type are already under its scale. */
static void write_row(const hipkv_cache *cache, int64_t slot, const stored_number *row,
                      bool keeps_codes, hipkv_scaling scaling, uint32_t flags) {
    if (cache->format != HIPKV_FORMAT_PLAIN)
        write_scales(cache, slot, row, scaling);
    for (int column = 0; column < width_of(cache); column++)
        convert_number(
            row[column],
            cache_number(cache, slot, column, keeps_codes ? row[column].dtype : HIPKV_DTYPE_NONE),
            flags);
}

void write_mla_row(const hipkv_cache *cache, int64_t slot, const float *values,
                   hipkv_scaling scaling) {
    stored_number *numbers = must_calloc((size_t)width_of(cache), sizeof *numbers);
    for (int column = 0; column < width_of(cache); column++)
        numbers[column] = (stored_number){.dtype = HIPKV_FP32, .host = (void *)&values[column]};
    write_row(cache, slot, numbers, false, scaling, 0);
    free(numbers);
}

/* A row or a head after its norm, or its rotation at this position. Into host memory of four bytes
 * an element, as numbers of the tensor's type. */
static void transform(const hipkv_tensor *tensor, int64_t row, int64_t head, const hipkv_norm *norm,
                      const hipkv_rotation *rotation, int64_t position, uint32_t *numbers) {
    const int64_t width = tensor->shape[tensor->rank - 1];
    float *values = must_calloc((size_t)width, sizeof *values);
    read_values(tensor, row, head, values);
    if (norm)
        normalize_values(norm, values, width);
    else
        rotate_values(rotation, position, values, width);
    for (int64_t i = 0; i < width; i++)
        numbers[i] = encode_number(tensor->dtype, values[i]);
    free(values);
}

static void write_query(const hipkv_mla_set_args *args, stored_number from, int64_t row,
                        int64_t head, int64_t column) {
    stored_number to = tensor_number(&args->query_out, row, head, column);
    to.is_scaled = args->query_scale;
    to.scale = get_scale(args->query_scale);
    convert_number(from, to, 0);
}

static void write_normalized_head(const hipkv_mla_set_args *args, int64_t row, int64_t head,
                                  int64_t position) {
    const int nope_dim = args->cache->nope_dim, width = width_of(args->cache);
    float *values = must_calloc((size_t)width, sizeof *values);
    if (position >= 0) {
        read_values(&args->query_nope, row, head, values);
        read_values(&args->query, row, head, values + nope_dim);
        normalize_values(args->query_norm, values, width);
        rotate_values(args->rotation, position, values + nope_dim, width - nope_dim);
    }
    for (int i = 0; i < width; i++) {
        uint32_t number = encode_number(args->query.dtype, values[i]);
        write_query(args, (stored_number){.dtype = args->query.dtype, .host = &number}, row, head,
                    i);
    }
    free(values);
}

/* Writes the rotation's outputs, and leaves the key in `rotated`. */
static void rotate_row(const hipkv_mla_set_args *args, int64_t row, int64_t position,
                       uint32_t *rotated) {
    const hipkv_rotation *r = args->rotation;
    const int joined = args->query_nope.data ? args->cache->nope_dim : 0;
    for (int64_t head = 0; head < args->query.shape[1]; head++) {
        if (args->query_norm) {
            write_normalized_head(args, row, head, position);
            continue;
        }
        transform(&args->query, row, head, NULL, r, position, rotated);
        for (int i = 0; i < args->cache->rope_dim; i++)
            write_query(args, (stored_number){.dtype = args->query.dtype, .host = &rotated[i]}, row,
                        head, joined + i);
        for (int i = 0; i < joined; i++)
            write_query(args,
                        position < 0 ? (stored_number){.dtype = args->query.dtype}
                                     : tensor_number(&args->query_nope, row, head, i),
                        row, head, i);
    }
    transform(&args->rope, row, 0, NULL, r, position, rotated);
    for (int i = 0; i < args->cache->rope_dim && args->rope_out.data; i++)
        convert_number((stored_number){.dtype = args->rope.dtype, .host = &rotated[i]},
                       tensor_number(&args->rope_out, row, i, 0), 0);
}

REFERENCE(mla_set) {
    const hipkv_cache *cache = args->cache;
    const hipkv_rotation *rotation = args->rotation;
    const int64_t rows = args->slots.shape[0], live = count_live(args->live_count, rows);
    stored_number *numbers = must_calloc((size_t)width_of(cache), sizeof *numbers);
    uint32_t *rotated = must_calloc((size_t)cache->rope_dim, sizeof *rotated);
    uint32_t *normalized = must_calloc((size_t)cache->nope_dim, sizeof *normalized);
    for (int64_t row = 0; row < rows; row++) {
        int64_t slot = row < live ? written_slot(&args->slots, args->flags, args->reserved_slot,
                                                 cache_slots(cache), launch, row)
                                  : -1;
        if (rotation) {
            const int64_t position = row < live ? rotation_position(rotation, launch, row, 1) : -1;
            slot = position < 0 ? -1 : slot;
            rotate_row(args, row, position, rotated);
        }
        if (slot < 0)
            continue;
        if (args->norm)
            transform(&args->nope, row, 0, args->norm, NULL, 0, normalized);
        for (int column = 0; column < width_of(cache); column++) {
            numbers[column] = row_number(&args->nope, &args->rope, row, column);
            if (args->norm && column < cache->nope_dim)
                numbers[column].host = &normalized[column];
            if (rotation && column >= cache->nope_dim)
                numbers[column].host = &rotated[column - cache->nope_dim];
        }
        write_row(cache, slot, numbers, true, args->scaling, args->flags);
    }
    free(normalized);
    free(rotated);
    free(numbers);
}

REFERENCE(mla_get) {
    const hipkv_cache *cache = args->cache;
    const int64_t rows = (args->sequences ? &args->nope : &args->slots)->shape[0];
    for (int64_t row = 0; row < rows; row++) {
        const int64_t slot = row < count_live(args->live_count, rows)
                                 ? gathered_slot(&args->slots, args->sequences, cache->page_size,
                                                 cache->num_pages, launch, row, rows)
                                 : -1;
        for (int column = 0; column < width_of(cache); column++) {
            const stored_number to = row_number(&args->nope, &args->rope, row, column);
            convert_number(cache_number(cache, slot, column, to.dtype), to, 0);
        }
    }
}

REFERENCE(mla_convert) {
    const hipkv_cache *from = args->source, *to = args->destination;
    const bool shares_scale = from->scale && from->scale == to->scale;
    stored_number *numbers = must_calloc((size_t)width_of(to), sizeof *numbers);
    for (int64_t row = 0; row < count_live(args->live_count, args->destination_slots.shape[0]);
         row++) {
        const int64_t source =
            written_slot(&args->source_slots, 0, 0, cache_slots(from), launch, row);
        const int64_t slot = written_slot(&args->destination_slots, args->flags,
                                          args->reserved_slot, cache_slots(to), launch, row);
        if (slot < 0)
            continue;
        for (int column = 0; column < width_of(to); column++)
            numbers[column] =
                cache_number(from, source, column, shares_scale ? to->dtype : HIPKV_DTYPE_NONE);
        write_row(to, slot, numbers, shares_scale, args->scaling, args->flags);
    }
    free(numbers);
}
