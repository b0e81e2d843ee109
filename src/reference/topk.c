#include <math.h>
#include <stdlib.h>

#include "reference/selection.h"

int64_t causal_end(int64_t request_end, int64_t rows_per_request, int64_t row) {
    const int64_t later_rows = rows_per_request ? rows_per_request - 1 - row % rows_per_request : 0;
    if (request_end > INT32_MAX)
        request_end = INT32_MAX;
    return request_end > later_rows ? request_end - later_rows : 0;
}

column_range clip_range(int64_t start, int64_t end, int64_t columns, const hipkv_launch *launch,
                        int64_t row) {
    if (start >= 0 && (start > columns || end > columns))
        note_fault(launch, HIPKV_FAULT_LENGTH, row, 0);
    if (end > columns)
        end = columns;
    return start >= 0 && start < end ? (column_range){start, end} : (column_range){0, 0};
}

column_range given_range(const hipkv_tensor *starts, const hipkv_tensor *ends,
                         int64_t rows_per_request, int64_t columns, const hipkv_launch *launch,
                         int64_t row) {
    const int64_t request = rows_per_request ? row / rows_per_request : row;
    const int64_t end = ends->data ? get_index(ends, request, 0) : columns;
    return clip_range(starts->data ? get_index(starts, request, 0) : 0,
                      causal_end(end, rows_per_request, row), columns, launch, row);
}

static int by_index(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return a->index != b->index ? (a->index > b->index) - (a->index < b->index)
                                : (a->score < b->score) - (a->score > b->score);
}

static int by_score(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return a->score == b->score ? by_index(a, b) : a->score < b->score ? 1 : -1;
}

void force_keys(candidate *candidates, int64_t count, int64_t first_keys, int64_t latest_keys) {
    for (int64_t i = 0; i < count && i < first_keys; i++)
        candidates[i].score = INFINITY;
    for (int64_t i = 0; i < count && i < latest_keys; i++)
        candidates[count - 1 - i].score = INFINITY;
}

int64_t choose_top(candidate *candidates, int64_t count, int64_t k, uint32_t flags) {
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i++)
        if (!isnan(candidates[i].score) && candidates[i].index >= 0)
            candidates[kept++] = candidates[i];
    qsort(candidates, (size_t)kept, sizeof *candidates, by_score);
    if (kept > k)
        kept = k;
    if (!(flags & HIPKV_TOPK_BY_SCORE))
        qsort(candidates, (size_t)kept, sizeof *candidates, by_index);
    return kept;
}

REFERENCE(topk) {
    const int64_t rows = args->scores.shape[0], columns = args->scores.shape[1];
    const int64_t k = args->indices.shape[1], live = count_live(args->live_count, rows);
    candidate *candidates = must_calloc((size_t)columns + 1, sizeof *candidates);
    for (int64_t row = 0; row < rows; row++) {
        column_range range = {0, 0};
        if (row < live)
            range = given_range(&args->starts, &args->ends, args->rows_per_request, columns, launch,
                                row);
        for (int64_t i = 0; i < range.end - range.start; i++)
            candidates[i] =
                (candidate){get_value(&args->scores, row, range.start + i, 0),
                            args->ids.data ? get_index(&args->ids, row, range.start + i) : i};
        force_keys(candidates, range.end - range.start, args->first_keys, args->latest_keys);
        const int64_t count = choose_top(candidates, range.end - range.start, k, args->flags);
        for (int64_t i = 0; i < k; i++) {
            const candidate chosen = i < count ? candidates[i] : (candidate){-INFINITY, -1};
            set_index(&args->indices, row, i, chosen.index);
            if (args->top_scores.data)
                set_value(&args->top_scores, row, i, 0, chosen.score == 0 ? 0 : chosen.score);
        }
    }
    free(candidates);
}
