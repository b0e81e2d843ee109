// The slots that a row is read from and written to. In a tensor, the slot is the row. Each function
// takes any row of the grid, and gives -1 where there is nothing to read or to write.
#ifndef HK_DEVICE_SLOTS_H
#define HK_DEVICE_SLOTS_H

#include "device/block_table.h"
#include "params/convert.h"

namespace hipkv {

HK_DEVICE int32_t slot_in_sequence(const hk_sequences &sequences, const hk_rows &rows,
                                   int64_t row) {
    if (row == rows.count - 1 && load_index(sequences.indptr, sequences.count) > rows.count)
        report_fault(rows, HIPKV_FAULT_LENGTH, row);
    // The last entry that is not past the row. Only ascending entries make it mean anything, but
    // any entries are safe.
    int32_t request = -1, last = sequences.count;
    int64_t begin = -1;
    NO_UNROLL
    while (request < last) {
        const int32_t middle = (int32_t)(((int64_t)request + last + 1) / 2);
        const int64_t entry = load_index(sequences.indptr, middle);
        if (entry <= row) {
            request = middle;
            begin = entry;
        } else {
            last = middle - 1;
        }
    }
    if (begin < 0 || request == sequences.count)
        return -1;
    const int64_t start = sequences.starts.data ? load_index(sequences.starts, request) : 0;
    const int64_t position = start < 0 ? -1 : lesser<int64_t>(start, UINT32_MAX) + (row - begin);
    return lookup_slot(sequences.table, request, position, rows, row);
}

HK_DEVICE int32_t listed_slot(const hk_slots &slots, const hk_rows &rows, int64_t row) {
    const int64_t slot = load_index(slots.listed, row);
    return checked_index(slot == slots.reserved ? -1 : slot, slots.bound, rows, HIPKV_FAULT_SLOT,
                         row);
}

HK_DEVICE int32_t slot_to_read(const hk_slots &slots, const hk_sequences &sequences,
                               const hk_rows &rows, int64_t row, bool is_live) {
    const bool is_row = slots.kind == HK_SLOT_IS_ROW;
    int32_t slot = -1;
    if (is_live && !is_row)
        slot = slots.kind == HK_SLOT_LISTED ? listed_slot(slots, rows, row)
                                            : slot_in_sequence(sequences, rows, row);
    return either(is_live && is_row, (int32_t)row, slot);
}

// A tensor's rows are written even when they are not live.
HK_DEVICE int32_t slot_to_write(const hk_slots &slots, const hk_rows &rows, int64_t row,
                                bool is_live) {
    if (slots.kind == HK_SLOT_IS_ROW)
        return row < rows.count ? (int32_t)row : -1;
    return is_live ? listed_slot(slots, rows, row) : -1;
}

} // namespace hipkv

#endif
