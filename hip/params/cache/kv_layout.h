/* The keys or the values of an ordinary cache, in any layout. src/core/kv_cache.c describes the
 * layouts in these terms, and kv_layout.h follows them. Strides and gaps are in bytes. */
#ifndef HK_PARAMS_CACHE_KV_LAYOUT_H
#define HK_PARAMS_CACHE_KV_LAYOUT_H

#include "params/views.h"

typedef struct hk_kv_view {
    char *data;
    hipkv_addressing rows;
    int64_t head_stride, column_stride;
    /* Some layouts leave a gap after each run of 16 bytes' worth of rows, or of columns. */
    int64_t row_run_gap, column_run_gap;
    int32_t log2_run;
    int32_t page_size;
    int32_t width;
    hipkv_dtype dtype;
    int32_t is_packed; /* each piece is dense and aligned */
    hk_view scales;    /* [page, head, row]; a stride is 0 where scales are shared */
} hk_kv_view;

#endif
