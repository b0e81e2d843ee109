/* What the kernels that convert rows are told: see convert.h and slots.h. */
#ifndef HK_PARAMS_CONVERT_H
#define HK_PARAMS_CONVERT_H

#include "params/block_table.h"

/* What happens to an element on its way. */
typedef struct hk_conversion {
    int32_t is_copy;
    int32_t is_from_scaled, is_to_scaled;
    float sanitized_infinity; /* 0 leaves NaN and infinities alone */
} hk_conversion;

typedef int32_t hk_slot_kind;
enum { HK_SLOT_IS_ROW, HK_SLOT_LISTED, HK_SLOT_IN_SEQUENCE };

/* Where a call's rows are, on one side: in a tensor, or at slots of a cache. */
typedef struct hk_slots {
    hk_slot_kind kind;
    int32_t bound;
    int64_t reserved; /* negative for none */
    hk_view listed;
} hk_slots;

typedef struct hk_sequences {
    hk_table_view table;
    hk_view indptr, starts;
    int32_t count;
} hk_sequences;

#endif
