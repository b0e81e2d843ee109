#ifndef HK_PARAMS_CACHE_KV_MOVE_H
#define HK_PARAMS_CACHE_KV_MOVE_H

#include <hipkv/cache.h>

#include "params/cache/kv_layout.h"
#include "params/convert.h"
#include "params/copy.h"

enum { HK_KEYS, HK_VALUES, HK_HALVES };

/* A group of lanes moves one head of one row, and fits in any wave. */
enum { HK_KV_MOST_LOG2_LANES = 5 };

typedef struct hk_kv_half {
    hk_view tensor;
    hk_kv_view cache;
    hk_conversion conversion;
} hk_kv_half;

typedef struct hk_kv_move_params {
    hk_rows rows;
    hk_slots slots;
    hk_divisor heads;
    int32_t log2_lanes;
    int32_t makes_scales;
    hipkv_scaling scaling;
    hk_kv_half halves[HK_HALVES];
    hk_sequences sequences;
    /* Only for tiles. */
    int32_t tile_rows;          /* that are in use, from 4 up */
    hk_divisor tiles_across;    /* the wider half */
    int32_t log2_adjacent_rows; /* of a page, whose values of one column lie side by side */
} hk_kv_move_params;

/* The first two are the fast path. They need aligned pieces (see convert.h), 16-bit tensors, and a
 * head that its lanes cover in one round. */
HK_EXTERN hk_kernel hk_kv_set_kernel, hk_kv_get_kernel, hk_kv_set_any_kernel, hk_kv_get_any_kernel;
/* For fp32 caches, whose runs of 16 bytes hold half a piece. */
HK_EXTERN hk_kernel hk_kv_set_fp32_kernel, hk_kv_get_fp32_kernel;
enum { HK_KV_FP32_COLUMNS = 4 };
/* For the layouts with an x. A block moves a tile of one head. They need what the fast path does,
 * but for values in the cache, and take any width. */
HK_EXTERN hk_kernel hk_kv_set_tiles_kernel, hk_kv_get_tiles_kernel;
enum {
    HK_KV_LOG2_TILE_ROWS = 5,
    HK_KV_TILE_ROWS = 1 << HK_KV_LOG2_TILE_ROWS,
    HK_KV_TILE_COLUMNS = 128
};

#endif
