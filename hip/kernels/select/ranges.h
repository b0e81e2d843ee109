// Reading a row's range of columns, which cannot be trusted.
#ifndef HK_KERNELS_SELECT_RANGES_H
#define HK_KERNELS_SELECT_RANGES_H

#include "kernels/select/pending_index.h"
#include "params/select/ranges.h"

namespace hipkv {

// Once checked, it lies within the columns, and both are 0 if it is empty.
struct column_range {
    int32_t start, end;
};

// As the caller gave them, but within int32: the start is -1 or more, and the end 0 or more.
HK_DEVICE column_range unchecked_range(const hk_ranges &ranges, int32_t row) {
    const auto [entry, earlier_rows] = hk_divide(row, ranges.rows_per_request);
    const pending_index start = fetch_index(ranges.starts.data, 0, ranges.starts, entry);
    const pending_index end = fetch_index(ranges.ends.data, ranges.columns, ranges.ends,
                                          ranges.has_row_ends ? row : entry);
    const auto bounded = [](int64_t bound, int32_t most) {
        return (int32_t)lesser<int64_t>(greater<int64_t>(bound, -1), most);
    };
    const int32_t last_end =
        bounded(read_index(ranges.ends, end), INT32_MAX - ranges.has_positions) +
        ranges.has_positions;
    const int32_t later_rows =
        ranges.has_row_ends ? 0 : ranges.rows_per_request.value - 1 - earlier_rows;
    return {bounded(read_index(ranges.starts, start), INT32_MAX),
            greater(last_end, later_rows) - later_rows};
}

HK_DEVICE column_range clip_range(const hk_ranges &ranges, const hk_rows &rows, int32_t row,
                                  column_range given) {
    if (given.start >= 0 && greater(given.start, given.end) > ranges.columns)
        report_fault(rows, HIPKV_FAULT_LENGTH, row);
    given.end = lesser(given.end, ranges.columns);
    return given.start >= 0 && given.start < given.end ? given : column_range{0, 0};
}

HK_DEVICE column_range range_of(const hk_ranges &ranges, const hk_rows &rows, int32_t row) {
    if (row >= live_rows(rows))
        return {0, 0};
    return clip_range(ranges, rows, row, unchecked_range(ranges, row));
}

} // namespace hipkv

#endif
