#ifndef HK_PARAMS_SELECT_EXPANSION_H
#define HK_PARAMS_SELECT_EXPANSION_H

#include "params/block_table.h"
#include "params/select/ranges.h"

typedef struct hk_expand_params {
    hk_rows rows;
    hk_ranges ranges;
    hk_view tokens, slots, counts; /* each is optional */
    hk_table_view table;
    int32_t k, width;
    /* Slots are wanted, they, any tokens and the pages are dense int32, and one rank has all
     * tokens. */
    int32_t is_usual;
    int32_t makes_global; /* the tokens count this rank's in `table`, and are to count all */
} hk_expand_params;

#endif
