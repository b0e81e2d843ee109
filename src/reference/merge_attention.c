#include "reference/merge_attention.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "reference/convert.h"
#include "reference/reference.h"

typedef struct merged {
    double value, lse;
    double magnitude; /* what `value` would be if nothing cancelled */
} merged;

static merged merge_element(const hipkv_merge_attention_args *args, int64_t row, int64_t head,
                            int64_t column) {
    const bool is_live = row < count_live(args->live_count, args->out.shape[0]);
    const int64_t parts = is_live ? args->num_parts : 0;
    double lses[HIPKV_MAX_MERGE_PARTS], top = -INFINITY, total = 0, sum = 0, magnitude = 0;
    for (int64_t p = 0; p < parts; p++) {
        lses[p] = get_value(&args->part_lses[p], row, head, 0);
        if (isfinite(lses[p]))
            top = fmax(top, lses[p]);
    }
    for (int64_t p = 0; p < parts; p++) {
        if (isinf(lses[p]))
            continue;
        const double weight = exp(lses[p] - top);
        const double value = get_value(&args->part_outs[p], row, head, column);
        total += weight;
        sum += weight * value;
        magnitude += weight * fabs(value);
    }
    if (total == 0)
        return (merged){0, -INFINITY, 0};
    const double sink = args->sinks.data ? get_value(&args->sinks, head, 0, 0) : -INFINITY;
    const double denominator = total + exp(sink - top);
    return (merged){sum / denominator, top + log(total), magnitude / denominator};
}

static merged output_element(const hipkv_merge_attention_args *args, const hipkv_launch *launch,
                             int64_t row, int64_t head, int64_t column) {
    const merged own = merge_element(args, row, head, column);
    const hipkv_rotation *rotation = args->inverse_rotation;
    const int64_t dim = args->out.shape[2];
    if (!rotation || column < dim - rotation->cos_sin.shape[1] ||
        row >= count_live(args->live_count, args->out.shape[0]))
        return own;
    const int64_t position = rotation_position(rotation, launch, row, 1);
    if (position < 0)
        return (merged){0, own.lse, 0};
    const merged partner = merge_element(args, row, head, column ^ 1);
    const pair_weights weights = inverse_weights(rotation, position, column, dim);
    return (merged){weights.own * own.value + weights.partner * partner.value, own.lse,
                    fabs(weights.own) * own.magnitude + fabs(weights.partner) * partner.magnitude};
}

/* All of a row's heads, before any is written: `out` may be a part. The caller frees them. */
static merged *merge_row(const hipkv_merge_attention_args *args, const hipkv_launch *launch,
                         int64_t row) {
    const int64_t dim = args->out.shape[2], count = args->out.shape[1] * dim;
    merged *results = must_calloc((size_t)count, sizeof *results);
    for (int64_t i = 0; i < count; i++)
        results[i] = output_element(args, launch, row, i / dim, i % dim);
    return results;
}

REFERENCE(merge_attention) {
    const int64_t dim = args->out.shape[2];
    for (int64_t row = 0; row < args->out.shape[0]; row++) {
        merged *results = merge_row(args, launch, row);
        for (int64_t i = 0; i < args->out.shape[1] * dim; i++) {
            set_value(&args->out, row, i / dim, i % dim, results[i].value);
            if (args->lse.data)
                set_value(&args->lse, row, i / dim, 0, results[i].lse);
        }
        free(results);
    }
}

static bool is_near(const hipkv_tensor *tensor, double found, double expected, double magnitude) {
    const double slack = isfinite(magnitude) ? 2e-5 * magnitude + 1e-30 : 0;
    return distance(found, expected) == 0 ||
           (found >= round_number(tensor->dtype, expected - slack) &&
            found <= round_number(tensor->dtype, expected + slack));
}

static const char *row_difference(const hipkv_merge_attention_args *args, int64_t row) {
    static _Thread_local char text[160];
    const int64_t dim = args->out.shape[2], count = args->out.shape[1] * dim;
    merged *expected = merge_row(args, NULL, row);
    accept_row(&args->out, row);
    accept_row(&args->lse, row);
    const char *problem = NULL;
    for (int64_t i = 0; i < count && !problem; i++) {
        const merged want = expected[i];
        const double value = get_value(&args->out, row, i / dim, i % dim);
        const double lse = args->lse.data ? get_value(&args->lse, row, i / dim, 0) : want.lse;
        if (is_near(&args->out, value, want.value, want.magnitude) &&
            is_near(&args->lse, lse, want.lse, (1 + fabs(want.lse)) / 10))
            continue;
        snprintf(text, sizeof text,
                 "element %lld of row %lld is %.8g, LSE %.8g; expected %.8g, %.8g", (long long)i,
                 (long long)row, value, lse, want.value, want.lse);
        problem = text;
    }
    free(expected);
    return problem;
}

const char *mirror_run_merge_attention(const hipkv_merge_attention_args *args) {
    mirror_upload();
    if (hipkv_merge_attention(args, NULL) != HIPKV_SUCCESS)
        return hipkv_last_error();
    const char *problem = NULL;
    for (int64_t row = 0; row < args->out.shape[0] && !problem; row++)
        problem = row_difference(args, row);
    return problem ? problem : mirror_difference();
}
