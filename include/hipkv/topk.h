/* The k greatest scores of each row, exactly. */
#ifndef HIPKV_TOPK_H
#define HIPKV_TOPK_H

#include "launch.h"
#include "tensor.h"

#define HIPKV_MAX_TOPK 4096
/* The most scores, and so keys, in a row. */
#define HIPKV_MAX_SCORES (1 << 26)

enum {
    /* List the chosen by descending score, not by ascending index. */
    HIPKV_TOPK_BY_SCORE = 1 << 0,
    /* List the chosen in whichever order is fastest. The same call still gives the same order. */
    HIPKV_TOPK_ANY_ORDER = 1 << 1
};

/* Row r chooses among scores[r, starts[r] : ends[r]], and its indices count from starts[r]. Ties go
 * to the lowest index, the two zeros tie, and NaN is never chosen. After the chosen comes -1. A row
 * with a negative start is empty. A range that passes the width is cut, with a fault.
 *
 * With `ids`, a score's index is its id: that breaks ties, gives the order and is returned. A
 * negative id is padding. So the top-k of several parts' `top_scores`, with their global indices as
 * ids, is the top-k of the whole.
 *
 * Rows wider than 32,768 need a workspace. */
typedef struct hipkv_topk_args {
    uint32_t struct_size;
    uint32_t flags;          /* HIPKV_TOPK_* */
    hipkv_tensor scores;     /* [rows, width], fp32, bf16 or fp16 */
    hipkv_tensor starts;     /* optional: [requests], int32 or int64; else 0 */
    hipkv_tensor ends;       /* optional: [requests], int32 or int64; else the width */
    hipkv_tensor ids;        /* optional: [rows, width], int32 */
    hipkv_tensor indices;    /* out: [rows, k], int32 or int64 */
    hipkv_tensor top_scores; /* optional out: [rows, k], fp32; -inf beside -1, and +0 for -0 */
    /* So many consecutive rows share one start and one end, causally: each ends one column before
     * the next, and the last at `ends`. 0 means 1. */
    int64_t rows_per_request;
    const int32_t *live_count;
    /* So many of a row's first scores count as +inf, whatever they are. Not with `ids`. */
    int32_t first_keys;
    /* Likewise its last. The two are at most k together, so all are chosen unless other scores are
     * +inf too. */
    int32_t latest_keys;
} hipkv_topk_args;

HIPKV_API hipkv_status hipkv_topk(const hipkv_topk_args *args, const hipkv_launch *launch);

#endif
