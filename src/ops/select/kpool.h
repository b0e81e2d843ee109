/* The expansion of pools as a step of other operations. */
#ifndef HK_OPS_SELECT_KPOOL_H
#define HK_OPS_SELECT_KPOOL_H

#include "core/call.h"
#include "params/select/kpool.h"

/* Sets width and blocks, for outputs of this shape. */
void hk_plan_expansion(hk_call *call, hk_expand_params *params, int64_t rows, int64_t width);

#endif
