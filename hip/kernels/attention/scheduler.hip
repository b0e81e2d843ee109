// Shares an uneven batch among the blocks that the device holds at once. Only the device knows the
// lengths, so this runs there.
//
// A row is cut into full spans, of a fair share of all tiles, and a last span with the rest. Blocks
// start in order, so the list has the full spans first, then the last spans, longest first.
#include "device/entry.h"
#include "kernels/attention/split_kv.h"
#include "params/attention/kernels.h"

namespace hipkv {

constexpr int BALANCE_ROW_LANES = 8, BALANCE_THREADS = HK_BALANCE_BLOCK_ROWS * BALANCE_ROW_LANES;

struct alignas(8) row_cut {
    int32_t full_spans, last_tiles;
};

struct balance_memory {
    row_cut cuts[HK_BALANCE_MAX_ROWS];
    float wave_tiles[BALANCE_THREADS / 32];
};

HK_DEVICE int32_t full_span_tiles(int32_t tiles, int32_t share) {
    return greater(share, divide_up(tiles, HK_MAX_SPLITS));
}

// Leaves each row's tiles in last_tiles.
HK_DEVICE int32_t fair_share(const hk_attention_params &p, balance_memory &memory) {
    float tiles = 0; // 32 bits would not hold the sum, and the share need not be exact
    for (int row = thread_index(); row < p.schedule.num_rows; row += BALANCE_THREADS) {
        memory.cuts[row].last_tiles = row_keys_of(p, row).tiles;
        tiles += (float)memory.cuts[row].last_tiles;
    }
    tiles = wave_sum(tiles);
    if (lane_index() == 0)
        memory.wave_tiles[thread_index() / WAVE_SIZE] = tiles;
    block_barrier();
    tiles = 0;
    for (int wave = 0; wave < BALANCE_THREADS / WAVE_SIZE; wave++)
        tiles += memory.wave_tiles[wave];
    // A little more than fair, so that rows just over a share do not leave a sliver.
    const float share = float_min(tiles * 1.0625F / (float)p.schedule.capacity + 1, 0x1p30F);
    return greater((int32_t)share, p.schedule.least_tiles);
}

__global__ void HK_LAUNCH_BOUNDS(BALANCE_THREADS, 1)
    sparse_mla_balance(HK_KERNEL_ARGUMENT hk_attention_params p, int64_t first_block) {
    const int block = (int)begin_block<BEFORE_WAIT>(p, first_block);
    const hk_schedule &schedule = p.schedule;
    balance_memory &memory = shared_memory<balance_memory>();
    const int32_t share = fair_share(p, memory);
    const int row = block * HK_BALANCE_BLOCK_ROWS + thread_index() / BALANCE_ROW_LANES;
    const int lane = thread_index() % BALANCE_ROW_LANES;
    const int32_t row_tiles = row < schedule.num_rows ? memory.cuts[row].last_tiles : 0;
    block_barrier();

    const auto cut = [share](int32_t tiles) {
        const int32_t each = full_span_tiles(tiles, share),
                      full_spans = greater(tiles - 1, 0) / each;
        return row_cut{full_spans, tiles - full_spans * each};
    };
    for (int each = thread_index(); each < schedule.num_rows; each += BALANCE_THREADS)
        memory.cuts[each] = cut(memory.cuts[each].last_tiles);
    block_barrier();

    const row_cut mine = cut(row_tiles);
    int32_t all_full = 0, all_split = 0, earlier_full = 0, earlier_split = 0, rank = 0;
    for (int other = lane; other < schedule.num_rows; other += BALANCE_ROW_LANES) {
        const row_cut theirs = memory.cuts[other];
        all_full += theirs.full_spans;
        all_split += theirs.full_spans > 0;
        earlier_full += other < row ? theirs.full_spans : 0;
        earlier_split += other < row && theirs.full_spans > 0;
        rank += theirs.last_tiles + (other < row) > mine.last_tiles;
    }
    all_full = wave_sum<BALANCE_ROW_LANES>(all_full);
    earlier_full = wave_sum<BALANCE_ROW_LANES>(earlier_full);
    all_split = wave_sum<BALANCE_ROW_LANES>(all_split);
    earlier_split = wave_sum<BALANCE_ROW_LANES>(earlier_split);
    rank = wave_sum<BALANCE_ROW_LANES>(rank);
    const int32_t partial = earlier_full + earlier_split;

    if (block == 0)
        for (int i = thread_index(); i < schedule.capacity; i += BALANCE_THREADS) {
            if (i >= all_full)
                schedule.spans[schedule.num_rows + i] = {-1, 0, 0, -1};
            if (i >= all_split)
                schedule.split_rows[i] = {};
        }
    if (row >= schedule.num_rows)
        return;
    const int32_t each = full_span_tiles(row_tiles, share);
    for (int i = lane; i < mine.full_spans; i += BALANCE_ROW_LANES)
        schedule.spans[earlier_full + i] = {row, i * each, (i + 1) * each, partial + i};
    if (lane == 0) {
        schedule.spans[all_full + rank] = {row, row_tiles - mine.last_tiles, row_tiles,
                                           mine.full_spans ? partial + mine.full_spans : -1};
        if (mine.full_spans)
            schedule.split_rows[earlier_split] = {row, partial, mine.full_spans + 1};
    }
}

} // namespace hipkv

hk_kernel hk_attention_balance_kernel =
    HK_KERNEL("sparse_mla_balance", hipkv::BALANCE_THREADS, sizeof(hipkv::balance_memory),
              hipkv::sparse_mla_balance);
