// Dealing a batch's scores to its blocks. A run is consecutive rows that see the same request's
// keys, and so share one pass over them.
#ifndef HK_KERNELS_SELECT_RUNS_H
#define HK_KERNELS_SELECT_RUNS_H

#include <hipkv/topk.h>

#include "device/block_table.h"
#include "device/scan.h"
#include "kernels/select/ranges.h"
#include "params/select/indexer_scores.h"

namespace hipkv {

HK_DEVICE int32_t keys_of_tokens(const hk_visible_keys &visible, int32_t tokens) {
    const int32_t pools = tokens >> visible.ranges.log2_pool_size;
    return visible.is_paged ? owned_length(visible.table, pools) : pools;
}

HK_DEVICE hk_extent extent_of(const hk_visible_keys &visible, const hk_rows &rows, int32_t row) {
    if (row >= live_rows(rows))
        return {0, 0, 0, -1};
    const hk_ranges &ranges = visible.ranges;
    const int32_t entry = hk_divide(row, ranges.rows_per_request).quotient;
    const pending_index given = fetch_index(visible.requests.data, entry, visible.requests, entry);
    const auto [start, tokens] = unchecked_range(ranges, row);
    const int32_t request = checked_index(read_index(visible.requests, given),
                                          visible.is_paged ? visible.table.num_requests : INT32_MAX,
                                          rows, HIPKV_FAULT_REQUEST, row);
    if (request < 0)
        return {0, 0, 0, -1};
    const int32_t end = keys_of_tokens(visible, tokens);
    const column_range range = clip_range(ranges, rows, row, {start, end});
    const int32_t tail = end > ranges.columns ? 0 : tokens & ((1 << ranges.log2_pool_size) - 1);
    return {range.start, range.end, ((range.end - range.start) << ranges.log2_pool_size) + tail,
            request};
}

// Of a run, the part that this block scores.
struct run {
    int32_t first, rows; // in the batch
    column_range keys;
};

struct batch_plan {
    alignas(8) column_range ranges[HK_SCORES_BATCH];
    int32_t requests[HK_SCORES_BATCH];
    run runs[HK_SCORES_BATCH];
    scan_memory<HK_SCORES_BATCH> cost_scan;
    uint32_t run_count;
};

HK_DEVICE int log2_units_a_row(const hk_scores_params &p) {
    return p.heads > HK_SCORES_UNIT;
}

// The run that starts at this thread's row, or one of no keys.
HK_DEVICE run own_run(const hk_scores_params &p, const batch_plan &plan, int32_t first_row) {
    const int first = thread_index(), request = plan.requests[first];
    const int place = hk_divide(first_row + first, p.run_rows).remainder;
    if (first > 0 && place > 0 && plan.requests[first - 1] == request)
        return {};
    const int end = lesser<int>(first + p.run_rows.value - place, HK_SCORES_BATCH);
    run own = {first, 0, plan.ranges[first]};
    NO_UNROLL
    for (; first + own.rows < end && plan.requests[first + own.rows] == request; own.rows++) {
        const column_range range = plan.ranges[first + own.rows];
        own.keys = {lesser(own.keys.start, range.start), greater(own.keys.end, range.end)};
    }
    return own;
}

// Fills the plan, and returns how many runs this block has a part of.
HK_DEVICE int plan_batch(const hk_scores_params &p, batch_plan &plan, int32_t first_row,
                         int32_t end_row, int32_t share, int32_t blocks) {
    hk_extent extent = {0, 0, 0, -1};
    if (thread_index() < end_row - first_row) {
        extent = extent_of(p.visible, p.rows, first_row + thread_index());
        if (p.extents && share == 0)
            p.extents[first_row + thread_index()] = extent;
    }
    const bool is_scored = extent.end - extent.start > p.unscored;
    plan.ranges[thread_index()] = {extent.start, extent.end};
    plan.requests[thread_index()] = !is_scored ? -1 : p.visible.is_paged ? extent.request : 0;
    if (thread_index() == 0)
        plan.run_count = 0;
    block_barrier();

    // Costs are in the time of one unit's products for a step.
    constexpr int READING = 8, STARTING = 32;
    static_assert((HIPKV_MAX_SCORES / HK_SCORES_STEP * (READING + 2LL) + STARTING) *
                      HK_SCORES_BATCH <
                  INT32_MAX * 3LL / 4);
    run own = is_scored ? own_run(p, plan, first_row) : run{};
    const int32_t steps = (own.keys.end - own.keys.start + HK_SCORES_STEP - 1) / HK_SCORES_STEP;
    const int32_t step_cost = READING + (own.rows << log2_units_a_row(p));
    const prefix_sum costs =
        block_prefix_sum(plan.cost_scan, steps ? STARTING + steps * step_cost : 0);
    if (steps) {
        // Every block pays for its first start, so the batch's first does not count.
        const float each = (float)(costs.total - STARTING) / (float)blocks;
        const auto first_key_of = [&, keys = own.keys](int32_t block) {
            const uint32_t cost =
                // NOLINTNEXTLINE(bugprone-incorrect-roundings): the product is never negative
                greater((int32_t)((float)block * each + 0.5F) - (int32_t)costs.before, 0);
            const int32_t step =
                block == blocks ? steps : lesser((int32_t)(cost / step_cost), steps);
            return lesser(keys.start + step * HK_SCORES_STEP, keys.end);
        };
        own.keys = {first_key_of(share), first_key_of(share + 1)};
        if (own.keys.start < own.keys.end)
            plan.runs[add_to_shared(&plan.run_count, 1)] = own;
    }
    block_barrier();
    return (int)plan.run_count;
}

} // namespace hipkv

#endif
