/* The columns, or keys, that each row of a selection covers: see ranges.h. */
#ifndef HK_PARAMS_SELECT_RANGES_H
#define HK_PARAMS_SELECT_RANGES_H

#include "params/divisor.h"
#include "params/views.h"

typedef struct hk_ranges {
    hk_view starts, ends; /* one entry a request; either may be absent */
    hk_divisor rows_per_request;
    int32_t has_row_ends;   /* `ends` has an entry for each row instead */
    int32_t has_positions;  /* each of `ends` is one less than the end */
    int32_t log2_pool_size; /* `ends` count tokens, and columns are whole pools of them */
    int32_t columns;
} hk_ranges;

#endif
