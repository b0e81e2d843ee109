// Copies or zeroes pages or rows. Pinned host memory is read and written in place.
#include "params/cache/pool_copy.h"

#include "device/copy_run.h"
#include "device/entry.h"
#include "device/formats/mxfp4.h"
#include "device/indices.h"

namespace hipkv {

static_assert(sizeof(hk_pool_move_params) + sizeof(int64_t) <= 4096);

// What a group of lanes moves. `unit` counts pairs by layers.
struct pool_chunk {
    int32_t unit, layer, index, from, to;
};

// Calls move(chunk), unless the group's pair is padding.
template <typename Move>
HK_DEVICE void with_chunk(const hk_pool_copy_params &p, const lane_group &group, Move move) {
    const auto [unit, chunk] = hk_divide((int32_t)group.row, p.chunks);
    const auto [pair, layer] = hk_divide(unit, p.layers);
    if (pair >= live_rows(p.pairs))
        return;
    const bool has_source = p.from.indices.data != nullptr;
    const int64_t from = has_source ? load_index(p.from.indices, pair) : 0;
    const int64_t to = load_index(p.to.indices, pair);
    const bool is_source_past = has_source && from >= p.from.num_units;
    if (is_source_past || to >= p.to.num_units) {
        if ((chunk | layer | group.lane) == 0)
            report_fault(p.pairs, p.fault_kind, pair, has_source && !is_source_past);
        return;
    }
    if ((from | to) >= 0)
        move(pool_chunk{unit, layer, chunk, (int32_t)from, (int32_t)to});
}

HK_DEVICE char *layer_at(const hk_pool_side &side, int32_t layer) {
    return side.layers[side.is_listed ? layer : 0] + layer * side.layer_stride;
}

HK_DEVICE char *unit_at(const hk_pool_side &side, int32_t layer, int32_t unit) {
    return layer_at(side, layer) + hipkv_row_offset(side.units, unit);
}

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    pool_copy(HK_KERNEL_ARGUMENT hk_pool_copy_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(p, first_block), p.log2_lanes);
    with_chunk(p, group, [&](const pool_chunk &chunk) {
        const int64_t offset = (int64_t)chunk.index * HK_POOL_CHUNK_BYTES;
        copy_run(group, unit_at(p.to, chunk.layer, chunk.to) + offset,
                 p.from.indices.data ? unit_at(p.from, chunk.layer, chunk.from) + offset : nullptr,
                 (int)lesser<int64_t>(p.unit_bytes - offset, HK_POOL_CHUNK_BYTES));
    });
}

// Byte `offset` of a row, which starts one of its chunks; its scales come last. A row of any format
// lies as an indexer's key does.
HK_DEVICE char *chunk_at(const hk_pool_move_params &p, const hk_pool_side &side,
                         const hk_pool_format &format, int32_t layer, int32_t unit,
                         int64_t offset) {
    const bool is_scales = offset >= p.copy.unit_bytes;
    hk_key_view rows = {};
    rows.data = layer_at(side, layer);
    rows.scales = rows.data + format.scales_offset;
    rows.rows = side.units;
    rows.scale_rows = format.scale_rows;
    rows.element_stride = 1;
    rows.tile_rows = format.tile_rows;
    if (p.is_mxfp4)
        return either(is_scales,
                      mxfp4_scales_at(rows, unit) +
                          mxfp4_scale_offset(rows, (int)(offset - p.copy.unit_bytes)),
                      mxfp4_codes_at(rows, unit) + offset / KEY_CHUNK * mxfp4_chunk_stride(rows));
    return is_scales ? key_scale_at(rows, unit)
                     : key_at(rows, unit) + offset / KEY_CHUNK * key_chunk_stride(rows);
}

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    pool_move(HK_KERNEL_ARGUMENT hk_pool_move_params p, int64_t first_block) {
    const hk_pool_copy_params &copy = p.copy;
    const lane_group group = lane_group_of(begin_block(p, first_block), copy.log2_lanes);
    with_chunk(copy, group, [&](const pool_chunk &chunk) {
        const int64_t start = (int64_t)chunk.index * p.chunk_bytes;
        const bool is_scales = start >= copy.unit_bytes;
        const int scale = p.is_mxfp4 ? chunk.index % HK_MXFP4_GROUPS : 0;
        const int64_t offset = is_scales ? copy.unit_bytes + scale : start;
        const int64_t stashed = chunk.unit * p.stash_stride + offset;
        copy_run(group,
                 p.writes_stash ? p.stash + stashed
                                : chunk_at(p, copy.to, p.to, chunk.layer, chunk.to, offset),
                 p.reads_stash ? p.stash + stashed
                               : chunk_at(p, copy.from, p.from, chunk.layer, chunk.from, offset),
                 is_scales ? (p.is_mxfp4 ? 1 : p.scale_bytes)
                           : (int)lesser<int64_t>(copy.unit_bytes - offset, p.chunk_bytes));
    });
}

} // namespace hipkv

hk_kernel hk_pool_copy_kernel = HK_KERNEL("pool_copy", HK_COPY_THREADS, 0, hipkv::pool_copy);
hk_kernel hk_pool_move_kernel = HK_KERNEL("pool_move", HK_COPY_THREADS, 0, hipkv::pool_move);
