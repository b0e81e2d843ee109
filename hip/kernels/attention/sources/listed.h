// The key source of sparse attention: each row lists its keys' slots, in one or two caches.
#ifndef HK_KERNELS_ATTENTION_SOURCES_LISTED_H
#define HK_KERNELS_ATTENTION_SOURCES_LISTED_H

#include "device/indices.h"
#include "kernels/attention/sources/group.h"
#include "params/attention/attention.h"

namespace hipkv {

HK_DEVICE key_range entries_of(const hk_key_list &list, const hk_rows &rows, int32_t row) {
    if (!list.bounds.data)
        return {0, list.width};
    const int64_t start = list.is_ragged ? load_index(list.bounds, row) : 0;
    const int64_t end = load_index(list.bounds, (int64_t)row + list.is_ragged);
    // A range that leaves its tensor is padding, whole. So is a negative length, but no fault.
    const bool is_valid = start >= 0 && start <= end && end <= list.width;
    if (!is_valid && (list.is_ragged || end > 0))
        report_fault(rows, HIPKV_FAULT_LENGTH, row);
    return is_valid ? key_range{(int32_t)start, (int32_t)(end - start)} : key_range{0, 0};
}

HK_DEVICE group_keys listed_keys_of(const hk_attention_params &params, int32_t row) {
    group_keys keys = without_keys(row, 1, row);
    if (row >= live_rows(params.rows))
        return keys;
    keys.first = entries_of(params.lists[0], params.rows, row);
    if (params.num_lists > 1)
        keys.second = entries_of(params.lists[1], params.rows, row);
    keys.first_tiles = tiles_of(keys.first, params.schedule.log2_tile_keys);
    keys.tiles = keys.first_tiles + tiles_of(keys.second, params.schedule.log2_tile_keys);
    return keys;
}

} // namespace hipkv

#endif
