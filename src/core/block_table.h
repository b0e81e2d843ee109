/* Checking a block table. */
#ifndef HK_CORE_BLOCK_TABLE_H
#define HK_CORE_BLOCK_TABLE_H

#include <hipkv/block_table.h>

#include "core/tensor.h"
#include "params/block_table.h"

/* A table of `requests` rows or more. All zeros if it was refused. */
hk_table_view hk_check_block_table(hk_call *call, const char *name, const hipkv_block_table *table,
                                   int64_t requests);

/* The same, for an operation that follows the table into a cache of this geometry: every slot that
 * the table then gives lies in the cache. */
hk_table_view hk_check_cache_table(hk_call *call, const char *name, const hipkv_block_table *table,
                                   int64_t requests, int32_t page_size, int64_t num_pages);

#endif
