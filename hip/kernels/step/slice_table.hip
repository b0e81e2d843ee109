// Run-length coding of slots. A run's first token writes its starts, and its last token its end.
#include "params/step/slice_table.h"

#include "device/entry.h"
#include "device/scan.h"
#include "kernels/step/index_runs.h"

namespace hipkv {
namespace {

constexpr int THREADS = 512, GROUP = 8;
enum { FIRST_SLOT, FIRST_TOKEN, LENGTH };

// A thread's tokens are 1 to GROUP, between their two neighbours.
struct token_group {
    int32_t slots[GROUP + 2];
    bool starts[GROUP + 2];
    int32_t num_starts;
};

HK_DEVICE token_group load_group(const hk_slice_table_params &p, int64_t first, int64_t live) {
    token_group group = {};
    const auto given =
        load_indices<GROUP + 2>(p.slots, (int32_t)live, [&](int i) { return first + i; });
    UNROLL
    for (int i = 0; i < GROUP + 2; i++) {
        const int32_t slot = group.slots[i] =
            checked_index(given.at[i], HIPKV_MAX_SLOTS, p.tokens, HIPKV_FAULT_SLOT, first + i);
        group.starts[i] =
            i > 0 && slot >= 0 &&
            (slot != group.slots[i - 1] + 1 || hk_divide(slot, p.page_size).remainder == 0);
        group.num_starts += i <= GROUP && group.starts[i];
    }
    return group;
}

HK_DEVICE void write_group(const hk_slice_table_params &p, const token_group &group, int64_t first,
                           int64_t slices_before) {
    int64_t slice = slices_before - 1;
    UNROLL
    for (int i = 1; i <= GROUP; i++) {
        slice += group.starts[i];
        if (group.slots[i] < 0)
            continue;
        if (slice >= p.capacity) {
            report_fault(p.tokens, HIPKV_FAULT_LENGTH, first + i);
            continue;
        }
        if (group.starts[i]) {
            store_index(p.slices, FIRST_SLOT, slice, group.slots[i]);
            store_index(p.slices, FIRST_TOKEN, slice, first + i);
        }
        if (group.starts[i + 1] || group.slots[i + 1] < 0)
            store_index(p.slices, LENGTH, slice, first + i + 1);
    }
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    slice_table(HK_KERNEL_ARGUMENT hk_slice_table_params p, int64_t first_block) {
    begin_block(p, first_block);
    const int64_t live = live_rows(p.tokens);
    token_group group = {};
    const int64_t found = scan_rows<THREADS>(
        (live + GROUP - 1) / GROUP,
        [&](int64_t i) { return (group = load_group(p, i * GROUP - 1, live)).num_starts; },
        [&](int64_t i, int64_t before) { write_group(p, group, i * GROUP - 1, before); });
    if (thread_index() == 0)
        store_index(p.count, 0, 0, lesser<int64_t>(found, p.capacity));
}

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    slice_lengths(HK_KERNEL_ARGUMENT hk_slice_table_params p, int64_t first_block) {
    const int64_t slice = begin_block(p, first_block) * THREADS + thread_index();
    if (slice < load_index(p.count, 0))
        store_index(p.slices, LENGTH, slice,
                    load_index(p.slices, LENGTH, slice) - load_index(p.slices, FIRST_TOKEN, slice));
    else if (slice < p.capacity)
        for (int part = FIRST_SLOT; part <= LENGTH; part++)
            store_index(p.slices, part, slice, 0);
}

} // namespace hipkv

hk_kernel hk_slice_table_kernel = HK_KERNEL(
    "slice_table", hipkv::THREADS, sizeof(hipkv::scan_rounds<hipkv::THREADS>), hipkv::slice_table);
hk_kernel hk_slice_lengths_kernel =
    HK_KERNEL("slice_lengths", hipkv::THREADS, 0, hipkv::slice_lengths);
