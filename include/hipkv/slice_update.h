/* Copying runs of new rows into a paged cache. */
#ifndef HIPKV_SLICE_UPDATE_H
#define HIPKV_SLICE_UPDATE_H

#include "cache.h"
#include "launch.h"

/* For each column (slot, row, length) of `slices`, and each i below length, bit for bit:
 *
 *   cache[slot + i] = source[row + i]
 *
 * A slice may cross pages. One that holds a negative number is padding. One that passes the end of
 * the cache (HIPKV_FAULT_SLOT) or of the source (HIPKV_FAULT_LENGTH) is skipped whole; the fault's
 * row is the slice. If two slices name one slot, it gets an unspecified mix of their rows. */
typedef struct hipkv_slice_update_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    /* Plain, of any type. For rows of K and V heads, nope_dim is heads * head_dim. */
    const hipkv_cache *cache;
    hipkv_tensor source;       /* [rows, nope_dim + rope_dim], of the cache's type */
    hipkv_tensor slices;       /* [3, slices], int32 or int64 */
    const int32_t *live_count; /* of slices */
} hipkv_slice_update_args;

HIPKV_API hipkv_status hipkv_slice_update(const hipkv_slice_update_args *args,
                                          const hipkv_launch *launch);

#endif
