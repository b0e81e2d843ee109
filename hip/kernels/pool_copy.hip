// Copies or zeroes pages or rows. Pinned host memory is read and written in place.
#include "kernels/pool_copy.h"

#include "device/copy_run.h"
#include "device/entry.h"
#include "device/indices.h"

namespace hipkv {

HK_DEVICE char *unit_at(const hk_pool_side &side, int32_t layer, int64_t unit) {
    return side.layers[side.is_listed ? layer : 0] + layer * side.layer_stride +
           hipkv_row_offset(side.units, (int32_t)unit);
}

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    pool_copy(HK_KERNEL_ARGUMENT hk_pool_copy_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(p, first_block), p.log2_lanes);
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
    if ((from | to) < 0)
        return;
    const int64_t offset = (int64_t)chunk * HK_POOL_CHUNK_BYTES;
    copy_run(group, unit_at(p.to, layer, to) + offset,
             has_source ? unit_at(p.from, layer, from) + offset : nullptr,
             (int)lesser<int64_t>(p.unit_bytes - offset, HK_POOL_CHUNK_BYTES));
}

} // namespace hipkv

hk_kernel hk_pool_copy_kernel = HK_KERNEL("pool_copy", HK_COPY_THREADS, 0, hipkv::pool_copy);
