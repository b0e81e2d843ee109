// Pads and unpads heads.
#include "params/attention/head_copy.h"

#include "device/copy_run.h"
#include "device/entry.h"
#include "device/indices.h"

namespace hipkv {

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    head_copy(HK_KERNEL_ARGUMENT hk_head_copy_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(p, first_block), p.log2_lanes);
    const auto [row, head] = hk_divide((int32_t)group.row, p.out_heads);
    if (row >= p.rows.count)
        return;
    const int32_t source_head =
        hk_divide(hk_divide(head, p.repeats).quotient * p.step, p.source_heads).remainder;
    copy_row(group, p.dim, hk_dtype_bytes(p.out.dtype), element_at(p.out, row, head),
             p.out.strides[2],
             row < live_rows(p.rows) ? element_at(p.source, row, source_head) : nullptr,
             p.source.strides[2]);
}

} // namespace hipkv

hk_kernel hk_head_copy_kernel = HK_KERNEL("head_copy", HK_COPY_THREADS, 0, hipkv::head_copy);
