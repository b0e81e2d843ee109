/* Steps of the compressor. Values are whole numbers, and each softmax has one winner or two equal
 * ones, so the pooled rows and their sums of squares are exact. */
#ifndef HK_HARNESS_COMPRESS_SAMPLES_H
#define HK_HARNESS_COMPRESS_SAMPLES_H

#include "harness/samples.h"

enum { COMPRESS_REQUESTS = 3 };

typedef enum { STATE_IN_PAGES, STATE_IN_RINGS, NO_STATE } state_kind;

typedef struct compress_shape {
    hipkv_format format;
    hipkv_dtype cache_dtype;
    int ratio;
    uint32_t flags;
    state_kind state;
    int page_size; /* of the state */
    int most_tokens;
    hipkv_dtype dtype;
    tensor_layout layout;
} compress_shape;

/* The arguments point into the sample, which must not move. */
typedef struct compress_sample {
    compress_shape shape;
    hipkv_compress_args args;
    hipkv_cache cache;
    hipkv_block_table state_table;
    hipkv_norm norm;
    hipkv_rotation rotation;
    int64_t lengths[COMPRESS_REQUESTS]; /* lower one to reject its last tokens */
} compress_sample;

void make_compress_sample(compress_sample *sample, compress_shape shape);

/* Gives the arguments the next counts[r] tokens of each request r, and then a row of padding. */
const hipkv_compress_args *next_compress_step(compress_sample *sample,
                                              const int64_t counts[COMPRESS_REQUESTS]);

#endif
