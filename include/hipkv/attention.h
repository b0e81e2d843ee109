/* Sparse MLA attention: each query row attends to the cache slots that it lists. */
#ifndef HIPKV_ATTENTION_H
#define HIPKV_ATTENTION_H

#include "cache.h"
#include "launch.h"
#include "rotation.h"

enum { HIPKV_MAX_INVERSE_ROPE_DIM = 128 };

enum {
    /* Consecutive rows list much the same slots, as drafts and the queries of a prefill do. Where
     * it saves time, a few such rows then attend to the union of their lists together. Each still
     * gets the result of its own list, unless a key of the others holds a NaN or an infinity. The
     * flag needs more workspace. Batch-invariant calls ignore it. */
    HIPKV_KEYS_SHARED = 1 << 0
};

/* The keys of each query row, as slots of one cache, in one of two forms:
 *   dense:  slots[row, :], or with lengths, slots[row, :lengths[row]]
 *   ragged: slots[indptr[row] : indptr[row + 1]]
 * Padding may stand anywhere. A slot that is listed twice counts twice. A length past the width, or
 * a range that leaves `slots`, is not cut: it empties that list, and is a fault. A negative
 * length empties it with no fault. */
typedef struct hipkv_keys {
    uint32_t struct_size;
    uint32_t flags;           /* HIPKV_KEYS_* */
    const hipkv_cache *cache; /* rows of 448 + 64, or of 512 or 256, + 64 or 0 */
    hipkv_tensor slots;       /* dense [rows, width] or ragged [total]; int32 or int64 */
    hipkv_tensor lengths;     /* dense, optional: [rows] */
    hipkv_tensor indptr;      /* ragged: [rows + 1] */
    /* For shared keys: how many rows each request has, if all have the same and at most 16. Else 0.
     */
    int64_t request_rows;
    /* Optional: what hipkv_unite_keys made of these same lists, for as many heads and request_rows.
     * It implies HIPKV_KEYS_SHARED. */
    hipkv_tensor unions;
} hipkv_keys;

/* Finds the unions of shared keys beforehand, for the layers that reuse a selection. */
typedef struct hipkv_unite_keys_args {
    uint32_t struct_size;
    uint32_t flags;         /* none yet */
    const hipkv_keys *keys; /* its `unions` is not read */
    int64_t heads;          /* of the attention that follows */
    /* Out: [rows, at least 4], int32, dense. Its contents are for this release's hipkv_sparse_mla
     * alone. Rows whose union does not fit get none; a list's width plus 8 is enough. */
    hipkv_tensor unions;
    const int32_t *live_count;
} hipkv_unite_keys_args;

HIPKV_API hipkv_status hipkv_unite_keys(const hipkv_unite_keys_args *args,
                                        const hipkv_launch *launch);

enum {
    /* A row's bits do not depend on the rest of its batch, nor on the batch's size. */
    HIPKV_SPARSE_MLA_BATCH_INVARIANT = 1 << 0,
    /* A row with no keys gives lse +inf, as in FlashMLA. */
    HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE = 1 << 1,
    /* Allows scores from the chip's fp8 instruction, and an error of 2e-2. That takes one plain
     * cache with D = 512 and a query that both have the chip's e4m3 encoding. Other calls ignore
     * it. */
    HIPKV_SPARSE_MLA_FP8_PRODUCTS = 1 << 2
};

/* For each row and head, with s[j] = softmax_scale * dot(q, key[j]), and D = 512, or 256 for
 * rows of 256 + 64 or 256 + 0:
 *
 *   out = sum(exp(s[j]) * key[j][:D]) / (sum(exp(s[j])) + exp(sink))
 *   lse = ln(sum(exp(s[j]))),  max_logit = max(s[j])
 *
 * Each head's L2 error is under 5e-3 of that result's norm, with fp8 read as code times scale.
 * docs/attention.md has the limits of that: results that cancel, or that fp16 cannot hold.
 * A row with no keys gives out 0, and lse and max_logit -inf. Rows are independent, so one call
 * serves prefill, decode, speculative rows or any mix. The call needs a workspace. */
typedef struct hipkv_sparse_mla_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_SPARSE_MLA_* */
    /* [rows, heads, nope_dim + rope_dim], or with q_rope, [rows, heads, nope_dim]; out's type, or
     * fp8. From 1 to 256 heads. */
    hipkv_tensor q;
    hipkv_tensor q_rope;  /* optional: [rows, heads, rope_dim], of q's type */
    const float *q_scale; /* fp8 q only: one value in device memory; null means 1 */
    const hipkv_keys *keys;
    /* Optional: more keys under the same softmax, from a cache of the same widths. Its geometry,
     * scale and fp8 encoding are its own. So is its format, if `out` is bf16, rows have 512
     * elements, and neither cache has an fp32 scale. */
    const hipkv_keys *extra_keys;
    hipkv_tensor sinks;     /* optional: [heads], fp32; not scaled */
    hipkv_tensor out;       /* [rows, heads, D], bf16 or fp16; a 16-bit cache has the same type */
    hipkv_tensor lse;       /* optional out: [rows, heads], fp32; without the sink */
    hipkv_tensor max_logit; /* optional out: [rows, heads], fp32 */
    float softmax_scale;    /* required: positive and finite */
    int32_t splits;         /* the most blocks that share a row's keys, up to 512; 0 chooses */
    const char *variant;    /* a name from hipkv_sparse_mla_variant; null chooses */
    const int32_t *live_count;
    /* Optional: as in hipkv_merge_attention. It turns up to HIPKV_MAX_INVERSE_ROPE_DIM elements. */
    const hipkv_rotation *inverse_rotation;
} hipkv_sparse_mla_args;

HIPKV_API hipkv_status hipkv_sparse_mla(const hipkv_sparse_mla_args *args,
                                        const hipkv_launch *launch);

/* The name of the index-th kernel variant that the current device can run, or null past the last.
 * Each may be named in any call. One that has no kernel for the call leaves the choice to hipkv,
 * and the plan's `kernel` says which ran. "sparse_mla_plain", which uses no matrix instruction and
 * takes every call, is always there. */
HIPKV_API const char *hipkv_sparse_mla_variant(int32_t index);

#endif
