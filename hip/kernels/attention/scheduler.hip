// The dynamic scheduler. It shares an uneven batch among the blocks that the device holds at once.
// Only the device knows the lengths, so this runs there.
//
// A row is cut into full splits, of a fair share of all tiles, and a last split with the rest.
// Blocks start in order, so the list has the full splits first, then the last splits, longest
// first.
#include "device/entry.h"
#include "kernels/attention/sources/listed.h"
#include "kernels/attention/split_kv.h"

namespace hipkv {

constexpr int SCHEDULER_ROW_LANES = 8,
              SCHEDULER_THREADS = HK_SCHEDULER_BLOCK_ROWS * SCHEDULER_ROW_LANES;

struct alignas(8) row_cut {
    int32_t full_splits, last_tiles;
};

struct scheduler_memory {
    row_cut cuts[HK_SCHEDULER_MAX_ROWS];
    float wave_tiles[SCHEDULER_THREADS / 32];
};

HK_DEVICE int32_t full_split_tiles(int32_t tiles, int32_t share) {
    return greater(share, divide_up(tiles, HK_SCHEDULER_MAX_SPLITS));
}

// Leaves each row's tiles in last_tiles.
HK_DEVICE int32_t fair_share(const hk_attention_params &params, scheduler_memory &memory) {
    float tiles = 0; // 32 bits would not hold the sum, and the share need not be exact
    for (int row = thread_index(); row < params.schedule.num_rows; row += SCHEDULER_THREADS) {
        memory.cuts[row].last_tiles = listed_source::keys_of(params, row).tiles;
        tiles += (float)memory.cuts[row].last_tiles;
    }
    tiles = wave_sum(tiles);
    if (lane_index() == 0)
        memory.wave_tiles[thread_index() / WAVE_SIZE] = tiles;
    block_barrier();
    tiles = 0;
    for (int wave = 0; wave < SCHEDULER_THREADS / WAVE_SIZE; wave++)
        tiles += memory.wave_tiles[wave];
    // A little more than fair, so that rows just over a share do not leave a sliver.
    const float share = float_min(tiles * 1.0625F / (float)params.schedule.capacity + 1, 0x1p30F);
    return greater((int32_t)share, params.schedule.least_tiles);
}

__global__ void HK_LAUNCH_BOUNDS(SCHEDULER_THREADS, 1)
    sparse_mla_scheduler(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    const int block = (int)begin_block<BEFORE_WAIT>(params, first_block);
    const hk_schedule &schedule = params.schedule;
    scheduler_memory &memory = shared_memory<scheduler_memory>();
    const int32_t share = fair_share(params, memory);
    const int row = block * HK_SCHEDULER_BLOCK_ROWS + thread_index() / SCHEDULER_ROW_LANES;
    const int lane = thread_index() % SCHEDULER_ROW_LANES;
    const int32_t row_tiles = row < schedule.num_rows ? memory.cuts[row].last_tiles : 0;
    block_barrier();

    const auto cut = [share](int32_t tiles) {
        const int32_t each = full_split_tiles(tiles, share),
                      full_splits = greater(tiles - 1, 0) / each;
        return row_cut{full_splits, tiles - full_splits * each};
    };
    for (int each = thread_index(); each < schedule.num_rows; each += SCHEDULER_THREADS)
        memory.cuts[each] = cut(memory.cuts[each].last_tiles);
    block_barrier();

    const row_cut mine = cut(row_tiles);
    int32_t all_full = 0, all_split = 0, earlier_full = 0, earlier_split = 0, rank = 0;
    for (int other = lane; other < schedule.num_rows; other += SCHEDULER_ROW_LANES) {
        const row_cut theirs = memory.cuts[other];
        all_full += theirs.full_splits;
        all_split += theirs.full_splits > 0;
        earlier_full += other < row ? theirs.full_splits : 0;
        earlier_split += other < row && theirs.full_splits > 0;
        rank += theirs.last_tiles + (other < row) > mine.last_tiles;
    }
    all_full = wave_sum<SCHEDULER_ROW_LANES>(all_full);
    earlier_full = wave_sum<SCHEDULER_ROW_LANES>(earlier_full);
    all_split = wave_sum<SCHEDULER_ROW_LANES>(all_split);
    earlier_split = wave_sum<SCHEDULER_ROW_LANES>(earlier_split);
    rank = wave_sum<SCHEDULER_ROW_LANES>(rank);
    const int32_t partial = earlier_full + earlier_split;

    if (block == 0)
        for (int i = thread_index(); i < schedule.capacity; i += SCHEDULER_THREADS) {
            if (i >= all_full)
                schedule.split_list[schedule.num_rows + i] = {-1, 0, 0, -1};
            if (i >= all_split)
                schedule.split_rows[i] = {};
        }
    if (row >= schedule.num_rows)
        return;
    const int32_t each = full_split_tiles(row_tiles, share);
    for (int i = lane; i < mine.full_splits; i += SCHEDULER_ROW_LANES)
        schedule.split_list[earlier_full + i] = {row, i * each, (i + 1) * each, partial + i};
    if (lane == 0) {
        schedule.split_list[all_full + rank] = {row, row_tiles - mine.last_tiles, row_tiles,
                                                mine.full_splits ? partial + mine.full_splits : -1};
        if (mine.full_splits)
            schedule.split_rows[earlier_split] = {row, partial, mine.full_splits + 1};
    }
}

} // namespace hipkv

hk_kernel hk_attention_scheduler_kernel =
    HK_KERNEL("sparse_mla_scheduler", hipkv::SCHEDULER_THREADS, sizeof(hipkv::scheduler_memory),
              hipkv::sparse_mla_scheduler);
