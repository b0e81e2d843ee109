/* What the references of top-k, the indexer and kpool share. */
#ifndef HK_REFERENCE_SELECTION_H
#define HK_REFERENCE_SELECTION_H

#include "reference/reference.h"

typedef struct column_range {
    int64_t start, end;
} column_range;

/* The end of a row, which is 0 or more, from that of its request. */
int64_t causal_end(int64_t request_end, int64_t rows_per_request, int64_t row);

/* The part of [start, end) that lies within the columns. More than that is a fault. */
column_range clip_range(int64_t start, int64_t end, int64_t columns, const hipkv_launch *launch,
                        int64_t row);

/* The range of a live row, from optional starts and ends. */
column_range given_range(const hipkv_tensor *starts, const hipkv_tensor *ends,
                         int64_t rows_per_request, int64_t columns, const hipkv_launch *launch,
                         int64_t row);

/* The key in a column of a row's blocks, counted from the start of its range; or -1. */
int64_t listed_key(const hipkv_tensor *blocks, int64_t block_size, int64_t row, int64_t column,
                   column_range range);

typedef struct candidate {
    double score;
    int64_t index;
} candidate;

/* Moves the chosen to the front, in the order that HIPKV_TOPK_* flags ask. Returns their count. */
int64_t choose_top(candidate *candidates, int64_t count, int64_t k, uint32_t flags);
void force_keys(candidate *candidates, int64_t count, int64_t first_keys, int64_t latest_keys);

/* A live row's end in tokens, from one of `ends` and `positions`. */
int64_t token_end(const hipkv_tensor *ends, const hipkv_tensor *positions, int64_t rows,
                  int64_t rows_per_request, int64_t row);

/* The token in a column of a row of `length` tokens, whose pool there is `pool`; or -1. */
int64_t expanded_token(int64_t pool, int64_t k, int64_t pool_size, int64_t length, int64_t column);
int64_t expanded_count(int64_t k, int64_t pool_size, int64_t length);

/* The keys that a row sees. */
typedef struct row_keys {
    column_range range;
    int64_t request, tail;
} row_keys;

/* Of a live row out of `rows`. */
row_keys keys_of_row(const hipkv_indexer_keys *keys, int64_t most_keys, int64_t rows, int64_t row,
                     const hipkv_launch *launch);

/* Those of a call of `select`. */
hipkv_indexer_scores_args scoring_of(const hipkv_select_args *args);

/* scored[i] is for key range.start + i, or with blocks for their column i, and is rounded to fp32.
 * Its index is -1 where there is no key. Returns their count. */
int64_t score_row(const hipkv_indexer_scores_args *args, int64_t row, row_keys seen,
                  const hipkv_launch *launch, candidate *scored);

/* The sum over i of softmax_i(gates) * values[i]. */
double softmax_mean(const double *gates, const double *values, int64_t count);

/* Both on the values of a row, which are rounded to `dtype` after the rotation. */
void rotate_by_hadamard(float *values, int width, hipkv_dtype dtype);
void write_indexer_key(const hipkv_cache *cache, const hipkv_cache *scale_cache, int64_t slot,
                       const float *values, hipkv_scaling scaling);

#endif
