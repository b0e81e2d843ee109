/* Pools, from their documented layout. Addresses are the device's. */
#ifndef HK_REFERENCE_POOL_H
#define HK_REFERENCE_POOL_H

#include "reference/access.h"

/* In a format that keeps scales apart, this is only good for a page's first row. */
char *pool_row(const hipkv_pool *pool, int32_t layer, int64_t slot);

typedef enum { POOL_LAYER_FIRST, POOL_PAGE_FIRST, POOL_LISTED, POOL_LAYOUT_COUNT } pool_layout;

/* Gives strides and random bytes to a pool whose sizes are all set. Each page follows `gap` unused
 * bytes. A list of layers lasts as long as the mirrors. */
void allocate_pool(hipkv_pool *pool, pool_layout layout, int64_t gap, bool is_pinned);

#endif
