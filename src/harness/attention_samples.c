#include "harness/attention_samples.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "harness/generate.h"
#include "harness/probe.h"

/* Of a row's codes. Its scales bring that to about 1. */
static double code_deviation(const hipkv_cache *cache) {
    if (cache->format == HIPKV_FORMAT_PLAIN)
        return 1 / get_scale(cache->scale);
    return layout_of(cache->format).has_e2m1 ? 2 : 32;
}

static void set_scales(const hipkv_cache *cache, int64_t slot, bool is_random) {
    if (cache->format == HIPKV_FORMAT_PLAIN)
        return;
    const format_layout layout = layout_of(cache->format);
    memset(mirror_host(cache_row_scales(cache, slot)), 0, (size_t)layout.scales);
    for (int group = 0; group < cache_scaled_columns(cache) / layout.group_width; group++) {
        double scale = 1;
        if (is_random && layout.has_e8m0)
            scale = ldexp(1, (int)random_below(2) - 6);
        else if (is_random)
            scale = (double)(100 + random_below(200)) / (200 * code_deviation(cache));
        set_cache_scale(cache, slot, group, (float)scale);
    }
}

void fill_cache_row(const hipkv_cache *cache, int64_t slot) {
    set_scales(cache, slot, true);
    const double deviation = code_deviation(cache);
    for (int column = 0; column < cache->nope_dim + cache->rope_dim; column++) {
        const bool is_code = hipkv_dtype_size(cache_element_dtype(cache, column)) == 1;
        set_cache_code(cache, slot, column, random_normal() * (is_code ? deviation : 1));
    }
}

void set_cache_row(const hipkv_cache *cache, int64_t slot, double value) {
    set_scales(cache, slot, false);
    for (int column = 0; column < cache->nope_dim + cache->rope_dim; column++)
        set_cache_code(cache, slot, column, value);
    if (isnan(value) && layout_of(cache->format).has_e2m1)
        memset(mirror_host(cache_row_scales(cache, slot)), 0x7F,
               (size_t)layout_of(cache->format).scales);
}

static attention_shape with_defaults(attention_shape shape) {
    const bool is_plain = shape.format == HIPKV_FORMAT_PLAIN;
    shape.dtype = shape.dtype ? shape.dtype : HIPKV_BF16;
    if (shape.has_fp8_products)
        shape.cache_dtype = shape.q_dtype = current_device().fp8_dtype;
    if (!shape.cache_dtype)
        shape.cache_dtype = is_plain ? shape.dtype : HIPKV_FP8_E4M3;
    shape.q_dtype = shape.q_dtype ? shape.q_dtype : shape.dtype;
    shape.index_dtype = shape.index_dtype ? shape.index_dtype : HIPKV_INT32;
    const hipkv_cache usual = describe_cache(shape.format, shape.cache_dtype, 1, 1);
    shape.cache_dtype = usual.dtype;
    shape.nope_dim = shape.nope_dim ? shape.nope_dim : usual.nope_dim;
    shape.rope_dim = is_plain ? shape.rope_dim : usual.rope_dim;
    shape.score_deviation = shape.score_deviation != 0 ? shape.score_deviation : 1;
    return shape;
}

/* Only even slots hold keys. Long rows repeat them, which keeps the cache small. */
static void make_cache(hipkv_cache *cache, const attention_shape *shape) {
    *cache = HIPKV_MAKE(hipkv_cache, .format = shape->format, .dtype = shape->cache_dtype,
                        .page_size = 13 + (int32_t)random_below(8), .nope_dim = shape->nope_dim,
                        .rope_dim = shape->rope_dim);
    const int slots = shape->overlap_percent ? 4 * shape->keys
                      : shape->keys < 200    ? shape->keys
                                             : 200;
    cache->num_pages = 1 + slots / cache->page_size;
    if (shape->layout != LAYOUT_DENSE)
        cache->page_stride = cache->page_size * 672 + (shape->layout == LAYOUT_MISALIGNED);
    if (shape->format == HIPKV_FORMAT_PLAIN && hipkv_dtype_size(cache->dtype) == 1)
        cache->scale = new_scale(0.0123F + 0.001F * (float)random_below(20));
    allocate_cache(cache, shape->layout == LAYOUT_MISALIGNED);
    for (int64_t slot = 0; slot < cache_slots(cache); slot++)
        if (slot % 2)
            set_cache_row(cache, slot, NAN);
        else
            fill_cache_row(cache, slot);
}

static void add_bounds(hipkv_keys *keys, const attention_shape *shape) {
    if (shape->form == KEYS_RAGGED) {
        keys->indptr = NEW_TENSOR(shape->index_dtype, shape->layout, shape->rows + 1);
        set_index(&keys->indptr, 0, 0, 0);
    } else if (shape->form == KEYS_WITH_LENGTHS) {
        keys->lengths = NEW_TENSOR(shape->index_dtype, shape->layout, shape->rows);
    }
}

void set_key_count(const hipkv_keys *keys, int64_t row, int64_t count) {
    if (keys->indptr.dtype)
        set_index(&keys->indptr, row + 1, 0, get_index(&keys->indptr, row, 0) + count);
    else if (keys->lengths.dtype)
        set_index(&keys->lengths, row, 0, count);
}

/* Row 0 has its own keys, and each later row those of the row before, but for some. No slot is
 * listed twice. */
static void overlap_rows(const hipkv_keys *keys, const attention_shape *shape) {
    const int64_t choices = (cache_slots(keys->cache) + 1) / 2;
    const hipkv_tensor order =
        fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 1, choices), choices);
    const bool is_ragged = shape->form == KEYS_RAGGED;
    for (int64_t row = 0; row < shape->rows; row++) {
        const int64_t start = is_ragged ? get_index(&keys->indptr, row, 0) : 0;
        const int64_t length =
            is_ragged ? get_index(&keys->indptr, row + 1, 0) - start : shape->keys;
        for (int64_t i = 0; i < length; i++) {
            const int64_t other =
                random_below(100) < shape->overlap_percent ? i : i + random_below(choices - i);
            const int64_t choice = get_index(&order, 0, other), entry = is_ragged ? start + i : row;
            set_index(&order, 0, other, get_index(&order, 0, i));
            set_index(&order, 0, i, choice);
            if (get_index(&keys->slots, entry, is_ragged ? 0 : i) >= 0)
                set_index(&keys->slots, entry, i, 2 * choice);
        }
    }
}

static void make_keys(hipkv_keys *keys, const hipkv_cache *cache, const attention_shape *shape) {
    const bool is_ragged = shape->form == KEYS_RAGGED;
    const hipkv_dtype dtype = shape->index_dtype;
    *keys = HIPKV_MAKE(hipkv_keys, .cache = cache);
    keys->slots = is_ragged ? NEW_TENSOR(dtype, shape->layout, (int64_t)shape->rows * shape->keys)
                            : NEW_TENSOR(dtype, shape->layout, shape->rows, shape->keys);
    add_bounds(keys, shape);
    for (int64_t row = 0, start = 0; row < shape->rows; row++) {
        const bool is_full = shape->form == KEYS_DENSE || row == 0;
        const int64_t length = is_full ? shape->keys : random_below(shape->keys + 1);
        for (int64_t i = 0; i < length; i++) {
            const int64_t slot = random_below(100) < shape->padding_percent
                                     ? -1 - random_below(3)
                                     : random_below(cache_slots(cache)) / 2 * 2;
            set_index(&keys->slots, is_ragged ? start + i : row, i, slot);
        }
        start += length;
        set_key_count(keys, row, length);
    }
    if (shape->overlap_percent) {
        keys->flags = HIPKV_KEYS_SHARED;
        overlap_rows(keys, shape);
    }
}

void make_attention_sample(attention_sample *sample, attention_shape shape) {
    shape = with_defaults(shape);
    make_cache(&sample->cache, &shape);
    make_keys(&sample->keys, &sample->cache, &shape);

    const int rows = shape.rows, heads = shape.heads, width = shape.nope_dim + shape.rope_dim;
    const tensor_layout layout = shape.layout;
    const float q_scale = shape.q_dtype == shape.dtype ? 1 : 0.07F;
    hipkv_sparse_mla_args *args = &sample->args;
    *args = HIPKV_MAKE(
        hipkv_sparse_mla_args, .flags = shape.has_fp8_products ? HIPKV_SPARSE_MLA_FP8_PRODUCTS : 0,
        .keys = &sample->keys, .softmax_scale = (float)(shape.score_deviation / sqrt(width)));
    args->q = fill_normal(
        NEW_TENSOR(shape.q_dtype, layout, rows, heads, shape.splits_q ? shape.nope_dim : width),
        1 / q_scale);
    if (shape.splits_q)
        args->q_rope = fill_normal(NEW_TENSOR(shape.q_dtype, layout, rows, heads, shape.rope_dim),
                                   1 / q_scale);
    args->q_scale = shape.q_dtype == shape.dtype ? NULL : new_scale(q_scale);
    args->sinks = fill_normal(NEW_TENSOR(HIPKV_FP32, layout, heads), 1);
    args->out = NEW_TENSOR(shape.dtype, layout, rows, heads, value_width_of(&sample->cache));
    args->lse = NEW_TENSOR(HIPKV_FP32, layout, rows, heads);
    args->max_logit = NEW_TENSOR(HIPKV_FP32, layout, rows, heads);
    sample->launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
}

void generate_attention_sample(attention_sample *sample, attention_shape shape) {
    enum { PAGE_SIZE = 64 };
    shape = with_defaults(shape);
    const int64_t rows = shape.rows, heads = shape.heads, width = shape.nope_dim + shape.rope_dim;
    hipkv_cache *cache = &sample->cache;
    *cache = HIPKV_MAKE(hipkv_cache, .format = shape.format, .dtype = shape.cache_dtype,
                        .page_size = PAGE_SIZE, .num_pages = 2 + shape.keys / PAGE_SIZE,
                        .nope_dim = shape.nope_dim, .rope_dim = shape.rope_dim);
    cache->data = mirror_alloc_unwatched(cache_bytes(cache));
    generate_cache(cache);

    hipkv_keys *keys = &sample->keys;
    *keys = HIPKV_MAKE(hipkv_keys, .cache = cache);
    keys->slots = generate_distinct(
        allocate_unwatched(hipkv_tensor_2d(NULL, shape.index_dtype, rows, shape.keys)),
        cache_slots(cache), 1);
    if (shape.form == KEYS_RAGGED)
        keys->slots = hipkv_tensor_1d(keys->slots.data, shape.index_dtype, rows * shape.keys);
    add_bounds(keys, &shape);
    for (int64_t row = 0; row < rows; row++)
        set_key_count(keys, row, shape.keys);

    sample->args = HIPKV_MAKE(
        hipkv_sparse_mla_args, .keys = keys,
        .q = generate_normal(
            allocate_unwatched(hipkv_tensor_3d(NULL, shape.q_dtype, rows, heads, width)), 0, 1),
        .sinks = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, heads), 1),
        .out = allocate_unwatched(
            hipkv_tensor_3d(NULL, shape.dtype, rows, heads, value_width_of(cache))),
        .lse = allocate_unwatched(hipkv_tensor_2d(NULL, HIPKV_FP32, rows, heads)),
        .softmax_scale = (float)(shape.score_deviation / sqrt((double)width)));
    sample->launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
}

static void slice_tensor(hipkv_tensor *tensor, int64_t first, int64_t rows) {
    if (!tensor->dtype)
        return;
    tensor->data = device_element(tensor, first, 0, 0);
    tensor->shape[0] = rows;
}

static const hipkv_keys *slice_keys(hipkv_keys *slice, const hipkv_keys *whole, int64_t first,
                                    int64_t rows) {
    if (!whole)
        return NULL;
    *slice = *whole;
    if (!whole->indptr.dtype)
        slice_tensor(&slice->slots, first, rows);
    slice_tensor(&slice->lengths, first, rows);
    slice_tensor(&slice->indptr, first, rows + 1);
    slice_tensor(&slice->unions, first, rows);
    return slice;
}

hipkv_sparse_mla_args *slice_attention(attention_slice *slice, const hipkv_sparse_mla_args *whole,
                                       int64_t first, int64_t rows) {
    hipkv_sparse_mla_args *args = &slice->args;
    *args = *whole;
    hipkv_tensor *const tensors[] = {&args->q, &args->q_rope, &args->out, &args->lse,
                                     &args->max_logit};
    for (int i = 0; i < COUNT_OF(tensors); i++)
        slice_tensor(tensors[i], first, rows);
    args->keys = slice_keys(&slice->keys, whole->keys, first, rows);
    args->extra_keys = slice_keys(&slice->extra_keys, whole->extra_keys, first, rows);
    return args;
}

hipkv_rotation new_inverse_rotation(hipkv_dtype dtype, tensor_layout layout, int64_t rows,
                                    int64_t width) {
    enum { POSITIONS = 5 };
    const hipkv_tensor positions = NEW_TENSOR(HIPKV_INT64, layout, rows);
    for (int64_t row = 0; row < rows; row++)
        set_index(&positions, row, 0, (3 * row + 2) % (POSITIONS + 2) - 1);
    const hipkv_tensor cos_sin = NEW_TENSOR(dtype, layout, POSITIONS, width);
    for (int position = 0; position < POSITIONS; position++)
        for (int64_t pair = 0; pair < width / 2; pair++) {
            const double angle = (double)random_below(1 << 20);
            set_value(&cos_sin, position, pair, 0, cos(angle));
            set_value(&cos_sin, position, width / 2 + pair, 0, sin(angle));
        }
    return HIPKV_MAKE(hipkv_rotation, .pairing = HIPKV_PAIRING_ADJACENT, .positions = positions,
                      .cos_sin = cos_sin);
}
