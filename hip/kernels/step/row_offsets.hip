#include "params/step/row_offsets.h"

#include "device/entry.h"
#include "device/indices.h"

namespace hipkv {

__global__ void HK_LAUNCH_BOUNDS(HK_ROW_OFFSETS_THREADS, 1)
    row_offsets(HK_KERNEL_ARGUMENT hk_row_offsets_params p, int64_t first_block) {
    const int64_t row = begin_block(p, first_block) * HK_ROW_OFFSETS_THREADS + thread_index();
    if (row >= p.rows.count)
        return;
    const int64_t given = row < live_rows(p.rows) ? load_index(p.slots, row) : -1;
    const int32_t slot = checked_index(given, p.num_slots, p.rows, HIPKV_FAULT_SLOT, row);
    store<int64_t>(element_at(p.offsets, row),
                   slot < 0 ? -1 : hipkv_row_offset(p.addressing, slot));
}

} // namespace hipkv

hk_kernel hk_row_offsets_kernel =
    HK_KERNEL("row_offsets", HK_ROW_OFFSETS_THREADS, 0, hipkv::row_offsets);
