/* Checking the range of columns that each row of a selection covers. */
#ifndef HK_CORE_RANGES_H
#define HK_CORE_RANGES_H

#include "core/tensor.h"
#include "params/select/ranges.h"

/* Whole rows, until the caller sets `starts` or `ends`, each of hk_count_requests entries. */
hk_ranges hk_check_ranges(hk_call *call, int64_t rows, int64_t rows_per_request,
                          const char *columns_name, int64_t columns);

static inline int64_t hk_count_requests(const hk_ranges *ranges, int64_t rows) {
    return rows / ranges->rows_per_request.value;
}

/* Adds the optional arguments `starts` and `ends`, which count columns. */
void hk_check_bounds(hk_call *call, hk_ranges *ranges, int64_t rows, const hipkv_tensor *starts,
                     const hipkv_tensor *ends);

/* Adds one of the arguments `ends` and `positions`, which count tokens, and the pool size. */
void hk_check_token_ends(hk_call *call, hk_ranges *ranges, int64_t rows, const hipkv_tensor *ends,
                         const hipkv_tensor *positions, int64_t pool_size);

/* Returns its logarithm. */
int32_t hk_check_pool_size(hk_call *call, const char *name, int64_t pool_size);

#endif
