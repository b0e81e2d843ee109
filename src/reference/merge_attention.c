#include "reference/merge_attention.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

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

REFERENCE(merge_attention) {
    (void)launch;
    for (int64_t row = 0; row < args->out.shape[0]; row++)
        for (int64_t head = 0; head < args->out.shape[1]; head++) {
            merged result = {0};
            for (int64_t column = 0; column < args->out.shape[2]; column++) {
                result = merge_element(args, row, head, column);
                set_value(&args->out, row, head, column, result.value);
            }
            if (args->lse.data)
                set_value(&args->lse, row, head, 0, result.lse);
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
    merged *expected = must_calloc((size_t)count, sizeof *expected);
    for (int64_t i = 0; i < count; i++)
        expected[i] = merge_element(args, row, i / dim, i % dim);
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
