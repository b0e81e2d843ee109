// Which keys a row has, and which of them a block attends to.
#ifndef HK_KERNELS_ATTENTION_SCHEDULE_H
#define HK_KERNELS_ATTENTION_SCHEDULE_H

#include "device/indices.h"
#include "device/wave.h"
#include "params/attention/attention.h"

namespace hipkv {

// A row's entries in one list of slots.
struct key_range {
    int32_t start, length;
};

HK_DEVICE key_range key_range_of(const hk_key_list &list, const hk_rows &rows, int32_t row) {
    if (!list.bounds.data)
        return {0, list.width};
    const int64_t start = list.is_ragged ? load_index(list.bounds, row) : 0;
    const int64_t end = load_index(list.bounds, (int64_t)row + list.is_ragged);
    // A range that leaves its tensor is padding, whole. So is a negative length, but no fault.
    const bool is_valid = start >= 0 && start <= end && end <= list.width;
    if (!is_valid && (list.is_ragged || end > 0))
        report_fault(rows, HIPKV_FAULT_LENGTH, row);
    return is_valid ? key_range{(int32_t)start, (int32_t)(end - start)} : key_range{0, 0};
}

// A row's tiles are those of its first list, then those of its second.
struct row_keys {
    key_range first, second;
    int32_t first_tiles, tiles;
};

HK_DEVICE row_keys row_keys_of(const hk_attention_params &p, int32_t row) {
    row_keys keys = {};
    if (row >= live_rows(p.rows))
        return keys;
    keys.first = key_range_of(p.lists[0], p.rows, row);
    if (p.num_lists > 1)
        keys.second = key_range_of(p.lists[1], p.rows, row);
    const int shift = p.schedule.log2_tile_keys;
    keys.first_tiles = ((keys.first.length - 1) >> shift) + 1;
    keys.tiles = keys.first_tiles + ((keys.second.length - 1) >> shift) + 1;
    return keys;
}

struct tile_source {
    const hk_key_list &list;
    key_range range;
    uint32_t first_position; // in the range
};

HK_DEVICE int list_of(const hk_attention_params &p, const row_keys &keys, int tile) {
    return p.num_lists > 1 && tile >= keys.first_tiles;
}

HK_DEVICE tile_source source_in(const hk_attention_params &p, const row_keys &keys, int list,
                                int tile, uint32_t tile_keys) {
    // A choice between the two structs would put them in memory.
    const auto choose = [list](int32_t first, int32_t second) {
        return first + list * (second - first);
    };
    const key_range range = {choose(keys.first.start, keys.second.start),
                             choose(keys.first.length, keys.second.length)};
    return {p.lists[list], range, (list ? tile - keys.first_tiles : tile) * tile_keys};
}

HK_DEVICE tile_source source_of(const hk_attention_params &p, const row_keys &keys, int tile,
                                uint32_t tile_keys) {
    return source_in(p, keys, list_of(p, keys, tile), tile, tile_keys);
}

HK_DEVICE int32_t divide_up(uint32_t value, uint32_t divisor) {
    return (int32_t)((value + divisor - 1) / divisor);
}

HK_DEVICE int32_t tiles_per_span(const hk_schedule &schedule, int32_t tiles) {
    return greater(hk_divide(tiles + schedule.divisor.value - 1, schedule.divisor).quotient,
                   schedule.least_tiles);
}

HK_DEVICE hk_row_partials partials_of(const hk_attention_params &p, int32_t index) {
    const hk_schedule &schedule = p.schedule;
    if (schedule.is_balanced)
        return schedule.split_rows[index];
    const int32_t row = schedule.first_row + index, tiles = row_keys_of(p, row).tiles;
    return {row, index * schedule.splits.value, divide_up(tiles, tiles_per_span(schedule, tiles))};
}

struct block_work {
    hk_span span;
    row_keys keys;
    int first_head;
};

// MI300 and MI350 deal blocks to their xcds in turn. This gives each a run of neighbours.
HK_DEVICE int32_t ordered_by_die(const hk_schedule &schedule, int32_t block) {
    if (!(TARGET & (HK_GFX942 | HK_GFX950)) || block >= schedule.ordered_blocks)
        return block;
    const auto [turn, die] = hk_divide(block, schedule.xcds);
    const int32_t in_run = turn & ((1 << schedule.log2_die_run) - 1);
    return (turn - in_run) * schedule.xcds.value + (die << schedule.log2_die_run) + in_run;
}

// The groups of heads that share a span are neighbours, so that they share its rows in L2.
HK_DEVICE block_work work_of(const hk_attention_params &p, int64_t block, int block_heads) {
    const hk_schedule &schedule = p.schedule;
    const auto [index, head_group] =
        hk_divide(ordered_by_die(schedule, (int32_t)block), schedule.head_groups);
    const auto [row_in_launch, split] = hk_divide(index, schedule.splits);
    block_work work = {};
    work.first_head = head_group * block_heads;
    if (schedule.is_balanced)
        work.span = schedule.spans[index];
    else
        work.span.row = schedule.first_row + row_in_launch;
    if (work.span.row >= 0)
        work.keys = row_keys_of(p, work.span.row);
    if (!schedule.is_balanced) {
        const int32_t tiles = work.keys.tiles, each = tiles_per_span(schedule, tiles);
        work.span.first_tile = split * each;
        work.span.end_tile = lesser(tiles, work.span.first_tile + each);
        work.span.partial = tiles > each ? index : -1;
        if (split > 0 && work.span.first_tile >= tiles)
            work.span.row = -1;
    }
    return as_uniform(work);
}

} // namespace hipkv

#endif
