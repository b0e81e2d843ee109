#ifndef HK_PROBES_MODEL_H
#define HK_PROBES_MODEL_H

#include "params/views.h"

enum { HK_MODEL_THREADS = 256, HK_MODEL_RUN = 8 /* activations that a thread makes */ };

typedef int32_t hk_model_output;
enum { HK_FOR_ATTENTION, HK_FOR_INDEXER, HK_FOR_COMPRESSORS };

/* Row r is the token at positions[r] of requests[r]. A block makes part of one row of `out`. */
typedef struct hk_model_params {
    const int32_t *requests, *positions;
    void *out; /* dense */
    hipkv_dtype dtype;
    int32_t columns, row_blocks;
    hk_model_output output;
    int32_t compression; /* tokens that make one key */
    int32_t *completed;  /* optional out: the key that each token completes, or -1 */
} hk_model_params;

/* The indexer's activations of a token are rows of 128. */
enum { HK_INDEXER_KEY, HK_INDEXER_GATE, HK_INDEXER_WEIGHTS, HK_INDEXER_FIRST_HEAD };

/* The compressors' projections of a token: two rows of values and two of gates, 512 wide for
 * attention and then 128 wide for the indexer. */
enum { HK_FIRST_KEY_PROJECTION = 4 * 512, HK_PROJECTIONS = HK_FIRST_KEY_PROJECTION + 4 * 128 };

/* The token that every query looks for. It completes a pool. */
enum { HK_PLANTED_POSITION = 7 };

/* Makes normal values. */
HK_EXTERN hk_kernel hk_model_kernel;

#endif
