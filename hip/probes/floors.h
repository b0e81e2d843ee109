#ifndef HK_PROBES_FLOORS_H
#define HK_PROBES_FLOORS_H

#include "params/divisor.h"
#include "params/views.h"

enum {
    HK_FLOOR_THREADS = 256,
    HK_COPY_FLOOR_DEPTH = 2,
    HK_COPY_FLOOR_PIECES = HK_FLOOR_THREADS * HK_COPY_FLOOR_DEPTH, /* of 16 bytes, in a block */
    HK_GATHER_FLOOR_DEPTH = 5,
    HK_GATHER_FLOOR_PIECES = HK_FLOOR_THREADS * HK_GATHER_FLOOR_DEPTH, /* in a round */
    HK_GATHER_FLOOR_MOST_ROWS = 128                                    /* in a block */
};

typedef struct hk_copy_floor_params {
    char *to;
    const char *from;
    int64_t pieces;
} hk_copy_floor_params;

typedef struct hk_gather_floor_params {
    struct hk_gathered {
        const char *data;
        hipkv_addressing rows;
        const int32_t *slots;
        int64_t count;
    } parts[2];
    hk_divisor row_pieces;
    int32_t block_rows;
    uint32_t *sink; /* keeps the loads alive */
} hk_gather_floor_params;

HK_EXTERN hk_kernel hk_copy_floor_kernel, hk_gather_floor_kernel;

#endif
