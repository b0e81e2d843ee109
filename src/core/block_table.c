#include "core/block_table.h"

static hk_table_view describe_table(hk_call *call, const char *name, const hipkv_block_table *table,
                                    int64_t requests) {
    const int32_t page_size = table->page_size;
    const int32_t slots_per_page = table->slots_per_page ? table->slots_per_page : page_size;
    const int32_t world_size = table->world_size ? table->world_size : 1;
    const int32_t interleave = table->interleave ? table->interleave : 1;
    hk_check_field(call, name, "flags", table->flags, 0, 0);
    hk_check_field_size(call, name, "page_size", page_size, 1, HIPKV_MAX_SLOTS);
    hk_check_field_size(call, name, "slots_per_page", slots_per_page, page_size, HIPKV_MAX_SLOTS);
    hk_check_field(call, name, "world_size", world_size, 1, INT32_MAX);
    if (call->status)
        return (hk_table_view){0};
    const int32_t most_pages = (HIPKV_MAX_SLOTS - page_size) / slots_per_page + 1;
    hk_check_field_size(call, name, "num_pages", table->num_pages, 0, most_pages);
    hk_check_field(call, name, "rank", table->rank, 0, world_size - 1);
    hk_check_field_size(call, name, "interleave", interleave, 1, INT32_MAX / world_size);
    const hk_tensor pages =
        hk_check_tensor(call, "the block table's pages", &table->pages, HK_INDEX_TYPES,
                        HK_SHAPE(HK_AT_LEAST(requests), HK_ANY));
    if (call->status)
        return (hk_table_view){0};
    return (hk_table_view){.pages = pages.view,
                           .num_requests = (int32_t)pages.shape[0],
                           .num_columns = (int32_t)pages.shape[1],
                           .num_pages = table->num_pages ? table->num_pages : most_pages,
                           .slots_per_page = slots_per_page,
                           .page_size = hk_divisor_of(page_size),
                           .round = hk_divisor_of((int64_t)world_size * interleave),
                           .first_owned = table->rank * interleave,
                           .interleave = interleave};
}

hk_table_view hk_check_block_table(hk_call *call, const char *name, const hipkv_block_table *table,
                                   int64_t requests) {
    hipkv_block_table given;
    hk_read_struct(call, name, &given, sizeof given, table);
    return describe_table(call, name, &given, requests);
}

hk_table_view hk_check_cache_table(hk_call *call, const char *name, const hipkv_block_table *table,
                                   int64_t requests, int32_t page_size, int64_t num_pages) {
    hipkv_block_table given;
    hk_read_struct(call, name, &given, sizeof given, table);
    if (!given.page_size)
        given.page_size = page_size;
    hk_check_field(call, name, "page_size", given.page_size, page_size, page_size);
    if (given.slots_per_page)
        hk_check_field(call, name, "slots_per_page", given.slots_per_page, page_size, page_size);
    hk_table_view view = describe_table(call, name, &given, requests);
    view.num_pages = (int32_t)hk_min(view.num_pages, num_pages);
    return view;
}
