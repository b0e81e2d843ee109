#include <math.h>
#include <stdlib.h>

#include "reference/selection.h"

REFERENCE(top_blocks) {
    const int64_t rows = args->scores.shape[0], columns = args->scores.shape[1];
    const int64_t k = args->blocks.shape[1], live = count_live(args->live_count, rows);
    candidate *maxima = must_calloc((size_t)columns + 1, sizeof *maxima);
    for (int64_t row = 0; row < rows; row++) {
        const column_range range = row < live
                                       ? given_range(&args->starts, &args->ends,
                                                     args->rows_per_request, columns, launch, row)
                                       : (column_range){0, 0};
        int64_t count = 0;
        for (int64_t first = range.start; first < range.end; first += args->block_size) {
            double greatest = first + args->block_size >= range.end ? INFINITY : -INFINITY;
            for (int64_t key = first; key < first + args->block_size && key < range.end; key++) {
                const double score = get_value(&args->scores, row, key, 0);
                greatest = isnan(score) ? INFINITY : fmax(greatest, score);
            }
            if (greatest > -INFINITY)
                maxima[count++] = (candidate){greatest, (first - range.start) / args->block_size};
        }
        count = choose_top(maxima, count, k, 0);
        for (int64_t i = 0; i < k; i++)
            set_index(&args->blocks, row, i, i < count ? maxima[i].index : -1);
    }
    free(maxima);
}

int64_t listed_key(const hipkv_tensor *blocks, int64_t block_size, int64_t row, int64_t column,
                   column_range range) {
    const int64_t block = get_index(blocks, row, column / block_size);
    if (block < 0 || block >= range.end)
        return -1;
    const int64_t key = block * block_size + column % block_size;
    return range.start + key < range.end ? key : -1;
}

REFERENCE(mask_blocks) {
    const int64_t rows = args->scores.shape[0], columns = args->scores.shape[1];
    for (int64_t row = 0; row < rows; row++) {
        bool *is_kept = must_calloc((size_t)columns + 1, sizeof *is_kept);
        if (row < count_live(args->live_count, rows)) {
            const column_range range = given_range(&args->starts, &args->ends,
                                                   args->rows_per_request, columns, launch, row);
            for (int64_t i = 0; i < args->blocks.shape[1] * args->block_size; i++) {
                const int64_t key = listed_key(&args->blocks, args->block_size, row, i, range);
                if (key >= 0)
                    is_kept[range.start + key] = true;
            }
        }
        for (int64_t column = 0; column < columns; column++)
            if (!is_kept[column])
                set_value(&args->scores, row, column, 0, -INFINITY);
        free(is_kept);
    }
}
