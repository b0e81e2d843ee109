// The scheduler: which tiles of which groups a block attends to.
//
// The first groups of a launch have a fixed number of splits, each with a block of its own. The
// rest stand in a line (line.h), or are an overflow: a few rows of an even batch, whose short
// splits the first blocks attend to before their own.
#ifndef HK_KERNELS_ATTENTION_SCHEDULER_H
#define HK_KERNELS_ATTENTION_SCHEDULER_H

#include "device/entry.h"
#include "kernels/attention/line.h"

namespace hipkv {

// MI300 and MI350 deal blocks to their XCDs round robin. This gives each a run of neighbours.
HK_DEVICE int32_t ordered_by_xcd(const hk_schedule &schedule, int32_t block) {
    if (!hk_traits_of(TARGET).has_xcds || block >= schedule.ordered_blocks)
        return block;
    const auto [round, xcd] = hk_divide(block, schedule.xcds);
    const int32_t in_run = round & ((1 << schedule.log2_xcd_run) - 1);
    return (round - in_run) * schedule.xcds.value + (xcd << schedule.log2_xcd_run) + in_run;
}

template <int THREADS>
struct scheduler {
    // A kernel begins here. It must still wait for the previous one, which an even batch puts off.
    HK_DEVICE scheduler(const hk_attention_params &all, int64_t first_block,
                        share_memory<THREADS> &memory)
        : params(read_anew(all)), share(memory),
          own(place_of((int32_t)begin_block_early<sizeof all>(&params, first_block))) {
        if (!schedule.is_even || has_share())
            wait_for_previous_kernel();
        if (__builtin_expect(has_share(), 0))
            line().find();
    }

    // Calls body(params, split) for each of the block's splits that has rows.
    template <typename Body>
    HK_DEVICE void for_each_split(int tile_rows, Body body) const {
        int index = 0;
        kv_split mine = {};
        // The compiler hoists nothing out of a loop with a second way in. Otherwise the addresses
        // of the prologue and the epilogue would take registers all through the main loop.
        if (hidden_false())
            goto attend;
        NO_UNROLL
        for (; index < splits(); index++) {
            mine = scheduler(*this).split(index, tile_rows);
            if (mine.keys.tokens == 0)
                continue;
        attend:
            body(read_anew(params), mine);
        }
    }

  private:
    const hk_attention_params &params;
    const hk_schedule &schedule = params.schedule;
    share_memory<THREADS> &share;
    const hk_division own; // the block's fixed split or share, and its query tile

    HK_DEVICE scheduler(const scheduler &other)
        : params(read_anew(other.params)), share(other.share), own(other.own) {}

    // The query tiles of a split have neighbouring blocks, so that they share its keys in L2.
    HK_DEVICE hk_division place_of(int32_t block) const {
        return hk_divide(ordered_by_xcd(schedule, block >> log2_cluster()), schedule.query_tiles);
    }

    HK_DEVICE int log2_cluster() const { return HAS_CLUSTERS ? schedule.log2_cluster : 0; }
    HK_DEVICE int rank() const { return cluster_rank(log2_cluster()); }
    // Among the blocks that have the same splits.
    HK_DEVICE bool is_recorder() const { return own.remainder == 0 && rank() == 0; }
    HK_DEVICE bool has_share() const { return own.quotient >= schedule.fixed_splits; }
    HK_DEVICE bool cluster_has_overflow() const { return own.quotient < schedule.overflow_splits; }

    HK_DEVICE line_share<THREADS> line() const {
        return {params, share, own.quotient - schedule.fixed_splits, is_recorder()};
    }

    HK_DEVICE int splits() const {
        return __builtin_expect(has_share(), 0) ? line().splits()
                                                : 1 + (cluster_has_overflow() && rank() == 0);
    }

    HK_DEVICE kv_split part_of(const group_keys &keys, int32_t part, int32_t tiles) const {
        return {keys, part * tiles, lesser(keys.tiles, (part + 1) * tiles), own.quotient, 0, 0, 0};
    }

    // A block finds its code cold, so this reads nothing and has no branch.
    HK_DEVICE kv_split even_split(const hk_fixed_cut &cut) const {
        const auto [group, part] = hk_divide(own.quotient, cut.splits);
        group_keys keys = without_keys(cut.first_group + group, 1, cut.first_group + group);
        keys.first.length = schedule.even_lengths[0];
        keys.second.length = schedule.even_lengths[1];
        return part_of(with_tiles(keys, schedule.log2_tile_keys), part, cut.tiles);
    }

    HK_DEVICE kv_split uneven_split() const {
        const hk_fixed_cut &cut = schedule.fixed;
        const auto [group, part] = hk_divide(own.quotient, cut.splits);
        const group_keys keys = keys_of(params, cut.first_group + group);
        const int32_t tiles =
            greater(hk_divide(keys.tiles + schedule.divisor.value - 1, schedule.divisor).quotient,
                    cut.tiles);
        if (cut.splits.value > 1 && part == 0 && is_recorder() && thread_index() == 0)
            schedule.records[group] = {keys.token, keys.tokens, divide_up(keys.tiles, tiles),
                                       own.quotient, own.quotient + 1};
        return part_of(keys, part, tiles);
    }

    // A block that has attended to an overflow's split takes fewer tiles than the others.
    HK_DEVICE void divide_in_cluster(kv_split &mine) const {
        const int32_t first = mine.first_tile,
                      late = cluster_has_overflow() ? schedule.overflow_cost : 0;
        const uint32_t count = mine.end_tile - first + late;
        const auto cut = [&](uint64_t part) {
            return first + greater((int32_t)(count * part >> mine.log2_cluster) - late, 0);
        };
        mine.first_tile = cut(rank());
        mine.end_tile = cut(rank() + 1);
    }

    HK_DEVICE kv_split split(int index, int tile_rows) const {
        const bool is_overflow = index == 0 && cluster_has_overflow() && rank() == 0;
        kv_split mine;
        if (__builtin_expect(has_share(), 0))
            mine = line().split(index);
        else if (__builtin_expect(!schedule.is_even, 0))
            mine = uneven_split();
        else
            mine = even_split(is_overflow ? schedule.overflow : schedule.fixed);
        mine.is_first = index == 0;
        mine.first_row = own.remainder * tile_rows;
        if (mine.first_tile == 0 && mine.end_tile == mine.keys.tiles)
            mine.partial = -1;
        if ((mine.first_tile > 0 && mine.first_tile >= mine.keys.tiles) ||
            mine.first_row >= mine.keys.tokens * params.token_runs.value * RUN_ROWS)
            mine.keys.tokens = 0;
        mine.log2_cluster = is_overflow ? 0 : log2_cluster();
        if (mine.log2_cluster)
            divide_in_cluster(mine);
        return as_uniform(mine);
    }
};

} // namespace hipkv

#endif
