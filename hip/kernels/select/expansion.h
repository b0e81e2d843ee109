// From a row's chosen pools to their tokens and slots. The tail of the last, unfinished pool
// follows.
#ifndef HK_KERNELS_SELECT_EXPANSION_H
#define HK_KERNELS_SELECT_EXPANSION_H

#include "device/block_table.h"
#include "kernels/select/ranges.h"
#include "params/select/expansion.h"
#include "params/select/indexer.h"

namespace hipkv {

struct row_expansion {
    // Without extents, there are no slots to write.
    HK_DEVICE row_expansion(const hk_expand_params &params, int32_t own_row, int32_t tokens)
        : p(params), row(own_row), extent{0, tokens, tokens, -1} {}

    HK_DEVICE row_expansion(const hk_expand_params &params, int32_t own_row,
                            const hk_extent *extents)
        : p(params), row(own_row), extent(bits_as<hk_extent>(load<bytes16>(&extents[row]))) {}

    // The part of the table that these pools need, or its first few thousand pages.
    HK_DEVICE void prefetch(int32_t first_pool, int32_t end_pool) const {
        constexpr int LINE_PAGES = 128 / sizeof(int32_t);
        const auto page_of = [&](int32_t pool) {
            return hk_divide(pool << log2_pool, p.table.page_size).quotient;
        };
        const int32_t last = lesser(page_of(end_pool), p.table.num_columns - 1);
        if (is_usual() && last >= 0)
            prefetch_line(
                element_at(p.table.pages, request,
                           lesser(page_of(first_pool) + LINE_PAGES * lane_index(), last)));
    }

    // Every row has a count, which goes with column 0 even if the width is 0. pool_of(rank) is
    // asked only for ranks below k.
    template <typename PoolOf>
    HK_DEVICE void write(int32_t column, PoolOf pool_of) const {
        if (p.counts.data && column == 0)
            store_index(p.counts, row, 0, count());
        if (column >= p.width)
            return;
        const int32_t token = token_at(
            column, column < history ? checked_index(pool_of(column >> log2_pool), whole_pools,
                                                     p.rows, HIPKV_FAULT_POSITION, row, column)
                                     : -1);
        if (p.slots.data) {
            const int32_t checked =
                checked_index(request, p.table.num_requests, p.rows, HIPKV_FAULT_REQUEST, row);
            store_index(p.slots, row, column,
                        lookup_slot(p.table, checked, token, p.rows, row, column));
        }
        if (p.tokens.data)
            store_index(p.tokens, row, column,
                        p.makes_global && token >= 0 ? global_position(p.table, token) : token);
    }

    HK_DEVICE bool is_usual() const {
        return p.is_usual && (uint32_t)request < (uint32_t)p.table.num_requests;
    }

    // The same in a quarter of the instructions, for those of COLUMNS columns, `step` apart, that
    // lie below `end`. pool_of() must take any rank, and give whole pools or -1. If it returns
    // false, there may be a fault, and write() must repeat these columns.
    template <int COLUMNS, typename PoolOf>
    HK_DEVICE bool write_usual(int32_t first, int32_t step, int32_t end, PoolOf pool_of) const {
        const auto *table = (const int32_t *)element_at(p.table.pages, request);
        auto *slots = (int32_t *)element_at(p.slots, row) + first;
        auto *tokens = (int32_t *)element_at(p.tokens, row) + first;
        int32_t pages[COLUMNS], offsets[COLUMNS];
        bool is_sound = true;
        for_each<COLUMNS>([&](int i) {
            const int32_t column = first + i * step;
            const int32_t token =
                either(column < end, token_at(column, pool_of(column >> log2_pool)), -1);
            const auto [index, offset] = hk_divide(greater(token, 0), p.table.page_size);
            is_sound &= index < p.table.num_columns;
            pages[i] = token >= 0 && is_sound ? table[index] : -1;
            offsets[i] = offset;
            if (p.tokens.data && column < end)
                tokens[i * step] = token;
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
    const hk_extent extent;
    const int log2_pool = p.ranges.log2_pool_size, in_pool = (1 << log2_pool) - 1;
    const int32_t request = extent.request;
    const int32_t length = log2_pool ? extent.tokens : extent.end - extent.start;
    const int32_t whole_pools = length >> log2_pool;
    const int32_t history = lesser(whole_pools, p.k) << log2_pool;

    HK_DEVICE int32_t count() const { return history + (length & in_pool); }

    HK_DEVICE int32_t token_at(int32_t column, int32_t chosen) const {
        const int32_t pool =
            either(column < history, chosen, either(column < count(), whole_pools, -1));
        return pool < 0 ? -1 : pool << log2_pool | (column & in_pool);
    }
};

} // namespace hipkv

#endif
