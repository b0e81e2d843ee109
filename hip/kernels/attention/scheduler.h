// The scheduler: which tiles of which groups a block attends to.
//
// The first groups of a launch have a fixed number of splits, each with a block of its own. The
// rest stand in a line, tile after tile, which is cut into equal shares. Only the device knows the
// lengths, so each block adds them up to find its share. That takes less than a launch would.
//
//   groups   |    0    | 1 |            2              |  3  |
//   shares   |      0      |      1      |      2      |  3  |
//   splits   |  whole  |whl|   opening   |  following  |whole|
#ifndef HK_KERNELS_ATTENTION_SCHEDULER_H
#define HK_KERNELS_ATTENTION_SCHEDULER_H

#include "device/entry.h"
#include "device/scan.h"
#include "kernels/attention/sources/paged.h"
#include "kernels/attention/sources/united.h"

namespace hipkv {

HK_DEVICE group_keys keys_of(const hk_attention_params &params, int32_t group) {
    if (__builtin_expect(params.source == HK_PAGED_KEYS, 0))
        return paged_keys_of(params, group);
    if (__builtin_expect(params.unions[0].data != nullptr, 0)) {
        const bool is_group = params.source == HK_UNITED_KEYS;
        const group_keys united = united_keys_of(
            params, is_group ? group : hk_divide(group, params.union_tokens).quotient);
        if (is_group)
            return united;
        if (united.tokens)
            return without_keys(group, 0, group);
    }
    return listed_keys_of(params, group);
}

HK_DEVICE int32_t divide_up(uint32_t value, uint32_t divisor) {
    return (int32_t)((value + divisor - 1) / divisor);
}

// MI300 and MI350 deal blocks to their XCDs round robin. This gives each a run of neighbours.
HK_DEVICE int32_t ordered_by_xcd(const hk_schedule &schedule, int32_t block) {
    if (!hk_traits_of(TARGET).has_xcds || block >= schedule.ordered_blocks)
        return block;
    const auto [round, xcd] = hk_divide(block, schedule.xcds);
    const int32_t in_run = round & ((1 << schedule.log2_xcd_run) - 1);
    return (round - in_run) * schedule.xcds.value + (xcd << schedule.log2_xcd_run) + in_run;
}

// A block's share has the groups at these places in the line, less some of the first's and the
// last's tiles. It must outlive the block's other uses of shared memory.
template <int THREADS>
struct share_memory {
    uint32_t not_first_place, end_place; // the complement, so that both are maxima
    int32_t first_tile, end_tile;
    group_keys only_group; // if it has tokens, the share has no other
    scan_memory<THREADS> scans[3];
};

template <int THREADS>
struct scheduler {
    // A kernel begins here. It must still wait for the previous one, which an even batch puts off.
    HK_DEVICE scheduler(const hk_attention_params &all, int64_t first_block,
                        share_memory<THREADS> &memory)
        : params(read_anew(all)), share(memory),
          own(place_of((int32_t)begin_block_early<sizeof all>(&params, first_block))) {
        if (!schedule.even_splits || has_share())
            wait_for_previous_kernel();
        if (__builtin_expect(has_share(), 0))
            find_share();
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
    HK_DEVICE scheduler(const scheduler &other)
        : params(read_anew(other.params)), share(other.share), own(other.own) {}

    HK_DEVICE int32_t first_place() const { return wave_uniform((int)~share.not_first_place); }

    HK_DEVICE int splits() const {
        if (!has_share())
            return 1;
        return share.end_place ? wave_uniform((int)share.end_place) - first_place() : 0;
    }

    // The query tiles of a split have neighbouring blocks, so that they share its keys in L2.
    HK_DEVICE kv_split split(int index, int tile_rows) const {
        const auto [fixed_group, in_group] = hk_divide(own.quotient, schedule.splits);
        const int32_t place = has_share() ? first_place() + index : 0;
        kv_split mine;
        if (has_share() && share.only_group.tokens)
            mine.keys = share.only_group;
        else
            mine.keys =
                keys_of(params, has_share() ? group_at(place) : schedule.first_group + fixed_group);
        const int32_t tiles = mine.keys.tiles;
        if (has_share()) {
            mine.first_tile = index == 0 ? share.first_tile : 0;
            mine.end_tile = index + 1 == splits() ? lesser(tiles, share.end_tile) : tiles;
            mine.partial = mine.first_tile > 0 ? own_share() : opening_partial(place, own_share());
        } else {
            const int32_t each =
                greater(hk_divide(tiles + schedule.divisor.value - 1, schedule.divisor).quotient,
                        schedule.least_tiles);
            mine.first_tile = in_group * each;
            mine.end_tile = lesser(tiles, mine.first_tile + each);
            mine.partial = own.quotient;
            if (__builtin_expect(!schedule.even_splits && schedule.splits.value > 1, 0) &&
                in_group == 0 && is_recorder() && thread_index() == 0)
                schedule.records[fixed_group] = {mine.keys.token, mine.keys.tokens,
                                                 divide_up(tiles, each), own.quotient,
                                                 own.quotient + 1};
        }
        mine.is_first = index == 0;
        mine.first_row = own.remainder * tile_rows;
        if (mine.first_tile == 0 && mine.end_tile == tiles)
            mine.partial = -1;
        if ((mine.first_tile > 0 && mine.first_tile >= tiles) ||
            mine.first_row >= mine.keys.tokens * params.token_runs.value * RUN_ROWS)
            mine.keys.tokens = 0;
        if constexpr (HAS_CLUSTERS) {
            const int32_t count = mine.end_tile - mine.first_tile, rank = cluster_rank(schedule);
            const auto cut = [&](int64_t part) {
                return mine.first_tile + (int32_t)(count * part >> schedule.log2_cluster);
            };
            mine.end_tile = cut(rank + 1);
            mine.first_tile = cut(rank);
        }
        return as_uniform(mine);
    }

    const hk_attention_params &params;
    const hk_schedule &schedule = params.schedule;
    const hk_line &line = schedule.line;
    share_memory<THREADS> &share;
    const hk_division own; // the block's fixed split or share, and its query tile

    HK_DEVICE hk_division place_of(int32_t block) const {
        return hk_divide(ordered_by_xcd(schedule, block >> log2_cluster_of(schedule)),
                         schedule.query_tiles);
    }
    // Among the blocks that have the same splits.
    HK_DEVICE bool is_recorder() const { return own.remainder == 0 && cluster_rank(schedule) == 0; }

    HK_DEVICE int32_t own_share() const { return own.quotient - schedule.fixed_splits; }
    HK_DEVICE bool has_share() const { return own_share() >= 0; }

    // A line of many groups takes every stride-th, round and round. The blocks then work on
    // neighbouring groups at any time, whose keys L2 is likely to hold.
    HK_DEVICE int32_t group_at(int32_t place) const {
        return line.first_group + hk_divide(place * line.stride, line.groups).remainder +
               hk_divide(place, line.cycle).quotient;
    }

    // No two groups that are cut open in the same share.
    HK_DEVICE int32_t record_of(int32_t place, int32_t first_share) const {
        return line.groups.value <= line.shares.value ? place : first_share;
    }
    HK_DEVICE int32_t opening_partial(int32_t place, int32_t first_share) const {
        return line.shares.value + record_of(place, first_share);
    }

    HK_DEVICE int32_t units_of(const group_keys &keys) const {
        return ((keys.tiles - 1) >> line.log2_unit_tiles) + 1;
    }
    // Even passing over a group takes time.
    HK_DEVICE uint32_t extent_of(const group_keys &keys) const {
        return keys.tokens ? units_of(keys) + line.overhead : 1;
    }

    // A group is in `count` shares. The first has `opening` of its units, and the others `step`.
    struct group_cuts {
        int32_t first_share, count, opening, step;
    };

    // Half of a group's overhead stands before its tiles, so a cut near its border moves there.
    HK_DEVICE group_cuts cuts_in_line(const group_keys &keys, uint32_t start, uint32_t step) const {
        if (line.keeps_groups_whole)
            return {(int32_t)((start + extent_of(keys) / 2) / step), 1, 0, 0};
        const uint32_t first_unit = start + line.overhead / 2, first_share = first_unit / step;
        const auto opening = (int32_t)((first_share + 1) * step - first_unit);
        return {(int32_t)first_share, 1 + divide_up(greater(units_of(keys) - opening, 0), step),
                opening, (int32_t)step};
    }

    // A share with parts of two groups pays the overhead twice. So if splits of a little more than
    // a share are few enough, each gets a share of its own. Each thread has one group.
    HK_DEVICE bool cut_at_borders(const group_keys &keys, uint32_t step, group_cuts &cuts) {
        const auto count_at = [&](uint32_t most) {
            return (uint32_t)(keys.tokens ? greater(divide_up(units_of(keys), most), 1) : 0);
        };
        const uint32_t both = count_at(step) | count_at(step + line.overhead) << 16;
        const prefix_sum sum = block_prefix_sum(share.scans[1], both);
        const int shift = (sum.total & 0xFFFF) <= (uint32_t)line.shares.value ? 0 : 16;
        const auto half = [shift](uint32_t pair) { return (int32_t)(pair >> shift & 0xFFFF); };
        const int32_t each = divide_up(units_of(keys), greater(half(both), 1));
        cuts = {half(sum.before), half(both), each, each};
        return half(sum.total) <= line.shares.value;
    }

    HK_DEVICE void record(int32_t place, const group_keys &keys, const group_cuts &cuts) const {
        const bool is_mine = line.groups.value <= line.shares.value
                                 ? own_share() == 0
                                 : own_share() == cuts.first_share && cuts.count > 1;
        if (is_mine && is_recorder())
            schedule.records[record_of(place, cuts.first_share)] = {
                keys.token, keys.tokens, cuts.count, opening_partial(place, cuts.first_share),
                cuts.first_share + 1};
    }

    // The second pass of shared keys mostly has nothing to do, which the unions tell sooner than
    // the rows.
    HK_DEVICE bool are_all_rows_united() {
        if (params.source != HK_LISTED_KEYS || !params.unions[0].data ||
            line.groups.value <= line.shares.value)
            return false;
        bool has_rows = false;
        NO_UNROLL
        for (int32_t group = thread_index();
             (int64_t)group * params.union_tokens.value < params.rows.count; group += THREADS)
            has_rows |= !united_keys_of(params, group).tokens;
        return block_prefix_sum(share.scans[2], has_rows).total == 0;
    }

    HK_DEVICE void find_share() {
        const int32_t each = are_all_rows_united() ? 0 : divide_up(line.groups.value, THREADS);
        const int32_t first = thread_index() * each, end = lesser(first + each, line.groups.value);
        if (thread_index() == 0) {
            share.not_first_place = share.end_place = share.first_tile = share.only_group.tokens =
                0;
            share.end_tile = INT32_MAX;
            if (line.groups.value > line.shares.value && is_recorder())
                schedule.records[own_share()].count = 0;
        }
        group_keys keys = {};
        uint32_t extent = 0;
        NO_UNROLL
        for (int32_t place = first; place < end; place++) {
            keys = keys_of(params, group_at(place));
            extent += extent_of(keys);
        }
        const prefix_sum sum = block_prefix_sum(share.scans[0], extent);
        const uint32_t step =
            greater(hk_divide((int32_t)sum.total + line.shares.value - 1, line.shares).quotient,
                    schedule.least_tiles);
        group_cuts cuts;
        const bool is_at_borders =
            each == 1 && !line.keeps_groups_whole && cut_at_borders(keys, step, cuts);

        uint32_t start = sum.before, not_first_place = 0, end_place = 0;
        NO_UNROLL
        for (int32_t place = first; place < end; place++) {
            if (each > 1)
                keys = keys_of(params, group_at(place));
            if (!is_at_borders)
                cuts = cuts_in_line(keys, start, step);
            start += extent_of(keys);
            record(place, keys, cuts);
            const int32_t part = own_share() - cuts.first_share;
            if (keys.tokens && part >= 0 && part < cuts.count) {
                not_first_place = greater(not_first_place, ~(uint32_t)place);
                end_place = place + 1;
                if (is_at_borders)
                    share.only_group = keys;
            }
            if (part > 0 && part < cuts.count)
                share.first_tile = (cuts.opening + (part - 1) * cuts.step) << line.log2_unit_tiles;
            if (part >= 0 && part < cuts.count - 1)
                share.end_tile = (cuts.opening + part * cuts.step) << line.log2_unit_tiles;
        }
        if (end_place) {
            max_in_shared(&share.not_first_place, not_first_place);
            max_in_shared(&share.end_place, end_place);
        }
        block_barrier();
    }
};

} // namespace hipkv

#endif
