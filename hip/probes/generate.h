#ifndef HK_PROBES_GENERATE_H
#define HK_PROBES_GENERATE_H

#include "params/views.h"

enum { HK_GENERATE_THREADS = 256, HK_GENERATE_RUN = 8 /* elements that a thread makes */ };

typedef struct hk_generate_normal_params {
    hk_view out;
    int64_t shape[3];
    uint64_t seed;
    float mean, deviation;
} hk_generate_normal_params;

typedef struct hk_generate_distinct_params {
    hk_view out;
    int64_t rows, columns;
    int64_t bound, runs;
    uint64_t seed;
} hk_generate_distinct_params;

HK_EXTERN hk_kernel hk_generate_normal_kernel, hk_generate_distinct_kernel;

#endif
