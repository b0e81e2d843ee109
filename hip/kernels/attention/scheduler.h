// The scheduler: which tiles of which groups a block attends to.
//
// The first groups of a launch have a fixed number of splits, each with a block of its own. The
// rest stand in a line (line.h), or are an overflow: the few rows of an even batch that a last
// round would have. Those are cut into short splits, whose blocks follow the others'.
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
          own(place_of((int32_t)begin_block_early<0>(&params, first_block))) {
        if (schedule.has_time_to_warm)
            warm_parameters<offsetof(hk_attention_params, angles)>(&params);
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
    HK_DEVICE int32_t past_fixed() const { return own.quotient - schedule.fixed_splits; }
    HK_DEVICE bool has_share() const { return past_fixed() >= 0 && !schedule.overflow_splits; }

    HK_DEVICE line_share<THREADS> line() const {
        return {params, share, past_fixed(), is_recorder()};
    }

    HK_DEVICE int splits() const { return __builtin_expect(has_share(), 0) ? line().splits() : 1; }

    static HK_DEVICE kv_split part_of(const group_keys &keys, int32_t part, int32_t tiles,
                                      int32_t partial) {
        return {keys, part * tiles, lesser(keys.tiles, (part + 1) * tiles), partial, 0, 0, 0};
    }

    // A block finds its code cold, so this reads nothing and has no branch. The overflow's splits
    // are too short to be worth a join, so each block of a cluster has its own.
    HK_DEVICE kv_split even_split(bool is_overflow) const {
        const hk_fixed_cut &cut = is_overflow ? schedule.overflow : schedule.fixed;
        const int32_t index =
            is_overflow ? (past_fixed() << log2_cluster()) + rank() : own.quotient;
        const auto [group, part] = hk_divide(index, cut.splits);
        group_keys keys =
            without_keys(cut.first_group + group, !is_overflow || index < schedule.overflow_splits,
                         cut.first_group + group);
        keys.first.length = schedule.even_lengths[0];
        keys.second.length = schedule.even_lengths[1];
        return part_of(with_tiles(keys, schedule.log2_tile_keys), part, cut.tiles, index);
    }

    HK_DEVICE kv_split uneven_split(int index) const {
        const hk_fixed_cut &cut = schedule.fixed;
        const auto [group, part] = hk_divide(own.quotient, cut.splits);
        group_keys keys;
        if (has_share() && share.only_group.tokens)
            keys = share.only_group;
        else
            keys = keys_of(params, has_share() ? line().group_of(index) : cut.first_group + group);
        if (has_share())
            return line().split(index, keys);
        const int32_t tiles =
            greater(hk_divide(keys.tiles + schedule.divisor.value - 1, schedule.divisor).quotient,
                    cut.tiles);
        if (cut.splits.value > 1 && part == 0 && is_recorder() && thread_index() == 0)
            schedule.records[group] = {keys.token, keys.tokens, divide_up(keys.tiles, tiles),
                                       own.quotient, own.quotient + 1};
        return part_of(keys, part, tiles, own.quotient);
    }

    HK_DEVICE void divide_in_cluster(kv_split &mine) const {
        const int32_t first = mine.first_tile, count = mine.end_tile - first;
        const auto cut = [&](int64_t part) {
            return first + (int32_t)(count * part >> mine.log2_cluster);
        };
        mine.first_tile = cut(rank());
        mine.end_tile = cut(rank() + 1);
    }

    HK_DEVICE kv_split split(int index, int tile_rows) const {
        const bool is_overflow = past_fixed() >= 0 && schedule.overflow_splits;
        kv_split mine;
        if (__builtin_expect(has_share() || !schedule.is_even, 0))
            mine = uneven_split(index);
        else
            mine = even_split(is_overflow);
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
