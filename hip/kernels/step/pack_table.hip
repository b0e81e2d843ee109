// The used part of each row of a table, in ragged form.
#include "params/step/pack_table.h"

#include "device/block_table.h"
#include "device/entry.h"
#include "device/scan.h"
#include "kernels/step/index_runs.h"

namespace hipkv {
namespace {

constexpr int SCAN_THREADS = 512, COPY_THREADS = 256, DEPTH = 4;
static_assert(int64_t{SCAN_THREADS} * HK_PACK_MAX_COLUMNS <= UINT32_MAX);

struct page_list {
    int32_t pages, last_page_len;
};

HK_DEVICE page_list page_list_of(const hk_pack_table_params &p, int64_t row) {
    const hk_table_view &table = p.table;
    const int64_t length = row < live_rows(p.rows) ? load_index(p.lengths, row) : 0;
    const int32_t owned =
        owned_length(table, (int32_t)lesser<int64_t>(greater<int64_t>(length, 0), INT32_MAX));
    const hk_division last = hk_divide(greater(owned - 1, 0), table.page_size);
    if (length > INT32_MAX || (owned > 0 && last.quotient >= table.num_columns)) {
        report_fault(p.rows, HIPKV_FAULT_LENGTH, row, table.num_columns);
        return {table.num_columns, table.page_size.value};
    }
    return owned > 0 ? page_list{last.quotient + 1, last.remainder + 1} : page_list{};
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(SCAN_THREADS, 1)
    pack_indptr(HK_KERNEL_ARGUMENT hk_pack_table_params p, int64_t first_block) {
    begin_block(p, first_block);
    page_list list = {};
    scan_rows<SCAN_THREADS>(
        p.rows.count, [&](int64_t row) { return (list = page_list_of(p, row)).pages; },
        [&](int64_t row, int64_t before) {
            const int32_t begin = (int32_t)lesser<int64_t>(before, p.capacity);
            const int32_t room = p.capacity - begin;
            if (list.pages > room) {
                report_fault(p.rows, HIPKV_FAULT_LENGTH, row, room);
                list = {room, p.table.page_size.value};
            }
            store_index(p.indptr, row + 1, 0, begin + list.pages);
            if (p.last_page_lens.data)
                store_index(p.last_page_lens, row, 0, list.pages ? list.last_page_len : 0);
        });
    if (thread_index() == 0)
        store_index(p.indptr, 0, 0, 0);
}

__global__ void HK_LAUNCH_BOUNDS(COPY_THREADS, 1)
    pack_entries(HK_KERNEL_ARGUMENT hk_pack_table_params p, int64_t first_block) {
    const int64_t row = begin_block(p, first_block);
    const auto range = load_indices<2>(p.indptr, INT32_MAX, [&](int i) { return row + i; });
    const int32_t count = (int32_t)(range.at[1] - range.at[0]);
    for (int32_t first = thread_index(); first < count; first += DEPTH * COPY_THREADS) {
        const auto column = [&](int i) { return first + i * COPY_THREADS; };
        const auto entries = load_indices<DEPTH>(row_of(p.table.pages, row), count, column);
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            if (column(i) < count)
                store_index(p.packed, range.at[0] + column(i), 0,
                            checked_index(entries.at[i], p.table.num_pages, p.rows, p.entry_fault,
                                          row, column(i)));
    }
}

} // namespace hipkv

hk_kernel hk_pack_indptr_kernel =
    HK_KERNEL("pack_indptr", hipkv::SCAN_THREADS, sizeof(hipkv::scan_rounds<hipkv::SCAN_THREADS>),
              hipkv::pack_indptr);
hk_kernel hk_pack_entries_kernel =
    HK_KERNEL("pack_entries", hipkv::COPY_THREADS, 0, hipkv::pack_entries);
