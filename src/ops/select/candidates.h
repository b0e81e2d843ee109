/* Candidate blocks as an argument of other operations. */
#ifndef HK_OPS_SELECT_CANDIDATES_H
#define HK_OPS_SELECT_CANDIDATES_H

#include "core/tensor.h"
#include "params/select/candidates.h"

/* `usage` is HK_OPTIONAL, HK_OUTPUT or 0. */
hk_block_lists hk_check_block_lists(hk_call *call, const hipkv_tensor *blocks, int64_t block_size,
                                    uint32_t usage, int64_t rows);

static inline int32_t hk_listed_columns(const hk_block_lists *lists) {
    return lists->count * lists->block_size.value;
}

#endif
