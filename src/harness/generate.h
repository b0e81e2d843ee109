/* Seeded inputs that kernels make, for buffers too large for samples.h. Each function queues its
 * work on the default stream and leaves the mirrors alone: mirror_download fetches what is needed.
 */
#ifndef HK_HARNESS_GENERATE_H
#define HK_HARNESS_GENERATE_H

#include "harness/samples.h"

/* Fills a floating-point or uint8 tensor of up to three dimensions, and returns it. */
hipkv_tensor generate_normal(hipkv_tensor tensor, float mean, float deviation);

/* Fills each row of a vector or matrix with different indices from one run of `bound`, and returns
 * it. Row r draws from run r % runs. Columns from `bound` on get -1. */
hipkv_tensor generate_distinct(hipkv_tensor indices, int64_t bound, int64_t runs);

/* Fills a cache of any format with rows of about unit deviation, before any per-tensor scale. */
void generate_cache(const hipkv_cache *cache);

/* Any codes, and scales near 1. */
void generate_mxfp4(hipkv_tensor codes, hipkv_tensor scales);

#endif
