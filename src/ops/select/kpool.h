/* The expansion of chosen pools as a step of other operations. */
#ifndef HK_OPS_SELECT_KPOOL_H
#define HK_OPS_SELECT_KPOOL_H

#include "core/call.h"
#include "params/select/expansion.h"
#include "params/select/indexer.h"

void hk_check_expansion(hk_call *call, const hk_expand_params *params);
void hk_launch_expansion(hk_call *call, const hk_expand_params *params, hk_view pools,
                         const hk_extent *extents);

#endif
