/* Block tables, from their definition. */
#ifndef HK_REFERENCE_BLOCK_TABLE_H
#define HK_REFERENCE_BLOCK_TABLE_H

#include "reference/access.h"

/* The table with the page size and the bound that a cache of this geometry gives it. */
hipkv_block_table table_of_cache(const hipkv_block_table *table, int32_t page_size,
                                 int64_t num_pages);

int64_t table_page_bound(const hipkv_block_table *table);

/* A position's place among this rank's tokens, or -1 if another rank owns it. */
int64_t table_local_position(const hipkv_block_table *table, int64_t position);

/* The slot or -1. A bad request is noted at (row, 0), any other fault at (row, column). */
int64_t table_slot(const hipkv_block_table *table, int64_t request, int64_t position,
                   const hipkv_launch *launch, int64_t row, int64_t column);

#endif
