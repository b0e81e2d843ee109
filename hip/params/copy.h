/* How rows are dealt to the lanes of a copying kernel: see copy.h. */
#ifndef HK_PARAMS_COPY_H
#define HK_PARAMS_COPY_H

#include <stdint.h>

enum { HK_COPY_THREADS = 128, HK_COPY_DEPTH = 3 /* 16-byte loads that a lane has in flight */ };

/* The fewest lanes that move a row in one round, up to a whole block. */
static inline int hk_copy_log2_lanes(int64_t row_bytes) {
    int log2_lanes = 0;
    while ((1 << log2_lanes) < HK_COPY_THREADS && (16 * HK_COPY_DEPTH << log2_lanes) < row_bytes)
        log2_lanes++;
    return log2_lanes;
}

static inline int64_t hk_copy_blocks(int64_t rows, int log2_lanes) {
    return ((rows << log2_lanes) + HK_COPY_THREADS - 1) / HK_COPY_THREADS;
}

#endif
