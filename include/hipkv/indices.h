/* From tokens to the lists of slots that attention takes, and from slots to offsets. Every tensor
 * here is int32 or int64. */
#ifndef HIPKV_INDICES_H
#define HIPKV_INDICES_H

#include "block_table.h"
#include "cache.h"

enum {
    /* A row's valid slots move to its front, in their order, and -1 fills the rest. Only then can
     * `counts` serve as hipkv_keys.lengths: otherwise each hole would cost the row its last key. */
    HIPKV_SLOTS_COMPACT = 1 << 0
};

/* slots[row, c] = slot(requests[row], indices[row, c]).
 *
 * With indptr the output is ragged: a row fills slots[indptr[row] : indptr[row + 1]] from as many
 * of its first indices, and with -1 past their width. A row that is not live, or whose range is
 * negative, writes no slot; nor does one whose range passes `slots`, which is a fault. */
typedef struct hipkv_index_to_slot_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_SLOTS_* */
    const hipkv_block_table *table;
    hipkv_tensor indices;  /* [rows, width]: token positions */
    hipkv_tensor requests; /* optional: [rows]; without it, row i is request i */
    hipkv_tensor indptr;   /* optional: [rows + 1] */
    hipkv_tensor slots;    /* out: [rows, width], which may be `indices`; or with indptr, [total] */
    hipkv_tensor counts;   /* optional out: [rows], each row's valid slots */
    const int32_t *live_count;
} hipkv_index_to_slot_args;

HIPKV_API hipkv_status hipkv_index_to_slot(const hipkv_index_to_slot_args *args,
                                           const hipkv_launch *launch);

/* The slots of a sliding window, oldest first and then -1. Of the (position + 1) / compression
 * cache rows that a query sees, its window holds the last `width`. */
typedef struct hipkv_window_slots_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_SLOTS_* */
    const hipkv_block_table *table;
    hipkv_tensor positions; /* [rows] */
    hipkv_tensor requests;  /* optional: [rows]; without it, row i is request i */
    hipkv_tensor slots;     /* out: [rows, width] */
    hipkv_tensor counts;    /* optional out: [rows], each row's valid slots */
    int64_t compression;    /* tokens that make one cache row; 0 is 1 */
    const int32_t *live_count;
    /* Optional: [rows]. The window holds no cache row before start / compression. */
    hipkv_tensor starts;
    /* Optional: [rows], the tokens that a query sees, in place of position + 1. A negative position
     * is still padding. */
    hipkv_tensor ends;
} hipkv_window_slots_args;

HIPKV_API hipkv_status hipkv_window_slots(const hipkv_window_slots_args *args,
                                          const hipkv_launch *launch);

/* Dense to ragged: packed[indptr[row] : indptr[row + 1]] = indices[row, :lengths[row]], from
 * indptr[0] = 0. Padding stays in its place, as -1. A row is cut, with a fault, where it passes the
 * width or the capacity. The rest of `packed` stays untouched. */
typedef struct hipkv_pack_indices_args {
    uint32_t struct_size;
    uint32_t flags;       /* none yet */
    hipkv_tensor indices; /* [rows, width] */
    hipkv_tensor lengths; /* [rows] */
    hipkv_tensor packed;  /* out: [capacity] */
    hipkv_tensor indptr;  /* out: [rows + 1] */
    int64_t num_slots;    /* the bound of an index; 0 is HIPKV_MAX_SLOTS */
    const int32_t *live_count;
} hipkv_pack_indices_args;

HIPKV_API hipkv_status hipkv_pack_indices(const hipkv_pack_indices_args *args,
                                          const hipkv_launch *launch);

/* Fits a pooled selection to a backend that takes exactly topk_tokens indices. A row's first
 * topk_tokens columns are its history, best first, and the rest are its tail. With h and t the
 * entries of each that are not negative, and keep = min(h, topk_tokens - t):
 *
 *   out[c] = history[c] if c < keep, else tail[c - keep] if c < keep + t, else -1
 *
 * Holes are not closed. If the width is already topk_tokens, nothing is launched and `indices` is
 * the result: `out` must then be left out, or be `indices`. */
typedef struct hipkv_kpool_fit_args {
    uint32_t struct_size;
    uint32_t flags;       /* none yet */
    hipkv_tensor indices; /* [rows, topk_tokens or more] */
    hipkv_tensor out;     /* [rows, topk_tokens], of the same type; may be the history itself */
    int64_t topk_tokens;  /* required */
    const int32_t *live_count;
} hipkv_kpool_fit_args;

HIPKV_API hipkv_status hipkv_kpool_fit(const hipkv_kpool_fit_args *args,
                                       const hipkv_launch *launch);

/* offsets[i] = where row slots[i] starts, in elements of the cache's type: see address.h. */
typedef struct hipkv_row_offsets_args {
    uint32_t struct_size;
    uint32_t flags;           /* none yet */
    const hipkv_cache *cache; /* not of an indexer format; its data may be null */
    hipkv_tensor slots;       /* [rows] */
    hipkv_tensor offsets;     /* out: [rows], int64 */
    const int32_t *live_count;
} hipkv_row_offsets_args;

HIPKV_API hipkv_status hipkv_row_offsets(const hipkv_row_offsets_args *args,
                                         const hipkv_launch *launch);

#endif
