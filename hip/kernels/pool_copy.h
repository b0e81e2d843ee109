#ifndef HK_KERNELS_POOL_COPY_H
#define HK_KERNELS_POOL_COPY_H

#include "device/copy_plan.h"
#include "device/divisor.h"
#include "device/views.h"

/* Two lists of this many addresses fit in a launch's 4 KiB of arguments. */
enum { HK_POOL_LISTED_LAYERS = 192, HK_POOL_CHUNK_BYTES = 16 * HK_COPY_DEPTH * HK_COPY_THREADS };

/* One side of a copy. A unit is a page or a row. */
typedef struct hk_pool_side {
    hk_view indices;
    hipkv_addressing units;
    int32_t num_units;
    int32_t is_listed; /* else only layers[0] is set */
    int64_t layer_stride;
    char *layers[HK_POOL_LISTED_LAYERS];
} hk_pool_side;

/* A group of lanes moves one chunk of one layer of one pair. */
typedef struct hk_pool_copy_params {
    hk_rows pairs;
    int64_t unit_bytes;
    hk_divisor chunks, layers;
    int32_t log2_lanes;
    hipkv_fault_kind fault_kind;
    hk_pool_side to, from; /* `from` is all zeros for zeroing */
} hk_pool_copy_params;

HK_EXTERN hk_kernel hk_pool_copy_kernel;

#endif
