/* Seeded problems of dense attention, for the tests and the selftest. */
#ifndef HK_HARNESS_DENSE_SAMPLES_H
#define HK_HARNESS_DENSE_SAMPLES_H

#include "harness/attention_samples.h"
#include "reference/dense_mla.h"

enum { DENSE_SAMPLE_REQUESTS = 8 };

typedef struct dense_request {
    int length, queries;
} dense_request;

/* Zero is the default. */
typedef struct dense_shape {
    dense_request requests[DENSE_SAMPLE_REQUESTS]; /* up to the last that is not zeros */
    attention_shape queries; /* the heads, types and layout; its rows follow the requests' */
    int page_size;           /* 16 */
    int window;
    bool is_non_causal;
    bool has_page_indptr;
    int world_size, rank, interleave;
} dense_shape;

/* It points into itself, so it cannot be copied. */
typedef struct dense_sample {
    hipkv_cache cache;
    hipkv_block_table table;
    hipkv_dense_mla_args args;
    hipkv_launch launch;
} dense_sample;

/* Pages are shuffled, and every cache row that no query sees holds NaN. There is a query_indptr
 * unless all rows are dealt equally. */
void make_dense_sample(dense_sample *sample, dense_shape shape);

#endif
