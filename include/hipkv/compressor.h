/* The compressor of DeepSeek V4 and V4.1, which caches one row for each group of `ratio` tokens.
 * D, the elements of a row, is 512 for an MLA cache and 128 for the indexer's. Index tensors are
 * int32 or int64. */
#ifndef HIPKV_COMPRESSOR_H
#define HIPKV_COMPRESSOR_H

#include "indexer.h"

/* They share no bit with HIPKV_WRITE_* or HIPKV_INDEXER_*. */
enum {
    /* A row also pools the group before its own. Tokens then bring 2 * D values and gates: the
     * first D are for the next group's row, and the rest for their own group's. */
    HIPKV_COMPRESS_OVERLAP = 1 << 16,
    /* The row is rounded to bf16 after the norm, as vLLM does in V4.1. */
    HIPKV_COMPRESS_ROUND_NORMED = 1 << 17,
    /* The whole row is rounded to bf16 after RoPE, and after the Hadamard matrix. vLLM does that
     * for 584-byte rows and for the indexer's. */
    HIPKV_COMPRESS_ROUND_ROTATED = 1 << 18,
    /* A promise that saves a launch: no row's state goes to a slot from which the call reads an
     * earlier step's token, or another request's. Decode keeps it, with or without drafts. */
    HIPKV_COMPRESS_DECODE = 1 << 19
};

/* Saves each token's state. For each group whose last token is among the rows, and each element d:
 *
 *   pooled[d] = sum over t of softmax_t(gates[t, d] + gate_bias[t % ratio, d]) * values[t, d]
 *
 * The norm follows, then RoPE at the position of the group's first token, and then the Hadamard
 * matrix. All that is in fp32, and the result goes to the cache as hipkv_mla_set or
 * hipkv_indexer_set would write it. The softmax uses the chip's exponential, so rounding can differ
 * between GPUs; it does not depend on how the tokens were divided among calls.
 *
 * A request's rows are consecutive, as are their positions, and may start and end anywhere in a
 * group. Earlier tokens come from the state, which holds their values, and their gates plus the
 * bias. With a `state_table` it is paged, and a token whose page is padding is left out of the
 * softmax. Without one, each page is the ring of one request, which keeps a token at position %
 * page_size. A ring has room for the tokens of a softmax, plus the speculative tokens of a step.
 * After a rejection just go on from the last accepted token.
 *
 * Without `gates` there is no state, and pooled is the values of the group's last token.
 *
 * A row whose state slot, position or request is negative is padding. Only rows that end a group
 * use their entry of `slots`, and the other rows of `out` stay untouched. */
typedef struct hipkv_compress_args {
    uint32_t struct_size;
    uint32_t flags;            /* HIPKV_COMPRESS_*, _WRITE_SKIP_RESERVED, _INDEXER_HADAMARD */
    hipkv_tensor values;       /* [rows or more, D or 2 * D], bf16, fp16 or fp32 */
    hipkv_tensor gates;        /* optional: likewise, and of the same type */
    hipkv_tensor gate_bias;    /* optional: [ratio, D or 2 * D], bf16, fp16 or fp32: the "ape" */
    hipkv_tensor positions;    /* [rows] */
    hipkv_tensor value_states; /* in and out, with `gates`: [pages, page_size, D or 2 * D], fp32 */
    hipkv_tensor gate_states;  /* likewise */
    hipkv_tensor state_slots;  /* [rows], each token's own; optional without `gates` */
    const hipkv_block_table *state_table; /* optional: from a request's tokens to state slots */
    hipkv_tensor requests;  /* optional, with `state_table`: [rows]; else row i is request i */
    const hipkv_norm *norm; /* optional */
    /* Optional, with `cache`. Its positions are the tokens' own. Its width is a multiple of 16, or
     * of 32 if D is 512. */
    const hipkv_rotation *rotation;
    const hipkv_cache *cache; /* optional */
    hipkv_tensor slots;       /* with `cache`: [rows] */
    hipkv_tensor out; /* optional: [rows or more, D], bf16, fp16 or fp32: the row before RoPE */
    hipkv_scaling scaling;
    int64_t ratio; /* required: a power of two, up to HIPKV_MAX_KPOOL_SIZE */
    int64_t reserved_slot;
    const int32_t *live_count;
    const hipkv_cache *scale_cache; /* with HIPKV_FORMAT_INDEXER_MXFP4_CODES: their scales */
} hipkv_compress_args;

HIPKV_API hipkv_status hipkv_compress(const hipkv_compress_args *args, const hipkv_launch *launch);

#endif
