// The key source of dense attention: a request's queries see a range of its pages' rows.
#ifndef HK_KERNELS_ATTENTION_SOURCES_PAGED_H
#define HK_KERNELS_ATTENTION_SOURCES_PAGED_H

#include "device/block_table.h"
#include "kernels/attention/query_tile.h"
#include "kernels/attention/sources/listed.h"

namespace hipkv {

HK_DEVICE int32_t clamped(int64_t value, int32_t most) {
    return (int32_t)lesser<int64_t>(greater<int64_t>(value, 0), most);
}

struct request_part {
    int32_t request, part; // the group is this one of the request's
    int32_t first_row, queries;
};

// With query_indptr, each request has room for its groups however its rows lie, so a few groups are
// empty. One more request has the rows past the last live one.
HK_DEVICE request_part request_of_group(const hk_attention_params &params, int32_t group,
                                        int32_t live) {
    const hk_paged_keys &paged = params.paged;
    if (!paged.query_indptr.data) {
        const auto [request, part] = hk_divide(group, paged.request_groups);
        return {request, part, request * paged.request_rows, paged.request_rows};
    }
    const auto rows = (int32_t)params.rows.count;
    request_part found = {0, group, 0, 0};
    NO_UNROLL
    for (int32_t end = live + 1; end - found.request > 1;) {
        const int32_t request = (int32_t)((uint32_t)(found.request + end) / 2);
        const int32_t first_row = clamped(load_index(paged.query_indptr, request), rows);
        const int32_t first_group =
            hk_divide(first_row + request * (params.group_tokens.value - 1), params.group_tokens)
                .quotient;
        if (first_group <= group)
            found = {request, group - first_group, first_row, 0};
        else
            end = request;
    }
    const int64_t end_row =
        found.request < live ? load_index(paged.query_indptr, found.request + 1) : rows;
    if (end_row > rows)
        report_fault(params.rows, HIPKV_FAULT_LENGTH, found.request);
    found.queries = clamped(end_row, rows) - found.first_row;
    return found;
}

HK_DEVICE group_keys paged_keys_of(const hk_attention_params &params, int32_t group) {
    const hk_paged_keys &paged = params.paged;
    const hk_table_view &table = paged.table;
    const auto live = (int32_t)live_rows({paged.requests, params.rows.live_count, nullptr});
    const request_part place = request_of_group(params, group, live);
    const int32_t first_query = place.part * params.group_tokens.value;
    group_keys keys = without_keys(place.first_row + first_query,
                                   clamped(place.queries - first_query, params.group_tokens.value),
                                   place.request);
    if (keys.tokens == 0 || place.request >= live)
        return keys;

    const key_range pages = entries_of(params.lists[0], params.rows, place.request);
    const int64_t capacity = (int64_t)pages.length * table.page_size.value;
    const int32_t given = clamped(load_index(paged.lengths, place.request), INT32_MAX);
    const int32_t length = !paged.has_last_page_lens ? given
                           : pages.length == 0
                               ? 0
                               : clamped(capacity - table.page_size.value + given, INT32_MAX);
    if (owned_length(table, length) > capacity)
        report_fault(params.rows, HIPKV_FAULT_LENGTH, place.request);

    const int32_t first_end = paged.is_causal ? length - (place.queries - 1 - first_query) : length;
    const int32_t last_end = paged.is_causal ? first_end + (keys.tokens - 1) : length;
    const int32_t first_key = owned_length(table, greater(first_end, paged.window) - paged.window);
    const auto end_key =
        (int32_t)lesser<int64_t>(owned_length(table, greater(last_end, 0)), capacity);
    keys.first = {pages.start, greater(end_key - first_key, 0)};
    keys.paged = {first_key, first_end};
    keys.tiles = keys.first_tiles = tiles_of(keys.first, params.schedule.log2_tile_keys);
    return keys;
}

// The runs of a query tile that see one of this rank's keys.
HK_DEVICE run_mask paged_mask_of(const hk_attention_params &params, const group_keys &keys,
                                 int first_run, int32_t key) {
    const hk_paged_keys &paged = params.paged;
    if (!paged.is_causal || params.group_tokens.value == 1)
        return ALL_RUNS;
    const auto [round, in_run] = hk_divide(key, paged.interleave);
    const int32_t position = round * paged.table.round.value + paged.table.first_owned + in_run;
    const int64_t first_token = (int64_t)position + 1 - keys.paged.first_end;
    const auto from_token = [&](int64_t token) {
        const int run = clamped(token, HK_MAX_GROUP_ROWS) * params.token_runs.value - first_run;
        return ALL_RUNS << lesser(greater(run, 0), 8);
    };
    return (run_mask)(from_token(first_token) & ~from_token(first_token + paged.window));
}

} // namespace hipkv

#endif
