// Rows of token positions, listed or a window, to rows of slots.
#include "params/step/index_to_slot.h"

#include "device/block_table.h"
#include "device/entry.h"
#include "device/scan.h"
#include "kernels/step/index_runs.h"

namespace hipkv {
namespace {

// A round takes 2,048 columns, each wave a run of them, with DEPTH loads in flight in each lane.
constexpr int THREADS = 512, DEPTH = 4;
[[maybe_unused]] constexpr int RESIDENT_BLOCKS = 4;
using totals = scan_rounds<THREADS>;

struct slot_row {
    hk_view slots;
    int32_t length;
};

HK_DEVICE slot_row output_of(const hk_index_to_slot_params &p, int64_t row, bool is_live) {
    if (!p.indptr.data)
        return {row_of(p.slots, row), p.width};
    hk_view slots = p.slots;
    if (!is_live)
        return {slots, 0};
    const int64_t begin = load_index(p.indptr, row), end = load_index(p.indptr, row + 1);
    if (begin < 0 || end <= begin)
        return {slots, 0};
    if (end > p.total) {
        report_fault(p.rows, HIPKV_FAULT_LENGTH, row);
        return {slots, 0};
    }
    slots.data = element_at(slots, begin);
    return {slots, (int32_t)(end - begin)};
}

// A lane's columns are WAVE_SIZE apart.
HK_DEVICE uint32_t column_of(uint32_t first, int i) {
    return first + i * WAVE_SIZE;
}

HK_DEVICE packet<int32_t, DEPTH> map_positions(const hk_index_to_slot_params &p, int64_t row,
                                               uint32_t first, int32_t request,
                                               const packet<int64_t, DEPTH> &positions) {
    table_place places[DEPTH];
    UNROLL
    for (int i = 0; i < DEPTH; i++)
        places[i] = place_of(p.table, request, positions.at[i]);
    const auto pages =
        load_indices<DEPTH>(row_of(p.table.pages, greater(request, 0)), p.table.num_columns,
                            [&](int i) { return places[i].column; });
    packet<int32_t, DEPTH> slots;
    UNROLL
    for (int i = 0; i < DEPTH; i++)
        slots.at[i] =
            slot_in_page(p.table, places[i], pages.at[i], p.rows, row, column_of(first, i));
    return slots;
}

// positions_from(first, mapped) gives a lane's positions, and -1 from column `mapped` on.
template <typename PositionsFrom>
HK_DEVICE void map_row(const hk_index_to_slot_params &p, int64_t row, bool is_live,
                       PositionsFrom positions_from) {
    const slot_row out = output_of(p, row, is_live);
    const uint32_t mapped = is_live ? lesser(out.length, p.width) : 0;
    const int own_column = thread_index() / WAVE_SIZE * WAVE_SIZE * DEPTH + lane_index();
    int32_t count = 0;
    NO_UNROLL
    for (uint32_t round = 0; round * THREADS * DEPTH < mapped; round++) {
        const uint32_t first = round * THREADS * DEPTH + own_column;
        const int32_t request = request_of(p.table, p.requests, p.rows, row);
        const auto slots = map_positions(p, row, first, request, positions_from(first, mapped));
        int32_t ranks[DEPTH] = {}, before = 0;
        if (p.compacts || p.counts.data) {
            int32_t in_wave = 0;
            UNROLL
            for (int i = 0; i < DEPTH; i++) {
                const uint64_t valid = wave_ballot(slots.at[i] >= 0);
                ranks[i] = in_wave + count_bits(valid & ((uint64_t{1} << lane_index()) - 1));
                in_wave += count_bits(valid);
            }
            const prefix_sum waves = block_prefix_sum(shared_memory<totals>()[round & 1],
                                                      lane_index() == WAVE_SIZE - 1 ? in_wave : 0);
            before = count + (int32_t)waves.before;
            count += (int32_t)waves.total;
        }

        UNROLL
        for (int i = 0; i < DEPTH; i++)
            if (p.compacts ? slots.at[i] >= 0 : column_of(first, i) < mapped)
                store_index(out.slots, p.compacts ? before + ranks[i] : column_of(first, i), 0,
                            slots.at[i]);
    }
    const int64_t written = p.compacts ? count : mapped;
    NO_UNROLL
    for (int64_t column = written + thread_index(); column < out.length; column += THREADS)
        store_index(out.slots, column, 0, -1);
    if (p.counts.data && thread_index() == 0)
        store_index(p.counts, row, 0, count);
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(THREADS, RESIDENT_BLOCKS)
    index_to_slot(HK_KERNEL_ARGUMENT hk_index_to_slot_params p, int64_t first_block) {
    const int64_t row = begin_block(p, first_block);
    map_row(p, row, row < live_rows(p.rows), [&](uint32_t first, int32_t mapped) {
        return load_indices<DEPTH>(row_of(p.indices, row), mapped,
                                   [&](int i) { return column_of(first, i); });
    });
}

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    window_slots(HK_KERNEL_ARGUMENT hk_index_to_slot_params p, int64_t first_block) {
    const int64_t row = begin_block(p, first_block);
    const int32_t position =
        checked_index(row < live_rows(p.rows) ? load_index(p.indices, row) : -1, INT32_MAX, p.rows,
                      HIPKV_FAULT_POSITION, row);
    int32_t seen = position + 1, skipped = 0;
    if (p.ends.data && position >= 0)
        seen = greater(
            checked_index(load_index(p.ends, row), INT32_MAX, p.rows, HIPKV_FAULT_POSITION, row),
            0);
    if (p.starts.data)
        skipped = (int32_t)lesser<int64_t>(greater<int64_t>(load_index(p.starts, row), 0), seen);
    const int32_t end = hk_divide(seen, p.compression).quotient;
    const uint32_t length = lesser(end - hk_divide(skipped, p.compression).quotient, p.width);
    map_row(p, row, position >= 0, [&](uint32_t first, int32_t) {
        packet<int64_t, DEPTH> positions;
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            positions.at[i] =
                column_of(first, i) < length ? int64_t{end - length + column_of(first, i)} : -1;
        return positions;
    });
}

} // namespace hipkv

hk_kernel hk_index_to_slot_kernel =
    HK_KERNEL("index_to_slot", hipkv::THREADS, sizeof(hipkv::totals), hipkv::index_to_slot);
hk_kernel hk_window_slots_kernel =
    HK_KERNEL("window_slots", hipkv::THREADS, sizeof(hipkv::totals), hipkv::window_slots);
