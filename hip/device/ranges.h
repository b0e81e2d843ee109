// Reading a row's range of columns, which cannot be trusted.
#ifndef HK_DEVICE_RANGES_H
#define HK_DEVICE_RANGES_H

#include "device/indices.h"
#include "device/ranges_view.h"

namespace hipkv {

// Within the columns; both are 0 if it is empty.
struct column_range {
    int32_t start, end;
};

// The entry of `starts` and `ends` that a row uses.
HK_DEVICE int32_t entry_of(const hk_ranges &ranges, int32_t row) {
    return hk_divide(row, ranges.rows_per_request).quotient;
}

// An entry of `starts` or `ends`, brought into -1 to INT32_MAX.
HK_DEVICE int32_t load_bound(const hk_view &bounds, int32_t entry) {
    const char *at = element_at(bounds, (uint32_t)entry);
    if (bounds.dtype == HIPKV_INT32)
        return greater(load<int32_t>(at), -1);
    return (int32_t)lesser<int64_t>(greater<int64_t>(load<int64_t>(at), -1), INT32_MAX);
}

// The row's end in tokens: not negative, but not checked against the columns.
HK_DEVICE int32_t unchecked_end(const hk_ranges &ranges, int32_t row) {
    const auto [entry, earlier_rows] = hk_divide(row, ranges.rows_per_request);
    const int32_t later_rows =
        ranges.has_row_ends ? 0 : ranges.rows_per_request.value - 1 - earlier_rows;
    const int32_t given = ranges.ends.data
                              ? load_bound(ranges.ends, ranges.has_row_ends ? row : entry)
                              : ranges.columns;
    const int32_t end = given + (ranges.has_positions && given < INT32_MAX);
    return greater(end, later_rows) - later_rows;
}

// A live row's range, given its end in columns.
HK_DEVICE column_range clip_range(const hk_ranges &ranges, const hk_rows &rows, int32_t row,
                                  int32_t given_end) {
    const int32_t start = ranges.starts.data ? load_bound(ranges.starts, entry_of(ranges, row)) : 0;
    if (start >= 0 && greater(start, given_end) > ranges.columns)
        report_fault(rows, HIPKV_FAULT_LENGTH, row);
    const int32_t end = lesser(given_end, ranges.columns);
    return start >= 0 && start < end ? column_range{start, end} : column_range{0, 0};
}

HK_DEVICE column_range range_of(const hk_ranges &ranges, const hk_rows &rows, int32_t row) {
    if (row >= live_rows(rows))
        return {0, 0};
    return clip_range(ranges, rows, row, unchecked_end(ranges, row));
}

} // namespace hipkv

#endif
