/* The indexer: fp8 keys and queries, their scores, and the choice of tokens. D, the elements of a
 * key or a head, is 128, 64 or 32.
 *
 * Keys and queries may instead both be MXFP4, with a D of 128: see cache.h. A tensor of their codes
 * is then uint8 and 64 wide, and one of their scales is uint8 with a last dimension of 4. A
 * writer's scales are powers of two; in hipkv_scaling, divisor 0 is 6 and least_amax 0 is none.
 * Codes round to nearest even and saturate, and NaN becomes 6. */
#ifndef HIPKV_INDEXER_H
#define HIPKV_INDEXER_H

#include "block_table.h"
#include "cache.h"
#include "candidates.h"
#include "norm.h"
#include "rotation.h"
#include "topk.h"

#define HIPKV_INDEXER_DIM 128 /* the usual D, and the greatest */
#define HIPKV_MAX_INDEXER_HEADS 64
#define HIPKV_MAX_INDEXER_ROWS (1 << 24)
#define HIPKV_MAX_KPOOL_SIZE 128

/* Each operation says which of these it takes. They share no bit with HIPKV_WRITE_* or
 * HIPKV_TOPK_*. */
enum {
    /* Before it is quantised, a row is multiplied by the Hadamard matrix and by D^-0.5, in fp32,
     * and rounded to its own type. */
    HIPKV_INDEXER_HADAMARD = 1 << 8,
    /* Multiply in fp16 even where the chip has fp8 matrix instructions. Both are exact in each
     * product, but Hopper's fp8 instruction keeps only about 14 bits of a sum. Hopper then
     * multiplies MXFP4 in bf16, for the same reason. */
    HIPKV_INDEXER_FP16_PRODUCTS = 1 << 9,
    /* Scores outside a row's range become -inf. Without this they stay untouched. */
    HIPKV_INDEXER_FILL_REST = 1 << 10,
    /* The KV cache holds pools too, as in DeepSeek V4: they are not expanded, and have no tail. */
    HIPKV_INDEXER_KEEP_POOLS = 1 << 11
};

/* cache[slots[i]] = keys[i], quantised with a scale of its own.
 *
 * The norm comes first, then RoPE, and then the Hadamard matrix. RoPE turns as many of a row's
 * first or last elements as `cos_sin` has columns, which is a multiple of 16. */
typedef struct hipkv_indexer_set_args {
    uint32_t struct_size;
    uint32_t flags;           /* HIPKV_WRITE_SKIP_RESERVED, HIPKV_INDEXER_HADAMARD */
    const hipkv_cache *cache; /* in one of the HIPKV_FORMAT_INDEXER formats */
    hipkv_tensor slots;       /* [rows], int32 or int64 */
    hipkv_tensor keys;        /* [rows or more, D], bf16, fp16 or fp32 */
    hipkv_scaling scaling;    /* least_amax 0 is 1e-4 */
    int64_t reserved_slot;
    const int32_t *live_count;
    const hipkv_rotation *rotation; /* optional */
    const hipkv_norm *norm;         /* optional */
    const hipkv_cache *scale_cache; /* with HIPKV_FORMAT_INDEXER_MXFP4_CODES: their scales */
} hipkv_indexer_set_args;

HIPKV_API hipkv_status hipkv_indexer_set(const hipkv_indexer_set_args *args,
                                         const hipkv_launch *launch);

/* keys[i] and scales[i] = cache[slots[i]], bit for bit; zeros for padding. */
typedef struct hipkv_indexer_get_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    const hipkv_cache *cache;
    hipkv_tensor slots;  /* [rows], int32 or int64 */
    hipkv_tensor keys;   /* out: [rows or more, D], of the cache's type */
    hipkv_tensor scales; /* out: [rows or more], fp32 */
    const int32_t *live_count;
    const hipkv_sequences *sequences; /* in place of `slots`; all of keys' rows are then written */
    const hipkv_cache *scale_cache;   /* with HIPKV_FORMAT_INDEXER_MXFP4_CODES: their scales */
} hipkv_indexer_get_args;

HIPKV_API hipkv_status hipkv_indexer_get(const hipkv_indexer_get_args *args,
                                         const hipkv_launch *launch);

/* Quantises each head of each query with a scale of its own, and folds that into its weight:
 *
 *   out_weights = scale * weights * weight_factor
 *
 * In MXFP4 the scales go to `out_scales`, and are not folded. Rows that are not live stay
 * untouched.
 *
 * With a `cache`, the same launch does hipkv_indexer_set for these rows' keys. Those share the
 * query's flags, scaling and rotation, but `norm` is theirs alone. */
typedef struct hipkv_indexer_quantize_args {
    uint32_t struct_size;
    uint32_t flags;           /* HIPKV_INDEXER_HADAMARD, HIPKV_WRITE_SKIP_RESERVED */
    hipkv_tensor query;       /* [rows, heads, D], bf16, fp16 or fp32 */
    hipkv_tensor weights;     /* optional: [rows, heads], bf16, fp16 or fp32; else 1 */
    hipkv_tensor out;         /* [rows, heads, D], e4m3 of either encoding */
    hipkv_tensor out_weights; /* [rows, heads], fp32 */
    hipkv_scaling scaling;    /* least_amax 0 is 1e-4 */
    double weight_factor;     /* rounded to fp32, and finite there; 0 is 1 */
    const int32_t *live_count;
    const hipkv_rotation *rotation; /* optional: of each head, as in hipkv_indexer_set */
    const hipkv_cache *cache;       /* optional */
    hipkv_tensor slots;             /* with `cache`: [rows] */
    hipkv_tensor keys;              /* with `cache`: [rows or more, D] */
    const hipkv_norm *norm;         /* optional */
    int64_t reserved_slot;
    hipkv_tensor out_scales;        /* optional: [rows, heads, 4], uint8; asks for MXFP4 */
    const hipkv_cache *scale_cache; /* with HIPKV_FORMAT_INDEXER_MXFP4_CODES: their scales */
} hipkv_indexer_quantize_args;

HIPKV_API hipkv_status hipkv_indexer_quantize(const hipkv_indexer_quantize_args *args,
                                              const hipkv_launch *launch);

/* The keys that each query row sees: paged, or ragged. An entry is `rows_per_request` consecutive
 * rows. They end causally: each one token before the next, and the last at the entry's end. But
 * `ends` or `positions` may also have shape [rows], and then give each row its own end. The index
 * tensors are int32 or int64. A negative request, start or end gives an empty row. */
typedef struct hipkv_indexer_keys {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    /* Paged: a row that ends after n tokens sees its request's first n / pool_size keys. Under
     * context parallelism it sees this rank's share of them, and columns count only those. */
    const hipkv_cache *cache;
    const hipkv_block_table *table; /* from a request's keys to their slots in `cache` */
    /* Ragged: a row sees data[start : end]. */
    hipkv_tensor data;   /* [keys, D], e4m3 of either encoding */
    hipkv_tensor scales; /* [keys], fp32 */
    hipkv_tensor starts; /* optional: [entries]; else 0 */

    hipkv_tensor ends;        /* [entries]; if paged, lengths in tokens, this step's included */
    hipkv_tensor positions;   /* in place of `ends`: [entries], each one less than its end */
    hipkv_tensor requests;    /* optional: [entries]; without it, entry i is request i */
    int32_t rows_per_request; /* 0 is 1 */
    int32_t pool_size;        /* paged: tokens that make one key, a power of two; 0 is 1 */
    const hipkv_cache *scale_cache; /* with HIPKV_FORMAT_INDEXER_MXFP4_CODES: their scales */
} hipkv_indexer_keys;

/*   scores[row, n] = scale[n] * sum over h of weights[row, h] * max(0, dot(query[row, h], key[n]))
 *
 * for each key n that the row sees. A dot product that is NaN counts as 0. A key whose page is
 * padding scores NaN, which top-k never chooses. A range that passes the width, the table or the
 * keys is cut, with a fault. A score's bits do not depend on the rest of the batch.
 *
 * With `blocks`, column i is for key blocks[row, i / block_size] * block_size + i % block_size,
 * counted from the row's start, and the width is count * block_size. A negative block is padding.
 * Its columns, and those of keys that the row does not see, count as outside the range. */
typedef struct hipkv_indexer_scores_args {
    uint32_t struct_size;
    uint32_t flags;       /* HIPKV_INDEXER_FP16_PRODUCTS, HIPKV_INDEXER_FILL_REST */
    hipkv_tensor query;   /* [rows, heads, D], of the keys' type */
    hipkv_tensor weights; /* [rows, heads], fp32 */
    const hipkv_indexer_keys *keys;
    hipkv_tensor scores; /* out: [rows, width], fp32; or rounded to bf16 or fp16 */
    const int32_t *live_count;
    hipkv_tensor blocks;       /* optional: [rows, count], int32 or int64, in any order */
    int64_t block_size;        /* with `blocks`: the keys in each, up to HIPKV_MAX_BLOCK_SIZE */
    hipkv_tensor query_scales; /* with MXFP4 keys: [rows, heads, 4], uint8 */
} hipkv_indexer_scores_args;

HIPKV_API hipkv_status hipkv_indexer_scores(const hipkv_indexer_scores_args *args,
                                            const hipkv_launch *launch);

/* From queries to the slots that attention takes: hipkv_indexer_scores, hipkv_topk,
 * hipkv_kpool_expand and the mapping through `kv_table`, in one call. At least one output is
 * needed. Keys and tokens count from the row's start.
 *
 * A row of k keys or fewer lists them all without scoring them, unless the order or `top_scores`
 * needs the scores. The time follows the real lengths, but the workspace follows the most keys that
 * a row may have. `max_keys` lowers that. It is refused beside `keys->starts`: shorten `keys->data`
 * instead.
 *
 * Under context parallelism only `top_keys` and `top_scores` can be had. They are this rank's
 * candidates, numbered in the whole sequence, which hipkv_topk merges.
 *
 * With `blocks`, as in hipkv_indexer_scores, a row chooses only among the keys in those, however
 * short it is. A row lists a block at most once, or its keys may be chosen twice and displace
 * others. `blocks` do not go with `first_keys`, `latest_keys` or context parallelism. */
typedef struct hipkv_select_args {
    uint32_t struct_size;
    uint32_t flags;       /* HIPKV_TOPK_*, HIPKV_INDEXER_FP16_PRODUCTS and _KEEP_POOLS */
    hipkv_tensor query;   /* [rows, heads, D], of the keys' type */
    hipkv_tensor weights; /* [rows, heads], fp32 */
    const hipkv_indexer_keys *keys;
    const hipkv_block_table *kv_table; /* with `slots`: the KV cache's table, with a page_size */
    int32_t k;                         /* required: the keys, and so pools, that a row chooses */
    int32_t max_keys;                  /* longer rows are cut, with a fault; 0 is no such limit */
    /* Optional outputs, int32 or int64. The width is at least k, or where pools are expanded
     * (k + 1) * pool_size - 1. */
    hipkv_tensor slots;      /* [rows, width] */
    hipkv_tensor tokens;     /* [rows, width] */
    hipkv_tensor lengths;    /* [rows]: the columns after which a row holds only -1 */
    hipkv_tensor top_keys;   /* [rows, k] */
    hipkv_tensor top_scores; /* [rows, k], fp32 */
    const int32_t *live_count;
    int32_t first_keys;        /* as in hipkv_topk; not under context parallelism */
    int32_t latest_keys;       /* likewise */
    hipkv_tensor blocks;       /* optional: [rows, count], int32 or int64, in any order */
    int64_t block_size;        /* with `blocks`: the keys in each */
    hipkv_tensor query_scales; /* with MXFP4 keys: [rows, heads, 4], uint8 */
} hipkv_select_args;

HIPKV_API hipkv_status hipkv_select(const hipkv_select_args *args, const hipkv_launch *launch);

#endif
