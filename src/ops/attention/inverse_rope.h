/* Undoing RoPE on the last elements of attention's output. */
#ifndef HK_OPS_ATTENTION_INVERSE_ROPE_H
#define HK_OPS_ATTENTION_INVERSE_ROPE_H

#include <hipkv/rotation.h>

#include "core/call.h"
#include "params/angles.h"

/* For heads of `dim` elements. Null gives no pairs. */
hk_angles hk_check_inverse_rotation(hk_call *call, const hipkv_rotation *rotation, int64_t rows,
                                    int64_t dim);

#endif
