/* Joining attention results over separate sets of keys into the result over all of them. */
#ifndef HIPKV_MERGE_H
#define HIPKV_MERGE_H

#include "launch.h"
#include "rotation.h"
#include "tensor.h"

/* For more, merge in rounds and give the sinks to the last. */
#define HIPKV_MAX_MERGE_PARTS 32

/* For each row and head, with w[p] = exp(part_lses[p]):
 *
 *   out = sum(w[p] * part_outs[p]) / (sum(w[p]) + exp(sink)),  lse = ln(sum(w[p]))
 *
 * So the parts are computed without sinks. A part whose LSE is -inf or +inf had no keys, and its
 * output is ignored. If no part had keys, or the row is not live, out is 0 and lse is -inf.
 * `out` and `lse` may be those of one part. */
typedef struct hipkv_merge_attention_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    /* Two host arrays of num_parts tensors. Strides may differ, so a [heads, rows] LSE is a view.
     */
    const hipkv_tensor *part_outs; /* each [rows, heads, dim]; all bf16, all fp16 or all fp32 */
    const hipkv_tensor *part_lses; /* each [rows, heads], fp32; natural log */
    int64_t num_parts;             /* from 1 to HIPKV_MAX_MERGE_PARTS */
    hipkv_tensor sinks;            /* optional: [heads], fp32 */
    hipkv_tensor out;              /* [rows, heads, dim]; bf16, fp16 or fp32 */
    hipkv_tensor lse;              /* optional out: [rows, heads], fp32; without the sink */
    const int32_t *live_count;
    /* Optional: undoes this RoPE on the last rope_dim elements of each head of `out`, so that a
     * pair (x, y) becomes (x cos + y sin, y cos - x sin). Pairs are adjacent, and both widths are
     * multiples of 8. Where a position is padding, those elements become zeros. */
    const hipkv_rotation *inverse_rotation;
} hipkv_merge_attention_args;

HIPKV_API hipkv_status hipkv_merge_attention(const hipkv_merge_attention_args *args,
                                             const hipkv_launch *launch);

#endif
