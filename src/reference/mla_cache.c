#include <string.h>

#include "reference/reference.h"

static void *row_element(const hipkv_tensor *nope, const hipkv_tensor *rope, int64_t row,
                         int64_t column) {
    const int64_t nope_dim = nope->shape[1];
    return column < nope_dim ? host_element(nope, row, column, 0)
                             : host_element(rope, row, column - nope_dim, 0);
}

REFERENCE(mla_set) {
    const hipkv_cache *cache = args->cache;
    for (int64_t row = 0; row < count_live(args->live_count, args->slots.shape[0]); row++) {
        const int64_t slot = get_index(&args->slots, row, 0);
        if ((args->flags & HIPKV_WRITE_SKIP_RESERVED) && slot == args->reserved_slot)
            continue;
        if (!is_in_range(slot, cache_slots(cache), launch, HIPKV_FAULT_SLOT, row, 0))
            continue;
        for (int column = 0; column < cache->nope_dim + cache->rope_dim; column++)
            memcpy(twin_host(cache_element(cache, slot, column)),
                   row_element(&args->nope, &args->rope, row, column),
                   hipkv_dtype_size(cache->dtype));
    }
}

REFERENCE(mla_get) {
    const hipkv_cache *cache = args->cache;
    const int64_t rows = args->slots.shape[0], live = count_live(args->live_count, rows), zero = 0;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t slot = row < live ? get_index(&args->slots, row, 0) : -1;
        const bool is_real =
            is_in_range(slot, cache_slots(cache), launch, HIPKV_FAULT_SLOT, row, 0);
        for (int column = 0; column < cache->nope_dim + cache->rope_dim; column++)
            memcpy(row_element(&args->nope, &args->rope, row, column),
                   is_real ? twin_host(cache_element(cache, slot, column)) : &zero,
                   hipkv_dtype_size(cache->dtype));
    }
}
