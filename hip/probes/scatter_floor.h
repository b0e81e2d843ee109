#ifndef HK_PROBES_SCATTER_FLOOR_H
#define HK_PROBES_SCATTER_FLOOR_H

#include "params/views.h"

/* A block moves one token: its heads, in pages of 32 rows. */
enum {
    HK_SCATTER_THREADS = 256,
    HK_SCATTER_HEADS = 8,
    HK_SCATTER_WIDTH = 128,
    HK_SCATTER_PAGE = 32
};

typedef struct hk_scatter_floor_params {
    char *cached_keys, *cached_values;
    char *keys, *values; /* dense, in the cache's type */
    const int64_t *slots;
    int32_t element_bytes;
    int32_t log2_adjacent_rows; /* whose values of one column lie side by side */
    int32_t is_gather;
} hk_scatter_floor_params;

HK_EXTERN hk_kernel hk_scatter_floor_kernel;

#endif
