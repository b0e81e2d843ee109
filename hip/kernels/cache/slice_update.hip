#include "params/cache/slice_update.h"

#include "device/copy_run.h"
#include "device/entry.h"
#include "device/indices.h"

namespace hipkv {

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    slice_update(HK_KERNEL_ARGUMENT hk_slice_update_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(p, first_block), p.log2_lanes);
    const int64_t slice = group.row >> p.log2_groups, groups = INT64_C(1) << p.log2_groups;
    if (slice >= live_rows(p.count))
        return;
    const int64_t slot = load_index(p.slices, 0, slice), row = load_index(p.slices, 1, slice);
    const int64_t length = load_index(p.slices, 2, slice), first = group.row & (groups - 1);
    if ((slot | row) < 0 || first >= length)
        return;
    const bool passes_cache = length > p.num_slots - slot;
    if (passes_cache || length > p.source_rows - row) {
        if (first == 0 && group.lane == 0)
            report_fault(p.count, passes_cache ? HIPKV_FAULT_SLOT : HIPKV_FAULT_LENGTH, slice);
        return;
    }

    NO_UNROLL
    for (int64_t i = first; i < length; i += groups)
        copy_row(group, p.width, p.element_bytes,
                 p.cache + hipkv_row_offset(p.cache_rows, (int32_t)(slot + i)), p.element_bytes,
                 element_at(p.source, row + i), p.source.strides[1]);
}

} // namespace hipkv

hk_kernel hk_slice_update_kernel =
    HK_KERNEL("slice_update", HK_COPY_THREADS, 0, hipkv::slice_update);
