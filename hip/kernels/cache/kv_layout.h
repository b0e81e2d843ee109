// Locating a head's elements and its scale, in every layout that hk_kv_view can describe.
#ifndef HK_KERNELS_CACHE_KV_LAYOUT_H
#define HK_KERNELS_CACHE_KV_LAYOUT_H

#include "device/convert.h"
#include "device/indices.h"
#include "params/cache/kv_layout.h"

namespace hipkv {

HK_DEVICE int32_t row_in_page(const hk_kv_view &cache, int32_t slot) {
    return slot - hipkv_page_of(cache.rows, slot) * cache.page_size;
}

// The piece that starts at `column`, and must not leave its run. Padding has no elements.
HK_DEVICE piece_place place_in_cache(const hk_kv_view &cache, int32_t slot, int head, int column) {
    const int32_t row = greater(slot, 0);
    const int64_t offset = hipkv_row_offset(cache.rows, row) +
                           (row_in_page(cache, row) >> cache.log2_run) * cache.row_run_gap +
                           head * cache.head_stride + column * cache.column_stride +
                           (column >> cache.log2_run) * cache.column_run_gap;
    const int count = slot < 0 ? 0 : cache.width - column;
    return {cache.data,  offset, cache.column_stride,
            cache.dtype, count,  cache.is_packed && count >= PIECE_WIDTH};
}

HK_DEVICE char *scale_at(const hk_kv_view &cache, int32_t slot, int head) {
    return element_at(cache.scales, hipkv_page_of(cache.rows, slot), head,
                      row_in_page(cache, slot));
}

} // namespace hipkv

#endif
