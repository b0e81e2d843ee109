#ifndef HK_PARAMS_CACHE_MLA_PROLOGUE_H
#define HK_PARAMS_CACHE_MLA_PROLOGUE_H

#include "params/cache/mla_convert.h"
#include "params/norm.h"

/* A normalised row always has so many lanes, so that its sums have one order. */
enum { HK_MLA_NORM_LOG2_LANES = 5 };

/* Blocks from first_block on move the query's nope part, a piece a thread. With a norm they take
 * whole heads instead, each with the lanes of a normalised row. */
typedef struct hk_query_join {
    int64_t first_block;
    int32_t width; /* 0 if the query is not joined */
    hk_divisor threads_a_row, threads_a_head;
    hk_norm norm;
    hk_conversion conversion;
    hk_view nope, out;
    const float *scale;
} hk_query_join;

typedef struct hk_mla_prologue_params {
    hk_mla_convert_params write;
    hk_norm norm;
    hk_query_join join;
} hk_mla_prologue_params;

/* The first is the fast path, from 16-bit tensors. Its query norm is RMSNorm alone, with no weight.
 */
HK_EXTERN hk_kernel hk_mla_prologue_kernel, hk_mla_prologue_any_kernel;

/* The same for a microscaled cache. The second also gathers from one, and converts. */
HK_EXTERN hk_kernel hk_mla_microscaled_prologue_kernel, hk_mla_microscaled_any_kernel;

#endif
