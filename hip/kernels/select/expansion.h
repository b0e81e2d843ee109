// From a row's chosen pools to their tokens and slots. The tail of the last, unfinished pool
// follows.
#ifndef HK_KERNELS_SELECT_EXPANSION_H
#define HK_KERNELS_SELECT_EXPANSION_H

#include "device/block_table.h"
#include "kernels/select/ranges.h"
#include "params/select/expansion.h"

namespace hipkv {

HK_DEVICE bool is_dense_int32(const hk_view &matrix) {
    return matrix.dtype == HIPKV_INT32 && matrix.strides[1] == sizeof(int32_t);
}

// In both ways to write, pool_of(rank) is asked only for ranks below k.
struct row_expansion {
    HK_DEVICE row_expansion(const hk_expand_params &params, int32_t own_row)
        : p(params), row(own_row), given_request(fetch_index(p.slots.data, -1, p.requests, row)),
          length(row < live_rows(p.rows) ? unchecked_range(p.ranges, row).end : 0) {}

    // Every row has a count, which goes with column 0 even if the width is 0.
    template <typename PoolOf>
    HK_DEVICE void write(int32_t column, PoolOf pool_of) const {
        if (p.counts.data && column == 0)
            store_index(p.counts, row, 0, count());
        if (column >= p.width)
            return;
        const int32_t token = token_at(column, [&](int32_t rank) {
            return checked_index(pool_of(rank), whole_pools, p.rows, HIPKV_FAULT_POSITION, row,
                                 column);
        });
        if (p.slots.data) {
            const int32_t request =
                checked_index(read_index(p.requests, given_request), p.table.num_requests, p.rows,
                              HIPKV_FAULT_REQUEST, row);
            store_index(p.slots, row, column,
                        lookup_slot(p.table, request, token, p.rows, row, column));
        }
        if (p.tokens.data)
            store_index(p.tokens, row, column,
                        p.makes_global && token >= 0 ? global_position(p.table, token) : token);
    }

    // Only slots are wanted, they and the pages are dense int32, and one rank has all tokens.
    HK_DEVICE bool is_usual() const {
        return !p.tokens.data && is_dense_int32(p.slots) && is_dense_int32(p.table.pages) &&
               p.table.round.value == p.table.interleave &&
               (uint64_t)read_index(p.requests, given_request) < (uint32_t)p.table.num_requests;
    }

    // The same in a quarter of the instructions, for those of COLUMNS columns, `step` apart, that
    // lie below `end`. The pools must be whole ones or -1. If it returns false, there may be a
    // fault, and write() must repeat these columns.
    template <int COLUMNS, typename PoolOf>
    HK_DEVICE bool write_usual(int32_t first, int32_t step, int32_t end, PoolOf pool_of) const {
        const auto *table = (const int32_t *)element_at(p.table.pages, given_request.low);
        auto *slots = (int32_t *)element_at(p.slots, row) + first;
        int32_t pages[COLUMNS], offsets[COLUMNS];
        bool is_sound = true;
        for_each<COLUMNS>([&](int i) {
            const int32_t column = first + i * step;
            const int32_t token = column < end ? token_at(column, pool_of) : -1;
            const auto [index, offset] = hk_divide(greater(token, 0), p.table.page_size);
            is_sound &= index < p.table.num_columns;
            pages[i] = token >= 0 && is_sound ? table[index] : -1;
            offsets[i] = offset;
        });
        for_each<COLUMNS>([&](int i) {
            is_sound &= pages[i] < p.table.num_pages;
            const uint32_t slot = (uint32_t)pages[i] * p.table.slots_per_page + offsets[i];
            if (first + i * step < end)
                slots[i * step] = pages[i] < 0 ? -1 : (int32_t)slot;
        });
        if (p.counts.data && first == 0)
            store_index(p.counts, row, 0, count());
        return is_sound;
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
        int32_t pool = either(column < count(), whole_pools, -1);
        if (column < history)
            pool = pool_of(column >> log2_pool);
        return pool < 0 ? -1 : pool << log2_pool | (column & in_pool);
    }
};

} // namespace hipkv

#endif
