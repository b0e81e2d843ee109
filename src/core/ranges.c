#include "core/ranges.h"

#include <hipkv/indexer.h>
#include <inttypes.h>

hk_ranges hk_check_ranges(hk_call *call, int64_t rows, int64_t rows_per_request,
                          const char *columns_name, int64_t columns) {
    hk_check_size(call, "rows_per_request", rows_per_request, 0, INT32_MAX);
    HK_REQUIRE(call, rows_per_request <= 0 || rows % rows_per_request == 0,
               "rows_per_request is %" PRId64 "; expected a divisor of the %" PRId64 " rows",
               rows_per_request, rows);
    hk_check_size(call, columns_name, columns, 0, HIPKV_MAX_SCORES);
    if (call->status)
        return (hk_ranges){.rows_per_request = hk_divisor_of(1)};
    return (hk_ranges){.rows_per_request = hk_divisor_of(rows_per_request),
                       .columns = (int32_t)columns};
}

void hk_check_bounds(hk_call *call, hk_ranges *ranges, int64_t rows, const hipkv_tensor *starts,
                     const hipkv_tensor *ends) {
    const int64_t requests = hk_count_requests(ranges, rows);
    ranges->starts = hk_check_index_vector(call, "starts", starts, HK_OPTIONAL, requests);
    ranges->ends = hk_check_index_vector(call, "ends", ends, HK_OPTIONAL, requests);
}

void hk_check_token_ends(hk_call *call, hk_ranges *ranges, int64_t rows, const hipkv_tensor *ends,
                         const hipkv_tensor *positions, int64_t pool_size) {
    ranges->log2_pool_size = hk_check_pool_size(call, "pool_size", pool_size);
    ranges->has_positions = hk_is_given(positions);
    HK_REQUIRE(call, !ranges->has_positions || !hk_is_given(ends),
               "ends and positions are both set; expected one of them");
    const hipkv_tensor *given = ranges->has_positions ? positions : ends;
    ranges->has_row_ends = given->shape[0] == rows;
    ranges->ends =
        hk_check_index_vector(call, ranges->has_positions ? "positions" : "ends", given, 0,
                              ranges->has_row_ends ? rows : hk_count_requests(ranges, rows));
}

int32_t hk_check_pool_size(hk_call *call, const char *name, int64_t pool_size) {
    hk_check_limit(call, name, pool_size, HIPKV_MAX_KPOOL_SIZE);
    if (pool_size < 1 || pool_size & (pool_size - 1))
        hk_fail(call, pool_size < 1 ? HIPKV_ERROR_ARGUMENT : HIPKV_ERROR_UNSUPPORTED,
                "%s is %" PRId64 "; expected a power of two from 1 to %d", name, pool_size,
                HIPKV_MAX_KPOOL_SIZE);
    return call->status ? 0 : __builtin_ctzll((uint64_t)pool_size);
}
