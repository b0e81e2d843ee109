/* Undoing RoPE on the last elements of attention's output. The general merge kernel does it. */
#ifndef HK_OPS_ATTENTION_INVERSE_ROPE_H
#define HK_OPS_ATTENTION_INVERSE_ROPE_H

#include <hipkv/rotation.h>

#include "core/call.h"
#include "params/attention/attention.h"
#include "params/attention/merge_attention.h"

/* For heads of `dim` elements. Null gives no pairs. */
hk_angles hk_check_inverse_rotation(hk_call *call, const hipkv_rotation *rotation, int64_t rows,
                                    int64_t dim);

/* Turns the output of an attention that has been launched, in place. */
void hk_launch_inverse_rope(hk_call *call, const hk_attention_params *attention, hk_angles angles);

#endif
