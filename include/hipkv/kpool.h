/* kpool: the indexer keeps one key for each pool of consecutive tokens, and chooses whole pools.
 * The pool size is a power of two, up to HIPKV_MAX_KPOOL_SIZE. Index tensors are int32 or int64. */
#ifndef HIPKV_KPOOL_H
#define HIPKV_KPOOL_H

#include "indexer.h"

/* For each pool whose last token is among the rows, and each element d:
 *
 *   pooled[d] = sum over i of softmax_i(gates[i, d] + gate_bias[i, d]) * keys[i, d]
 *
 * That is rounded to the keys' type, multiplied as HIPKV_INDEXER_HADAMARD says, quantised with a
 * power of two, and written to slot(request, position / pool_size). The softmax uses the chip's
 * exponential, so rounding can differ between GPUs. A norm and RoPE come before the Hadamard
 * matrix, as in hipkv_indexer_set. The rotation has the tokens' own positions, and a pool is turned
 * by the angles of its first.
 *
 * A request's rows are consecutive, as are their positions, and may start and end anywhere in a
 * pool. The pool's earlier tokens come from the request's ring, where every call leaves its last
 * tokens, at position % ring_size. After a rejection just go on from the last accepted token: that
 * works if ring_size is at least pool_size plus the speculative tokens of a step.
 *
 * A row whose request, state or position is negative is padding. A state past the rings is a fault
 * of request. */
typedef struct hipkv_kpool_set_args {
    uint32_t struct_size;
    uint32_t flags;                 /* none yet */
    const hipkv_cache *cache;       /* of an indexer format */
    const hipkv_block_table *table; /* from a request's pools to their slots */
    hipkv_tensor keys;              /* [rows or more, 128], bf16, fp16 or fp32 */
    hipkv_tensor gates;             /* likewise, and of the same type */
    hipkv_tensor gate_bias;         /* [pool_size, 128], bf16, fp16 or fp32: the model's "ape" */
    hipkv_tensor positions;         /* [rows] */
    hipkv_tensor requests;          /* optional: [rows]; without it, row i is request i */
    hipkv_tensor states;            /* optional: [requests], each one's ring; else its own number */
    hipkv_tensor key_rings;         /* in and out: [states, ring_size, 128], of the keys' type */
    hipkv_tensor gate_rings;        /* likewise */
    hipkv_scaling scaling;          /* divisor 0 is 448, or 240 in FNUZ; least_amax 0 is 1e-4 */
    const int32_t *live_count;
    const hipkv_rotation *rotation; /* optional */
    const hipkv_norm *norm;         /* optional */
} hipkv_kpool_set_args;

HIPKV_API hipkv_status hipkv_kpool_set(const hipkv_kpool_set_args *args,
                                       const hipkv_launch *launch);

/* From chosen pools to their tokens. A row of n tokens has n / pool_size whole pools. It lists the
 * tokens of pools[row, : min(k, n / pool_size)], then the tail, which is the tokens of its
 * unfinished pool, then -1. A pool that is negative gives -1 in its columns; so does one that is
 * not whole, which is a fault of position at its first column. */
typedef struct hipkv_kpool_expand_args {
    uint32_t struct_size;
    uint32_t flags;           /* none yet */
    hipkv_tensor pools;       /* [rows, k] */
    hipkv_tensor ends;        /* [rows / rows_per_request]: lengths in tokens */
    hipkv_tensor positions;   /* in place of `ends`: each one less than its end */
    hipkv_tensor tokens;      /* out: [rows, (k + 1) * pool_size - 1 or more] */
    hipkv_tensor lengths;     /* optional out: [rows], the columns up to the tail's end */
    int32_t pool_size;        /* required */
    int32_t rows_per_request; /* as in hipkv_indexer_keys */
    const int32_t *live_count;
} hipkv_kpool_expand_args;

HIPKV_API hipkv_status hipkv_kpool_expand(const hipkv_kpool_expand_args *args,
                                          const hipkv_launch *launch);

#endif
