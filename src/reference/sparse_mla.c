#include "reference/sparse_mla.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/samples.h"
#include "reference/convert.h"

enum { MAX_WIDTH = 576 };

typedef struct key {
    const hipkv_cache *cache;
    int64_t slot;
} key;

typedef struct entry_range {
    int64_t start, end;
} entry_range;

static entry_range entries_of(const hipkv_keys *keys, const hipkv_launch *launch, int64_t row) {
    const int64_t width = keys->slots.shape[keys->slots.rank - 1];
    entry_range range = {0, width};
    if (keys->indptr.dtype)
        range =
            (entry_range){get_index(&keys->indptr, row, 0), get_index(&keys->indptr, row + 1, 0)};
    if (keys->lengths.dtype)
        range.end = get_index(&keys->lengths, row, 0) < 0 ? 0 : get_index(&keys->lengths, row, 0);
    if (range.start >= 0 && range.start <= range.end && range.end <= width)
        return range;
    note_fault(launch, HIPKV_FAULT_LENGTH, row, 0);
    return (entry_range){0, 0};
}

/* Appends the row's keys that are not padding. Returns the new count. */
static int64_t list_keys(const hipkv_keys *keys, const hipkv_launch *launch, int64_t row,
                         key **list, int64_t count) {
    const entry_range range = keys ? entries_of(keys, launch, row) : (entry_range){0, 0};
    key *longer = must_calloc((size_t)(count + range.end - range.start), sizeof(key));
    for (int64_t i = 0; i < count; i++)
        longer[i] = (*list)[i];
    free(*list);
    *list = longer;
    for (int64_t i = range.start; i < range.end; i++) {
        const int64_t slot =
            keys->indptr.dtype ? get_index(&keys->slots, i, 0) : get_index(&keys->slots, row, i);
        if (is_in_range(slot, cache_slots(keys->cache), launch, HIPKV_FAULT_SLOT, row,
                        i - range.start))
            longer[count++] = (key){keys->cache, slot};
    }
    return count;
}

/* The caller frees *list. */
static int64_t keys_of(const hipkv_sparse_mla_args *args, const hipkv_launch *launch, int64_t row,
                       key **list) {
    *list = NULL;
    if (row >= count_live(args->live_count, args->out.shape[0]))
        return 0;
    return list_keys(args->extra_keys, launch, row, list,
                     list_keys(args->keys, launch, row, list, 0));
}

/* Several sums, which a processor can add side by side. Every width is a multiple of their count.
 */
static double dot(const double *q, const double *row, int64_t width) {
    enum { SUMS = 8 };
    double sums[SUMS] = {0}, total = 0;
    for (int d = 0; d < width; d += SUMS)
        for (int i = 0; i < SUMS; i++)
            sums[i] += q[d + i] * row[d + i];
    for (int i = 0; i < SUMS; i++)
        total += sums[i];
    return total;
}

static void attend_head(const hipkv_sparse_mla_args *args, int64_t row, int head,
                        const double (*rows)[MAX_WIDTH], int64_t count, head_result *result) {
    const double empty_lse =
        args->flags & HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE ? INFINITY : -INFINITY;
    *result = (head_result){.lse = empty_lse, .max_logit = -INFINITY};
    if (count == 0)
        return;
    const int64_t split = args->q.shape[2], width = split + args->q_rope.shape[2];
    double q[MAX_WIDTH], *scores = must_calloc((size_t)count, sizeof *scores);
    for (int d = 0; d < width; d++)
        q[d] =
            get_scale(args->q_scale) * (d < split ? get_value(&args->q, row, head, d)
                                                  : get_value(&args->q_rope, row, head, d - split));
    for (int64_t j = 0; j < count; j++) {
        scores[j] = dot(q, rows[j], width) * args->softmax_scale;
        result->max_logit = fmax(result->max_logit, scores[j]);
    }
    const int value_width = value_width_of(args->keys->cache);
    double sum = 0;
    for (int64_t j = 0; j < count; j++) {
        const double weight = exp(scores[j] - result->max_logit);
        sum += weight;
        for (int d = 0; d < value_width; d++)
            result->out[d] += weight * rows[j][d];
    }
    const double sink = args->sinks.dtype ? get_value(&args->sinks, head, 0, 0) : -INFINITY;
    const double denominator = sum + exp(sink - result->max_logit);
    for (int d = 0; d < value_width; d++)
        result->out[d] /= denominator;
    result->lse = result->max_logit + log(sum);
    free(scores);
}

/* A run of elements is contiguous, and has one type and one scale. */
static void read_key(key k, double *values) {
    const format_layout layout = layout_of(k.cache->format);
    const int run = layout.group_width && layout.group_width < 64 ? layout.group_width : 64;
    for (int first = 0; first < k.cache->nope_dim + k.cache->rope_dim; first += run) {
        const uint8_t *elements = mirror_host(cache_element(k.cache, k.slot, first));
        const hipkv_dtype dtype = cache_element_dtype(k.cache, first);
        const double scale = cache_element_scale(k.cache, k.slot, first);
        const size_t size = hipkv_dtype_size(dtype);
        for (int i = 0; i < run; i++)
            values[first + i] = scale * (layout.has_e2m1 ? read_e2m1(elements + i / 2, i)
                                                         : read_number(dtype, elements + i * size));
    }
}

static void undo_rotation(const hipkv_sparse_mla_args *args, const hipkv_launch *launch,
                          int64_t row, head_result *results) {
    const hipkv_rotation *rotation = args->inverse_rotation;
    const int64_t position = rotation_position(rotation, launch, row, 1), dim = args->out.shape[2];
    for (int head = 0; head < args->out.shape[1]; head++) {
        const head_result turned = results[head];
        for (int64_t d = dim - rotation->cos_sin.shape[1]; d < dim; d++) {
            results[head].out[d] = 0;
            if (position < 0)
                continue;
            const pair_weights weights = inverse_weights(rotation, position, d, dim);
            results[head].out[d] =
                weights.own * turned.out[d] + weights.partner * turned.out[d ^ 1];
        }
    }
}

void reference_sparse_mla_row(const hipkv_sparse_mla_args *args, const hipkv_launch *launch,
                              int64_t row, head_result *results) {
    key *keys = NULL;
    const int64_t count = keys_of(args, launch, row, &keys);
    double (*rows)[MAX_WIDTH] = must_calloc((size_t)count, sizeof *rows);
    for (int64_t j = 0; j < count; j++)
        read_key(keys[j], rows[j]);
    for (int head = 0; head < args->out.shape[1]; head++)
        attend_head(args, row, head, (const double (*)[MAX_WIDTH])rows, count, &results[head]);
    if (args->inverse_rotation && row < count_live(args->live_count, args->out.shape[0]))
        undo_rotation(args, launch, row, results);
    free(rows);
    free(keys);
}

/* Elements [first, end) of the first dimension, with any gaps between them. */
static void download_rows(const hipkv_tensor *tensor, int64_t first, int64_t end) {
    if (!tensor->data || first >= end || (tensor->rank > 1 && !tensor->shape[tensor->rank - 1]))
        return;
    const char *start = device_element(tensor, first, 0, 0);
    const char *last = device_element(tensor, end - 1, tensor->shape[1] - 1, tensor->shape[2] - 1);
    mirror_download(start, (size_t)(last - start) + hipkv_dtype_size(tensor->dtype));
}

static void download_slots(const hipkv_keys *keys, int64_t row) {
    download_rows(&keys->lengths, row, row + 1);
    download_rows(&keys->indptr, row, row + 2);
    const entry_range range =
        keys->indptr.dtype ? entries_of(keys, NULL, row) : (entry_range){row, row + 1};
    download_rows(&keys->slots, range.start, range.end);
    if (keys->cache->scale)
        mirror_download(keys->cache->scale, sizeof(float));
}

void download_sparse_mla_inputs(const hipkv_sparse_mla_args *args, int64_t row) {
    download_rows(&args->q, row, row + 1);
    download_rows(&args->q_rope, row, row + 1);
    download_rows(&args->sinks, 0, args->out.shape[1]);
    if (args->q_scale)
        mirror_download(args->q_scale, sizeof(float));
    if (args->live_count)
        mirror_download(args->live_count, sizeof(int32_t));
    download_slots(args->keys, row);
    if (args->extra_keys)
        download_slots(args->extra_keys, row);
    key *keys = NULL;
    const int64_t count = keys_of(args, NULL, row, &keys);
    mirror_range *ranges = must_calloc(2 * (size_t)count, sizeof *ranges), *end = ranges;
    for (int64_t j = 0; j < count; j++) {
        const hipkv_cache *cache = keys[j].cache;
        *end++ = (mirror_range){cache_row(cache, keys[j].slot), cache_row_bytes(cache)};
        if (cache_bytes_apart(cache))
            *end++ =
                (mirror_range){cache_row_scales(cache, keys[j].slot), cache_bytes_apart(cache)};
    }
    mirror_download_ranges(ranges, end - ranges);
    free(ranges);
    free(keys);
}

static double statistic_error(const hipkv_tensor *tensor, int64_t row, int head, double expected) {
    if (!tensor->data)
        return 0;
    const double size = isfinite(expected) ? fmax(1, fabs(expected)) : 1;
    return distance(get_value(tensor, row, head, 0), expected) / size;
}

void measure_sparse_mla_row(const hipkv_sparse_mla_args *args, const hipkv_launch *launch,
                            int64_t row, attention_error *error) {
    head_result *results = must_calloc((size_t)args->out.shape[1], sizeof *results);
    reference_sparse_mla_row(args, launch, row, results);
    accept_row(&args->out, row);
    accept_row(&args->lse, row);
    accept_row(&args->max_logit, row);
    for (int head = 0; head < args->out.shape[1]; head++) {
        const head_result *expected = &results[head];
        double squared_error = 0, squared_norm = 0;
        for (int d = 0; d < args->out.shape[2]; d++) {
            const double apart = distance(get_value(&args->out, row, head, d), expected->out[d]);
            squared_error += apart * apart;
            squared_norm += isfinite(expected->out[d]) ? expected->out[d] * expected->out[d] : 0;
        }
        error->squared_error += squared_error;
        error->squared_norm += squared_norm;
        if (squared_error > 0)
            error->worst_head = fmax(error->worst_head, sqrt(squared_error / squared_norm));
        error->worst_statistic =
            fmax(error->worst_statistic,
                 fmax(statistic_error(&args->lse, row, head, expected->lse),
                      statistic_error(&args->max_logit, row, head, expected->max_logit)));
    }
    free(results);
}

bool is_within_tolerance(const hipkv_sparse_mla_args *args, const attention_error *error) {
    if (args->flags & HIPKV_SPARSE_MLA_FP8_PRODUCTS)
        return fmax(error->worst_head, error->worst_statistic) < FP8_PRODUCTS_TOLERANCE;
    return error->worst_head < ATTENTION_TOLERANCE && error->worst_statistic < STATISTIC_TOLERANCE;
}

const char *sparse_mla_difference(const hipkv_sparse_mla_args *args, const hipkv_launch *launch) {
    static _Thread_local char text[128];
    for (int64_t row = 0; row < args->out.shape[0]; row++) {
        attention_error error = {0};
        measure_sparse_mla_row(args, launch, row, &error);
        if (is_within_tolerance(args, &error))
            continue;
        snprintf(text, sizeof text, "row %lld is off by %.3g in out, and %.3g in lse or max_logit",
                 (long long)row, error.worst_head, error.worst_statistic);
        return text;
    }
    return mirror_difference();
}

void add_spoilt_workspace(size_t bytes, hipkv_launch *launch) {
    if (bytes <= launch->workspace_bytes)
        return;
    launch->workspace = mirror_alloc_unwatched(bytes);
    launch->workspace_bytes = bytes;
    HIP_MUST(hipMemsetAsync(launch->workspace, 0xFF, bytes, NULL));
}

void upload_with_spoilt_outputs(const hipkv_sparse_mla_args *args) {
    fill_value(args->out, NAN);
    if (args->lse.data)
        fill_value(args->lse, NAN);
    if (args->max_logit.data)
        fill_value(args->max_logit, NAN);
    mirror_upload();
}

const char *add_sparse_mla_workspace(const hipkv_sparse_mla_args *args, hipkv_launch *launch) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    if (hipkv_sparse_mla(args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)) != HIPKV_SUCCESS)
        return hipkv_last_error();
    add_spoilt_workspace(plan.workspace_bytes, launch);
    return NULL;
}

const char *mirror_run_sparse_mla(const hipkv_sparse_mla_args *args, hipkv_launch *launch) {
    const char *refusal = add_sparse_mla_workspace(args, launch);
    if (refusal)
        return refusal;
    upload_with_spoilt_outputs(args);
    if (hipkv_sparse_mla(args, launch) != HIPKV_SUCCESS)
        return hipkv_last_error();
    return sparse_mla_difference(args, launch);
}
