// MLA set and get where no element changes type: bytes move as they are.
#include "kernels/mla_copy.h"

#include "device/copy.h"
#include "device/entry.h"
#include "device/indices.h"

namespace hipkv {

HK_DEVICE char *piece_outside_cache(const hk_mla_copy_params &p, int64_t row, int piece) {
    const int offset = 16 * piece;
    return offset < p.nope_bytes ? element_at(p.nope, row) + offset
                                 : element_at(p.rope, row) + (offset - p.nope_bytes);
}

// Calls body(tensor row, its stride, offset in the cache row, elements) for nope, then rope.
template <typename Body>
HK_DEVICE void for_each_part(const hk_mla_copy_params &p, int64_t row, Body body) {
    NO_UNROLL
    for (int offset = 0; offset < p.row_bytes;) {
        const hk_view &part = offset == 0 ? p.nope : p.rope;
        const int end = offset == 0 ? p.nope_bytes : p.row_bytes;
        body(element_at(part, row), part.strides[1], offset, (end - offset) / p.element_bytes);
        offset = end;
    }
}

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    mla_set(HK_KERNEL_ARGUMENT hk_mla_copy_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(first_block), p.log2_lanes);
    if (group.row >= live_rows(p.rows))
        return;
    const int64_t slot = load_index(p.slots, group.row);
    const bool is_written = (uint64_t)slot < (uint64_t)p.num_slots && slot != p.reserved_slot;
    char *row = p.cache + (is_written ? hipkv_row_offset(p.cache_rows, (int32_t)slot) : 0);

    // The source is read whatever the slot, so that the two loads overlap.
    if (p.is_packed)
        copy_pieces(
            group, p.row_bytes / 16,
            [&](int piece) { return load<bytes16>(piece_outside_cache(p, group.row, piece)); },
            [&](int64_t piece, const bytes16 &bits) {
                if (is_written)
                    store(row + 16 * piece, bits);
            });
    else if (is_written)
        for_each_part(p, group.row, [&](const char *from, int64_t stride, int offset, int count) {
            copy_elements(group, count, p.element_bytes, row + offset, p.element_bytes, from,
                          stride);
        });
    if (slot >= p.num_slots && slot != p.reserved_slot && group.lane == 0)
        report_fault(p.rows, HIPKV_FAULT_SLOT, group.row);
}

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    mla_get(HK_KERNEL_ARGUMENT hk_mla_copy_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(first_block), p.log2_lanes);
    if (group.row >= p.rows.count)
        return;
    const int64_t given = group.row < live_rows(p.rows) ? load_index(p.slots, group.row) : -1;
    const int32_t slot = checked_index(given, p.num_slots, p.rows, HIPKV_FAULT_SLOT, group.row);
    const char *row = slot < 0 ? nullptr : p.cache + hipkv_row_offset(p.cache_rows, slot);

    if (p.is_packed)
        copy_pieces(
            group, p.row_bytes / 16,
            [&](int64_t piece) { return slot < 0 ? bytes16{} : load<bytes16>(row + 16 * piece); },
            [&](int piece, const bytes16 &bits) {
                store(piece_outside_cache(p, group.row, piece), bits);
            });
    else
        for_each_part(p, group.row, [&](char *to, int64_t stride, int offset, int count) {
            copy_elements(group, count, p.element_bytes, to, stride, row ? row + offset : nullptr,
                          p.element_bytes);
        });
}

} // namespace hipkv

hk_kernel hk_mla_set_kernel = HK_KERNEL("mla_set", HK_COPY_THREADS, 0, hipkv::mla_set);
hk_kernel hk_mla_get_kernel = HK_KERNEL("mla_get", HK_COPY_THREADS, 0, hipkv::mla_get);
