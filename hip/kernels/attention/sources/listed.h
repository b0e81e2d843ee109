// The key source of sparse attention: each row lists its keys' slots, in one or two caches.
#ifndef HK_KERNELS_ATTENTION_SOURCES_LISTED_H
#define HK_KERNELS_ATTENTION_SOURCES_LISTED_H

#include "device/indices.h"
#include "kernels/attention/sources/group.h"
#include "params/attention/attention.h"

namespace hipkv {

HK_DEVICE key_range checked_entries_of(const hk_key_list &list, int32_t row, bool &has_fault) {
    if (!list.bounds.data)
        return {0, list.width};
    const int64_t start = list.is_ragged ? load_index(list.bounds, row) : 0;
    const int64_t end = load_index(list.bounds, (int64_t)row + list.is_ragged);
    // A range that leaves its tensor is padding, whole. So is a negative length, but no fault.
    const bool is_valid = start >= 0 && start <= end && end <= list.width;
    has_fault |= !is_valid && (list.is_ragged || end > 0);
    return is_valid ? key_range{(int32_t)start, (int32_t)(end - start)} : key_range{0, 0};
}

HK_DEVICE key_range entries_of(const hk_key_list &list, const hk_rows &rows, int32_t row) {
    bool has_fault = false;
    const key_range range = checked_entries_of(list, row, has_fault);
    if (has_fault)
        report_fault(rows, HIPKV_FAULT_LENGTH, row);
    return range;
}

HK_DEVICE group_keys listed_keys_of(const hk_attention_params &params, int32_t row) {
    group_keys keys = without_keys(row, 1, row);
    if (row >= live_rows(params.rows))
        return keys;
    keys.first = entries_of(params.lists[0], params.rows, row);
    if (params.num_lists > 1)
        keys.second = entries_of(params.lists[1], params.rows, row);
    return with_tiles(keys, params.schedule.log2_tile_keys);
}

} // namespace hipkv

#endif
