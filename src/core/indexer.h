/* Checks that the indexer's operations share. */
#ifndef HK_CORE_INDEXER_H
#define HK_CORE_INDEXER_H

#include <hipkv/indexer.h>

#include "core/convert.h"
#include "core/ranges.h"
#include "params/select/indexer.h"

/* With the scales of `scale_cache`, where the format keeps them there. */
hk_cache hk_check_key_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                            const hipkv_cache *scale_cache, bool has_rows);

/* Of a cache that hk_check_key_cache has checked. */
hk_key_view hk_key_view_of(const hk_cache *cache);

/* That of its keys or heads. A tensor of another rank is left to the check of its shape. */
int32_t hk_check_indexer_width(hk_call *call, const char *name, const hipkv_tensor *tensor,
                               int rank);

hipkv_scaling hk_check_indexer_scaling(hk_call *call, hipkv_scaling given, hipkv_dtype dtype);

/* The elements of a tensor's row that holds the codes of `width` values. */
static inline int32_t hk_code_columns(hipkv_dtype dtype, int32_t width) {
    return hk_is_mxfp4(dtype) ? width / 2 : width;
}

/* The scales of `rows` keys whose codes have this type. */
hk_view hk_check_key_scales(hk_call *call, const char *name, const hipkv_tensor *scales,
                            hipkv_dtype dtype, uint32_t usage, int64_t rows);

/* Rows are cut at `most_keys`, or where the table or the keys end. `scale_stride` gets that
 * between the MXFP4 scales of a key. */
hk_visible_keys hk_check_visible_keys(hk_call *call, const hipkv_indexer_keys *keys, int64_t rows,
                                      int64_t most_keys, int64_t *scale_stride);

#endif
