/* The indexer's keys, and which of them each row sees, as the host hands them to kernels. */
#ifndef HK_PARAMS_SELECT_INDEXER_H
#define HK_PARAMS_SELECT_INDEXER_H

#include "params/block_table.h"
#include "params/select/ranges.h"

enum {
    HK_MXFP4_CODE_BYTES = 64,
    HK_MXFP4_GROUPS = 4, /* of a row, each with a scale */
    HK_MXFP4_SHUFFLED_ROWS = 32,
    HK_MXFP4_SPLIT_ROWS = 64 /* of a tile, where codes and scales are two caches */
};

/* Of the indexer's keys or queries. */
HIPKV_INLINE int hk_is_mxfp4(hipkv_dtype dtype) {
    return dtype == HIPKV_UINT8;
}

/* An indexer cache; or a tensor of keys and one of scales, in which the slot is the row. */
typedef struct hk_key_view {
    char *data, *scales;
    hipkv_addressing rows, scale_rows; /* of one page size */
    int64_t element_stride;
    hipkv_dtype dtype;
    int32_t tile_rows;  /* 0 unless they are shuffled */
    int32_t is_aligned; /* keys are dense and start on 16 bytes, and scales on 4 */
    int32_t width;
} hk_key_view;

typedef struct hk_visible_keys {
    hk_key_view keys;
    hk_ranges ranges;
    hk_view requests;
    hk_table_view table; /* if paged */
    int32_t is_paged;
} hk_visible_keys;

/* What a row sees, after every check. */
typedef struct hk_extent {
    int32_t start, end; /* in keys */
    int32_t tokens;     /* those of its keys, and the tail */
    int32_t request;    /* or -1 */
} hk_extent;

#endif
