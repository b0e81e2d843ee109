// From a row's chosen pools to their tokens and slots. The tail of the last, unfinished pool
// follows.
#ifndef HK_KERNELS_SELECT_EXPANSION_H
#define HK_KERNELS_SELECT_EXPANSION_H

#include "device/block_table.h"
#include "kernels/select/ranges.h"
#include "params/select/expansion.h"

namespace hipkv {

struct row_expansion {
    HK_DEVICE row_expansion(const hk_expand_params &params, int32_t own_row)
        : p(params), row(own_row), given_request(fetch_index(p.slots.data, -1, p.requests, row)),
          length(row < live_rows(p.rows) ? unchecked_range(p.ranges, row).end : 0) {}

    // Writes COLUMNS columns, `step` apart. pool_of(rank) is asked only for ranks below k.
    template <int COLUMNS, typename PoolOf>
    HK_DEVICE void write(int32_t first, int32_t step, PoolOf pool_of) const {
        int32_t tokens[COLUMNS];
        for_each<COLUMNS>([&](int i) { tokens[i] = token_at(first + i * step, pool_of); });
        if (p.slots.data && first < p.width)
            write_slots(first, step, tokens);
        for_each<COLUMNS>([&](int i) {
            if (p.tokens.data && first + i * step < p.width)
                store_index(p.tokens, row, first + i * step,
                            p.makes_global && tokens[i] >= 0 ? global_position(p.table, tokens[i])
                                                             : tokens[i]);
        });
        if (p.counts.data && first == 0)
            store_index(p.counts, row, 0, count());
    }

  private:
    const hk_expand_params &p;
    const int32_t row;
    const pending_index given_request;
    const int32_t length;
    const int log2_pool = p.ranges.log2_pool_size, in_pool = (1 << log2_pool) - 1;
    const int32_t whole_pools = length >> log2_pool;
    const int32_t history = lesser(whole_pools, p.k) << log2_pool;

    HK_DEVICE int32_t count() const { return history + (length & in_pool); }

    template <typename PoolOf>
    HK_DEVICE int32_t token_at(int32_t column, PoolOf pool_of) const {
        const int32_t pool = column >= count() ? -1
                             : column >= history
                                 ? whole_pools
                                 : checked_index(pool_of(column >> log2_pool), whole_pools, p.rows,
                                                 HIPKV_FAULT_POSITION, row, column);
        return pool < 0 ? -1 : pool << log2_pool | (column & in_pool);
    }

    template <int COLUMNS>
    HK_DEVICE void write_slots(int32_t first, int32_t step,
                               const int32_t (&tokens)[COLUMNS]) const {
        const int32_t request =
            checked_index(read_index(p.requests, given_request), p.table.num_requests, p.rows,
                          HIPKV_FAULT_REQUEST, row);
        table_place places[COLUMNS];
        pending_index pages[COLUMNS];
        for_each<COLUMNS>([&](int i) {
            places[i] = place_of(p.table, request, tokens[i]);
            pages[i] = fetch_index((uint32_t)places[i].column < (uint32_t)p.table.num_columns, -1,
                                   p.table.pages, request, places[i].column);
        });
        for_each<COLUMNS>([&](int i) {
            if (const int32_t column = first + i * step; column < p.width)
                store_index(p.slots, row, column,
                            slot_in_page(p.table, places[i], read_index(p.table.pages, pages[i]),
                                         p.rows, row, column));
        });
    }
};

} // namespace hipkv

#endif
