// MLA set and get where no element changes type: bytes move as they are.
#include "params/cache/mla_copy.h"

#include "device/copy.h"
#include "device/entry.h"
#include "device/indices.h"

namespace hipkv {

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

HK_DEVICE char *row_in_cache(const hk_mla_copy_params &p, int64_t slot) {
    const bool is_used = (uint64_t)slot < (uint64_t)p.num_slots && slot != p.reserved_slot;
    char *row = p.cache + hipkv_row_offset(p.cache_rows, is_used ? (int32_t)slot : 0);
    return is_used ? row : nullptr;
}

// A small call is all latency. So addresses are worked out before the wait for the previous kernel,
// and a set reads its source without waiting for the slot. Returns the slot.
template <bool IS_SET>
HK_DEVICE int64_t copy_packed(const hk_mla_copy_params &p, const lane_group &group) {
    char *nope = element_at(p.nope, group.row),
         *rope = element_at(p.rope, group.row) - p.nope_bytes;
    const char *slot_at = element_at(p.slots, group.row);
    const bool is_int64 = p.slots.dtype == HIPKV_INT64;
    const int step = 16 * group.lanes;
    int first = 16 * group.lane;
    int64_t slot;
    do {
        char *outside[HK_COPY_DEPTH];
        auto mixed = (uintptr_t)slot_at;
        for_each<HK_COPY_DEPTH>([&](int i) {
            const int offset = first + i * step;
            outside[i] = (offset < p.nope_bytes ? nope : rope) + offset;
            mixed ^= (uintptr_t)outside[i];
        });
        settle(mixed);
        wait_for_previous_kernel();
        const bool is_live = !p.rows.live_count || group.row < *p.rows.live_count;
        if (IS_SET && !is_live)
            return -1;
        const auto has = [&](int i) { return first + i * step < p.row_bytes; };
        bytes16 held[HK_COPY_DEPTH];
        if (IS_SET) {
            for_each<HK_COPY_DEPTH>([&](int i) { held[i] = load_or_zero(outside[i], has(i)); });
            settle(p.num_slots); // or these would be moved behind the slot's arrival
        }
        slot = !is_live ? -1 : is_int64 ? load<int64_t>(slot_at) : load<int32_t>(slot_at);
        char *row = row_in_cache(p, slot);
        if (!IS_SET)
            for_each<HK_COPY_DEPTH>(
                [&](int i) { held[i] = load_or_zero(row + first + i * step, row && has(i)); });
        for_each<HK_COPY_DEPTH>([&](int i) {
            if (has(i) && (row || !IS_SET))
                store(IS_SET ? row + first + i * step : outside[i], held[i]);
        });
        first += HK_COPY_DEPTH * step;
    } while (first < p.row_bytes);
    return slot;
}

template <bool IS_SET>
HK_DEVICE int64_t copy_strided(const hk_mla_copy_params &p, const lane_group &group) {
    wait_for_previous_kernel();
    const int64_t slot = group.row < live_rows(p.rows) ? load_index(p.slots, group.row) : -1;
    char *row = row_in_cache(p, slot);
    for_each_part(p, group.row, [&](char *outside, int64_t stride, int offset, int count) {
        if (!IS_SET)
            copy_elements(group, count, p.element_bytes, outside, stride,
                          row ? row + offset : nullptr, p.element_bytes);
        else if (row)
            copy_elements(group, count, p.element_bytes, row + offset, p.element_bytes, outside,
                          stride);
    });
    return slot;
}

template <bool IS_SET>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    mla_copy(HK_KERNEL_ARGUMENT hk_mla_copy_params p, int64_t first_block) {
    let_next_kernel_start();
    const lane_group group = lane_group_of(first_block + block_index_in_launch(), p.log2_lanes);
    if (group.row >= p.rows.count)
        return;
    const int64_t slot =
        p.is_packed ? copy_packed<IS_SET>(p, group) : copy_strided<IS_SET>(p, group);
    if (slot >= p.num_slots && slot != p.reserved_slot && group.lane == 0)
        report_fault(p.rows, HIPKV_FAULT_SLOT, group.row);
}

} // namespace hipkv

hk_kernel hk_mla_set_kernel = HK_KERNEL("mla_set", HK_COPY_THREADS, 0, hipkv::mla_copy<true>);
hk_kernel hk_mla_get_kernel = HK_KERNEL("mla_get", HK_COPY_THREADS, 0, hipkv::mla_copy<false>);
