#include "reference/block_table.h"

static int64_t slots_per_page(const hipkv_block_table *table) {
    return table->slots_per_page ? table->slots_per_page : table->page_size;
}

hipkv_block_table table_of_cache(const hipkv_block_table *table, int32_t page_size,
                                 int64_t num_pages) {
    hipkv_block_table bound = *table;
    bound.page_size = page_size;
    if (!bound.num_pages || bound.num_pages > num_pages)
        bound.num_pages = num_pages ? (int32_t)num_pages : -1;
    return bound;
}

int64_t table_page_bound(const hipkv_block_table *table) {
    if (table->num_pages)
        return table->num_pages < 0 ? 0 : table->num_pages;
    return (HIPKV_MAX_SLOTS - table->page_size) / slots_per_page(table) + 1;
}

int64_t table_local_position(const hipkv_block_table *table, int64_t position) {
    const int64_t ranks = table->world_size ? table->world_size : 1;
    const int64_t run = table->interleave ? table->interleave : 1;
    if (position / run % ranks != table->rank)
        return -1;
    return position / (ranks * run) * run + position % run;
}

int64_t table_slot(const hipkv_block_table *table, int64_t request, int64_t position,
                   const hipkv_launch *launch, int64_t row, int64_t column) {
    if (!is_in_range(request, table->pages.shape[0], launch, HIPKV_FAULT_REQUEST, row, 0) ||
        !is_in_range(position, INT64_C(1) << 31, launch, HIPKV_FAULT_POSITION, row, column))
        return -1;
    const int64_t local = table_local_position(table, position);
    if (!is_in_range(local, table->pages.shape[1] * table->page_size, launch, HIPKV_FAULT_POSITION,
                     row, column))
        return -1;
    const int64_t page = get_index(&table->pages, request, local / table->page_size);
    if (!is_in_range(page, table_page_bound(table), launch, HIPKV_FAULT_PAGE, row, column))
        return -1;
    return page * slots_per_page(table) + local % table->page_size;
}
