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

typedef struct candidate {
    double score;
    int64_t index;
} candidate;

/* Moves the chosen to the front, in the order that HIPKV_TOPK_* flags ask. Returns their count. */
int64_t choose_top(candidate *candidates, int64_t count, int64_t k, uint32_t flags);

#endif
