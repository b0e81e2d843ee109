#include "params/step/advance_step.h"

#include "device/block_table.h"
#include "device/entry.h"

namespace hipkv {

// False for padding. Two loads deep: the length and the count, then the token and the page.
HK_DEVICE bool advance_request(const hk_advance_step_params &p, int32_t request) {
    const int64_t length = load_index(p.seq_lens, request);
    const int64_t gained = p.accepted.data ? load_index(p.accepted, request) : 1;
    if (length < 0 || gained <= 0)
        return false;
    if (gained > p.most_accepted || length > INT32_MAX - gained) {
        report_fault(p.queries, HIPKV_FAULT_LENGTH, request);
        return false;
    }
    const int32_t position = (int32_t)(length + gained - 1);
    const int64_t token = load_index(p.sampled, request, gained - 1);
    const int32_t slot = lookup_slot(p.table, request, position, p.queries, request);
    store_index(p.seq_lens, request, 0, position + 1);
    store_index(p.tokens, request, 0, token);
    store_index(p.positions, request, 0, position);
    store_index(p.slots, request, 0, slot);
    return true;
}

__global__ void HK_LAUNCH_BOUNDS(HK_ADVANCE_THREADS, 1)
    advance_step(HK_KERNEL_ARGUMENT hk_advance_step_params p, int64_t first_block) {
    const int64_t request = begin_block(p, first_block) * HK_ADVANCE_THREADS + thread_index();
    if (request < live_rows(p.queries) && advance_request(p, (int32_t)request))
        return;
    if (p.resets_padding && request < p.num_written) {
        store_index(p.tokens, request, 0, 0);
        store_index(p.positions, request, 0, 0);
        store_index(p.slots, request, 0, -1);
    }
}

} // namespace hipkv

hk_kernel hk_advance_step_kernel =
    HK_KERNEL("advance_step", HK_ADVANCE_THREADS, 0, hipkv::advance_step);
