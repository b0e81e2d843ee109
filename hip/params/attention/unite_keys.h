/* The union of a group's lists, and the kernel that finds it. */
#ifndef HK_PARAMS_ATTENTION_UNITE_KEYS_H
#define HK_PARAMS_ATTENTION_UNITE_KEYS_H

#include "params/attention/attention.h"

/* A group has its tokens' rows of a dense int32 tensor. They hold this header, and then quintets of
 * words: four slots, and a byte for each, whose bits are the runs of rows that list it. */
typedef struct hk_union_header {
    int32_t
        mark; /* HK_UNION_MARK plus the group's tokens and their runs, or 0 if it has no union */
    int32_t token;
    int32_t length; /* of the union */
    int32_t listed; /* by all of the tokens together */
} hk_union_header;
enum { HK_UNION_HEADER_WORDS = 4, HK_UNION_MARK = -0x5EA50000, HK_MAX_UNION_ROWS = 64 };

typedef struct hk_unite_keys_params {
    hk_rows rows; /* with no fault record: a group with a fault gets no union */
    int32_t group_tokens, token_runs;
    int32_t num_lists;
    hk_key_list lists[2];
    hk_view unions[2];
} hk_unite_keys_params;

/* It has a block for each group and list. */
HK_EXTERN hk_kernel hk_unite_keys_kernel;

#endif
