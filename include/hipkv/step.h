/* From one step of a batch to the next, with no trip to the host. Every tensor here is int32 or
 * int64. A length counts a request's tokens, those of the current step included. */
#ifndef HIPKV_STEP_H
#define HIPKV_STEP_H

#include "block_table.h"

enum {
    /* Padding rows get token 0, position 0 and slot -1. Without this they stay untouched. */
    HIPKV_ADVANCE_RESET_PADDING = 1 << 0
};

/* Request i gains n = accepted[i] tokens, or one, and the last of them is its next input:
 *
 *   seq_lens[i] += n;  tokens[i] = sampled[i, n - 1];  positions[i] = seq_lens[i] - 1;
 *   slots[i] = slot(i, positions[i])
 *
 * A request is padding, and keeps its length, if it lies past `sampled`, its length is negative or
 * n is not positive; also, with a fault, if n passes `sampled` or the length would pass int32. */
typedef struct hipkv_advance_step_args {
    uint32_t struct_size;
    uint32_t flags;                 /* HIPKV_ADVANCE_* */
    const hipkv_block_table *table; /* [queries or more, columns] */
    hipkv_tensor sampled;           /* [queries, width], or [queries] for the last token alone */
    hipkv_tensor accepted;          /* optional: [queries] */
    hipkv_tensor seq_lens;          /* in and out: [requests], which are queries or more */
    hipkv_tensor tokens;            /* out: [requests] */
    hipkv_tensor positions;         /* out: [requests] */
    hipkv_tensor slots;             /* out: [requests] */
    const int32_t *live_count;      /* of queries */
} hipkv_advance_step_args;

HIPKV_API hipkv_status hipkv_advance_step(const hipkv_advance_step_args *args,
                                          const hipkv_launch *launch);

/* Each token's request, position and slot. Request r has the tokens query_indptr[r] up to
 * query_indptr[r + 1], which are the last of its seq_lens[r]. Without query_indptr, all requests
 * have equally many. Any other token is padding: request -1, position 0 and slot -1.
 *
 * A fault names a request, and a token within it. It is a fault of length if a length that is not
 * negative is shorter than its range or passes int32, or if a range runs backwards or passes the
 * tokens. A bad range may also turn other requests' tokens into padding. query_indptr may end in
 * negative entries. */
typedef struct hipkv_slot_mapping_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    /* [requests or more, columns]. If only `positions` and `requests` are wanted, leave out this
     * and `slots`. */
    const hipkv_block_table *table;
    hipkv_tensor seq_lens;     /* [requests] */
    hipkv_tensor query_indptr; /* optional: [requests + 1] */
    hipkv_tensor slots;        /* out: [tokens] */
    hipkv_tensor positions;    /* optional out: [tokens] */
    hipkv_tensor requests;     /* optional out: [tokens] */
    const int32_t *live_count; /* of requests */
} hipkv_slot_mapping_args;

HIPKV_API hipkv_status hipkv_slot_mapping(const hipkv_slot_mapping_args *args,
                                          const hipkv_launch *launch);

/* The table for a slice update, from a step's slots. Each run of tokens with consecutive slots in
 * one page is a slice: its first slot, its first token and its length. Unused columns get zeros.
 * A slice that finds no column is dropped, with a fault of length at its first token. */
typedef struct hipkv_slice_table_args {
    uint32_t struct_size;
    uint32_t flags;            /* none yet */
    hipkv_tensor slots;        /* [tokens] */
    hipkv_tensor slices;       /* out: [3, capacity] */
    hipkv_tensor count;        /* out: [1], the slices */
    int64_t page_size;         /* required */
    const int32_t *live_count; /* of tokens */
} hipkv_slice_table_args;

HIPKV_API hipkv_status hipkv_slice_table(const hipkv_slice_table_args *args,
                                         const hipkv_launch *launch);

#endif
