#include "core/ranges.h"

#include <hipkv/topk.h>
#include <inttypes.h>

hk_ranges hk_check_ranges(hk_call *call, int64_t rows, int64_t rows_per_request,
                          const char *columns_name, int64_t columns) {
    hk_check_range(call, "rows_per_request", rows_per_request, 0, INT32_MAX);
    HK_REQUIRE(call, rows_per_request <= 0 || rows % rows_per_request == 0,
               "rows_per_request is %" PRId64 "; expected a divisor of the %" PRId64 " rows",
               rows_per_request, rows);
    hk_check_range(call, columns_name, columns, 0, HIPKV_MAX_SCORES);
    if (call->status)
        return (hk_ranges){.rows_per_request = hk_divisor_of(1)};
    return (hk_ranges){.rows_per_request = hk_divisor_of(rows_per_request),
                       .columns = (int32_t)columns};
}

void hk_check_starts_and_ends(hk_call *call, hk_ranges *ranges, int64_t rows,
                              const hipkv_tensor *starts, const hipkv_tensor *ends) {
    const hk_shape shape = HK_SHAPE(hk_count_requests(ranges, rows));
    const uint32_t allowed = HK_INDEX_TYPES | HK_OPTIONAL;
    ranges->starts = hk_check_tensor(call, "starts", starts, allowed, shape).view;
    ranges->ends = hk_check_tensor(call, "ends", ends, allowed, shape).view;
}
