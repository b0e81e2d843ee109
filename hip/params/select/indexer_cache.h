#ifndef HK_PARAMS_SELECT_INDEXER_CACHE_H
#define HK_PARAMS_SELECT_INDEXER_CACHE_H

#include <hipkv/cache.h>

#include "params/angles.h"
#include "params/convert.h"
#include "params/norm.h"
#include "params/select/indexer.h"

/* Keys or heads in a block. */
enum { HK_INDEXER_BLOCK_ROWS = 16 };

typedef struct hk_indexer_cache_params {
    hk_rows rows;
    hk_slots slots;
    hk_sequences sequences; /* for get */
    hk_key_view cache;
    hk_view keys;
    hk_view scales; /* for get */
    hipkv_scaling scaling;
    int32_t has_hadamard;
    hk_angles angles;
    hk_norm norm;
} hk_indexer_cache_params;

typedef struct hk_indexer_quantize_params {
    hk_rows rows;
    hk_view query, weights, out, out_weights;
    hk_divisor heads;
    hipkv_scaling scaling;
    float weight_factor;
    int32_t has_hadamard, width;
    hk_angles angles;
    hk_view out_scales; /* in MXFP4 */
} hk_indexer_quantize_params;

/* The keys' blocks come first. */
typedef struct hk_indexer_prologue_params {
    hk_indexer_cache_params keys;
    hk_indexer_quantize_params query;
    int64_t key_blocks;
} hk_indexer_prologue_params;

HK_EXTERN hk_kernel hk_indexer_get_kernels[2]; /* for rows of 128 elements, and of fewer */
HK_EXTERN hk_kernel hk_indexer_prologue_kernel;
/* The prologue for rows of under 128 elements, which also serves either of its halves alone. */
HK_EXTERN hk_kernel hk_indexer_narrow_kernel;
/* Without RoPE or a norm, and with them, which takes more registers. */
HK_EXTERN hk_kernel hk_indexer_set_kernels[2], hk_indexer_quantize_kernels[2];

#endif
