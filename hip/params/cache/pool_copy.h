#ifndef HK_PARAMS_CACHE_POOL_COPY_H
#define HK_PARAMS_CACHE_POOL_COPY_H

#include "params/copy.h"
#include "params/divisor.h"
#include "params/views.h"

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

/* Where a side's rows have their scales, and whether they lie in the indexer's tiles. */
typedef struct hk_pool_format {
    hipkv_addressing scale_rows;
    int64_t scales_offset; /* in a page */
    int32_t tile_rows;
} hk_pool_format;

/* A copy whose rows are in pieces, or whose pairs overlap. Those go in two passes: all sources to
 * the stash, then the stash to all destinations. */
typedef struct hk_pool_move_params {
    hk_pool_copy_params copy; /* unit_bytes leaves out the scales, which are the last chunk */
    hk_pool_format to, from;
    int32_t chunk_bytes, scale_bytes;
    int32_t is_mxfp4; /* each byte of the scales is then a chunk */
    char *stash;      /* [pairs, layers, stash_stride] */
    int64_t stash_stride;
    int32_t writes_stash, reads_stash;
} hk_pool_move_params;

HK_EXTERN hk_kernel hk_pool_copy_kernel, hk_pool_move_kernel;

#endif
