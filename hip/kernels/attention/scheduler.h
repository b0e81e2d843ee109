// Split-KV: which tiles of which row a block attends to, and where a row's partial results are.
#ifndef HK_KERNELS_ATTENTION_SPLIT_KV_H
#define HK_KERNELS_ATTENTION_SPLIT_KV_H

#include "device/wave.h"
#include "params/attention/attention.h"

namespace hipkv {

HK_DEVICE int32_t divide_up(uint32_t value, uint32_t divisor) {
    return (int32_t)((value + divisor - 1) / divisor);
}

HK_DEVICE int32_t tiles_per_split(const hk_schedule &schedule, int32_t tiles) {
    return greater(hk_divide(tiles + schedule.divisor.value - 1, schedule.divisor).quotient,
                   schedule.least_tiles);
}

template <typename Source>
HK_DEVICE hk_row_partials partials_of(const hk_attention_params &params, int32_t index) {
    const hk_schedule &schedule = params.schedule;
    if (schedule.is_dynamic)
        return schedule.split_rows[index];
    const int32_t row = schedule.first_row + index, tiles = Source::keys_of(params, row).tiles;
    return {row, index * schedule.splits.value, divide_up(tiles, tiles_per_split(schedule, tiles))};
}

template <typename Source>
struct block_work {
    hk_kv_split split;
    typename Source::row_keys keys;
    int first_head;
};

// MI300 and MI350 deal blocks to their XCDs round robin. This gives each a run of neighbours.
HK_DEVICE int32_t ordered_by_xcd(const hk_schedule &schedule, int32_t block) {
    if (!hk_traits_of(TARGET).has_xcds || block >= schedule.ordered_blocks)
        return block;
    const auto [round, xcd] = hk_divide(block, schedule.xcds);
    const int32_t in_run = round & ((1 << schedule.log2_xcd_run) - 1);
    return (round - in_run) * schedule.xcds.value + (xcd << schedule.log2_xcd_run) + in_run;
}

// The groups of heads that share a split are neighbours, so that they share its keys in L2.
template <typename Source>
HK_DEVICE block_work<Source> work_of(const hk_attention_params &params, int64_t block,
                                     int tile_heads) {
    const hk_schedule &schedule = params.schedule;
    const auto [index, head_group] =
        hk_divide(ordered_by_xcd(schedule, (int32_t)block), schedule.head_groups);
    const auto [row_in_launch, split_in_row] = hk_divide(index, schedule.splits);
    block_work<Source> work = {};
    hk_kv_split &split = work.split;
    work.first_head = head_group * tile_heads;
    if (schedule.is_dynamic)
        split = schedule.split_list[index];
    else
        split.row = schedule.first_row + row_in_launch;
    if (split.row >= 0)
        work.keys = Source::keys_of(params, split.row);
    if (!schedule.is_dynamic) {
        const int32_t tiles = work.keys.tiles, each = tiles_per_split(schedule, tiles);
        split.first_tile = split_in_row * each;
        split.end_tile = lesser(tiles, split.first_tile + each);
        split.partial = tiles > each ? index : -1;
        if (split_in_row > 0 && split.first_tile >= tiles)
            split.row = -1;
    }
    return as_uniform(work);
}

} // namespace hipkv

#endif
