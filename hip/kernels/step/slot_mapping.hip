// A thread a token, so that one long prefill among many decodes is spread like any other batch.
#include "params/step/slot_mapping.h"

#include "device/block_table.h"
#include "device/entry.h"

namespace hipkv {
namespace {

struct token_run {
    int32_t first_token, first_position, count;
};

// No tokens for a request that is padding or faulty.
HK_DEVICE token_run new_tokens_of(const hk_slot_mapping_params &p, int64_t request) {
    const int64_t length = load_index(p.seq_lens, request);
    int64_t begin = request * p.tokens_each.value, end = begin + p.tokens_each.value;
    if (p.query_indptr.data) {
        begin = load_index(p.query_indptr, request);
        end = load_index(p.query_indptr, request + 1);
    }
    if (end < 0)
        return {};
    const bool is_range = begin >= 0 && begin <= end && end <= p.num_tokens;
    if (is_range && length >= end - begin && length <= INT32_MAX)
        return {(int32_t)begin, (int32_t)(length - (end - begin)), (int32_t)(end - begin)};
    if (!is_range || length >= 0)
        report_fault(p.rows, HIPKV_FAULT_LENGTH, request);
    return {};
}

// The last of `rows` ranges that starts at or before `item`, or 0. A negative start counts as a
// late one, so padding may follow the real ranges.
HK_DEVICE int32_t range_holding(const hk_view &indptr, int32_t rows, int64_t item) {
    int32_t low = 0, high = rows;
    while (high - low > 1) {
        const int32_t middle = low + (high - low) / 2;
        const bool has_started = (uint64_t)load_index(indptr, middle) <= (uint64_t)item;
        low = has_started ? middle : low;
        high = has_started ? high : middle;
    }
    return low;
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(HK_SLOT_MAPPING_THREADS, 1)
    slot_mapping(HK_KERNEL_ARGUMENT hk_slot_mapping_params p, int64_t first_block) {
    const int64_t token = begin_block(p, first_block) * HK_SLOT_MAPPING_THREADS + thread_index();
    const int32_t live = (int32_t)live_rows(p.rows);
    // A faulty range may hold no token, so each request is also checked by a thread of its own.
    if (p.rows.fault && token < live)
        new_tokens_of(p, token);
    if (token >= p.num_tokens)
        return;

    const int32_t request = p.query_indptr.data ? range_holding(p.query_indptr, live, token)
                                                : hk_divide((int32_t)token, p.tokens_each).quotient;
    const token_run run = request < live ? new_tokens_of(p, request) : token_run{};
    const int64_t offset = token - run.first_token;
    const bool is_real = offset >= 0 && offset < run.count;
    const int64_t position = is_real ? run.first_position + offset : 0;
    if (p.slots.data)
        store_index(p.slots, token, 0,
                    is_real ? lookup_slot(p.table, request, position, p.rows, request, offset)
                            : -1);
    if (p.positions.data)
        store_index(p.positions, token, 0, position);
    if (p.requests.data)
        store_index(p.requests, token, 0, is_real ? request : -1);
}

} // namespace hipkv

hk_kernel hk_slot_mapping_kernel =
    HK_KERNEL("slot_mapping", HK_SLOT_MAPPING_THREADS, 0, hipkv::slot_mapping);
