// Reading indices that cannot be trusted: the rules for padding, faults and live rows.
#ifndef HK_DEVICE_INDICES_H
#define HK_DEVICE_INDICES_H

#include "params/views.h"
#include "target/target.h"

namespace hipkv {

HK_DEVICE char *element_at(const hk_view &view, int64_t i, int64_t j = 0, int64_t k = 0) {
    return view.data + i * view.strides[0] + j * view.strides[1] + k * view.strides[2];
}

// An element of an int32 or int64 tensor.
HK_DEVICE int64_t load_index(const hk_view &view, int64_t i, int64_t j = 0) {
    const char *at = element_at(view, i, j);
    return view.dtype == HIPKV_INT64 ? load<int64_t>(at) : load<int32_t>(at);
}

HK_DEVICE void store_index(const hk_view &view, int64_t i, int64_t j, int64_t value) {
    if (view.dtype == HIPKV_INT64)
        store(element_at(view, i, j), value);
    else
        store(element_at(view, i, j), (int32_t)value);
}

HK_DEVICE int64_t live_rows(const hk_rows &rows) {
    if (!rows.live_count)
        return rows.count;
    return lesser<int64_t>(greater(*rows.live_count, 0), rows.count);
}

HK_DEVICE void report_fault(const hk_rows &rows, hipkv_fault_kind kind, int64_t row,
                            int64_t column = 0) {
    if (!rows.fault)
        return;
    constexpr int64_t LAST_COLUMN = (1 << HK_FAULT_COLUMN_BITS) - 1;
    const uint64_t position = row << HK_FAULT_COLUMN_BITS | lesser(column, LAST_COLUMN);
    atomic_max(rows.fault, ~position << HK_FAULT_KIND_BITS | (uint64_t)kind);
}

// The index if it lies in [0, bound), else -1. One past the bound is a fault at (row, column).
HK_DEVICE int32_t checked_index(int64_t index, int32_t bound, const hk_rows &rows,
                                hipkv_fault_kind kind, int64_t row, int64_t column = 0) {
    if (index >= bound)
        report_fault(rows, kind, row, column);
    return (uint64_t)index < (uint64_t)bound ? (int32_t)index : -1;
}

} // namespace hipkv

#endif
