/* The indexer's keys in MXFP4. These formats follow those of cache.h. Their nope_dim is 128, and
 * their dtype is HIPKV_UINT8.
 *
 * A key, or a head of a query, is 64 bytes of e2m1 codes, with each even element in a low half, and
 * 4 bytes of e8m0 scales, one for each 32 elements. Below, b is a byte of the codes of row t, s is
 * one of its scales, and P is the page size.
 *
 * A writer's scales are powers of two. In hipkv_scaling, divisor 0 is 6 and least_amax 0 is none.
 * Codes round to nearest even and saturate, and NaN becomes 6. */
#ifndef HIPKV_MXFP4_H
#define HIPKV_MXFP4_H

#include "cache.h"

enum {
    /* Codes at 64 * t + b, and scales at 64 * P + 4 * t + s. */
    HIPKV_FORMAT_INDEXER_MXFP4 = 7,
    /* For pages of a multiple of 32 rows: codes at t / 32 * 2048 + b / 16 * 512 + t % 32 * 16 +
     * b % 16, and scales at 64 * P + t / 32 * 128 + s % 2 * 64 + t % 32 * 2 + s / 2. */
    HIPKV_FORMAT_INDEXER_MXFP4_SHUFFLED = 8,
    /* Only codes, for pages of a multiple of 64 rows: at t / 64 * 4096 + b / 16 * 1024 +
     * t % 64 * 16 + b % 16. An operation takes their scales as its `scale_cache`. */
    HIPKV_FORMAT_INDEXER_MXFP4_CODES = 9,
    /* Those scales, in as many pages of the same size: at t / 64 * 256 + 64 * s + t % 16 * 4 +
     * t % 64 / 16. */
    HIPKV_FORMAT_INDEXER_MXFP4_SCALES = 10
};

#endif
