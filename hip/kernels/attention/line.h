// A line: groups stand tile after tile, and are cut into equal shares, one for each block. Only the
// device knows the lengths, so each block adds them up to find its share. That takes less than a
// launch would.
//
//   groups   |    0    | 1 |            2              |  3  |
//   shares   |      0      |      1      |      2      |  3  |
//   splits   |  whole  |whl|   opening   |  following  |whole|
#ifndef HK_KERNELS_ATTENTION_LINE_H
#define HK_KERNELS_ATTENTION_LINE_H

#include "device/scan.h"
#include "kernels/attention/sources/sources.h"

namespace hipkv {

HK_DEVICE int32_t divide_up(uint32_t value, uint32_t divisor) {
    return (int32_t)((value + divisor - 1) / divisor);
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
struct line_share {
    const hk_attention_params &params;
    share_memory<THREADS> &share;
    const int32_t own_share;
    const bool is_recorder; // among the blocks that have this share
    const hk_schedule &schedule = params.schedule;
    const hk_line &line = schedule.line;

    // All of the block's threads call this, before any other.
    HK_DEVICE void find() {
        const int32_t each = are_all_rows_united() ? 0 : divide_up(line.groups.value, THREADS);
        const int32_t first = thread_index() * each, end = lesser(first + each, line.groups.value);
        if (thread_index() == 0) {
            share.not_first_place = share.end_place = share.first_tile = share.only_group.tokens =
                0;
            share.end_tile = INT32_MAX;
            if (line.groups.value > line.shares.value && is_recorder)
                schedule.records[own_share].count = 0;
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
            greater(hk_divide((int32_t)sum.total + line.shares.value - 1, line.shares).quotient, 1);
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
            const int32_t part = own_share - cuts.first_share;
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

    HK_DEVICE int splits() const {
        return share.end_place ? wave_uniform((int)share.end_place) - first_place() : 0;
    }

    HK_DEVICE int32_t group_of(int index) const { return group_at(first_place() + index); }

    HK_DEVICE kv_split split(int index, const group_keys &keys) const {
        const int32_t place = first_place() + index, tiles = keys.tiles;
        kv_split mine = {};
        mine.keys = keys;
        mine.first_tile = index == 0 ? share.first_tile : 0;
        mine.end_tile = index + 1 == splits() ? lesser(tiles, share.end_tile) : tiles;
        mine.partial = mine.first_tile > 0 ? own_share : opening_partial(place, own_share);
        return mine;
    }

  private:
    HK_DEVICE int32_t first_place() const { return wave_uniform((int)~share.not_first_place); }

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
                                 ? own_share == 0
                                 : own_share == cuts.first_share && cuts.count > 1;
        if (is_mine && is_recorder)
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
};

} // namespace hipkv

#endif
