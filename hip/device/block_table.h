// From a request's token position to its slot. lookup_slot does it all; its three stages are apart
// so that a thread can have several pages in flight.
#ifndef HK_DEVICE_BLOCK_TABLE_H
#define HK_DEVICE_BLOCK_TABLE_H

#include "device/indices.h"
#include "params/block_table.h"

namespace hipkv {

// How many of a sequence's first `length` tokens this rank owns. The length is not negative.
HK_DEVICE int32_t owned_length(const hk_table_view &table, int32_t length) {
    const hk_division rounds = hk_divide(length, table.round);
    return rounds.quotient * table.interleave +
           lesser(greater(rounds.remainder - table.first_owned, 0), table.interleave);
}

// Of this rank's token number `owned`.
HK_DEVICE int32_t global_position(const hk_table_view &table, int32_t owned) {
    return owned / table.interleave * table.round.value + table.first_owned +
           owned % table.interleave;
}

// The column is -1 for padding and for another rank's token, and may lie past the table.
struct table_place {
    int32_t column, offset;
};

// The request is below table.num_requests, or -1.
HK_DEVICE table_place place_of(const hk_table_view &table, int32_t request, int64_t position) {
    const hk_division rounds = hk_divide((int32_t)(position & INT32_MAX), table.round);
    const int32_t in_run = rounds.remainder - table.first_owned;
    const bool is_owned = (uint32_t)in_run < (uint32_t)table.interleave;
    const hk_division pages =
        hk_divide(is_owned ? rounds.quotient * table.interleave + in_run : 0, table.page_size);
    const int32_t column = position > INT32_MAX ? INT32_MAX : is_owned ? pages.quotient : -1;
    return {request < 0 || position < 0 ? -1 : column, pages.remainder};
}

HK_DEVICE int64_t load_page(const hk_table_view &table, int32_t request, table_place place) {
    return (uint32_t)place.column < (uint32_t)table.num_columns
               ? load_index(table.pages, request, place.column)
               : -1;
}

// The slot or -1. Faults are reported at (row, column).
HK_DEVICE int32_t slot_in_page(const hk_table_view &table, table_place place, int64_t page,
                               const hk_rows &rows, int64_t row, int64_t column = 0) {
    if (place.column >= table.num_columns || page >= table.num_pages)
        report_fault(rows, page < 0 ? HIPKV_FAULT_POSITION : HIPKV_FAULT_PAGE, row, column);
    return (uint64_t)page < (uint64_t)table.num_pages
               ? (int32_t)page * table.slots_per_page + place.offset
               : -1;
}

HK_DEVICE int32_t lookup_slot(const hk_table_view &table, int32_t request, int64_t position,
                              const hk_rows &rows, int64_t row, int64_t column = 0) {
    const table_place place = place_of(table, request, position);
    return slot_in_page(table, place, load_page(table, request, place), rows, row, column);
}

// A row's request, from `requests` or, where that is absent, the row itself. -1 if it has none.
HK_DEVICE int32_t request_of(const hk_table_view &table, const hk_view &requests,
                             const hk_rows &rows, int64_t row) {
    return checked_index(requests.data ? load_index(requests, row) : row, table.num_requests, rows,
                         HIPKV_FAULT_REQUEST, row);
}

} // namespace hipkv

#endif
