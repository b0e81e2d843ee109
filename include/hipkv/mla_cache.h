/* Writing MLA rows, nope followed by rope, to slots, and reading them back. */
#ifndef HIPKV_MLA_CACHE_H
#define HIPKV_MLA_CACHE_H

#include "cache.h"
#include "launch.h"

enum {
    /* For writers: `reserved_slot` is set, and is skipped like padding. */
    HIPKV_WRITE_SKIP_RESERVED = 1 << 0
};

/* cache[slots[i]] = nope[i] ++ rope[i], bit for bit. If two rows name one slot, it gets an
 * unspecified mix of them. */
typedef struct hipkv_mla_set_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_WRITE_* */
    const hipkv_cache *cache;
    hipkv_tensor slots; /* [rows], int32 or int64 */
    hipkv_tensor nope;  /* [rows or more, nope_dim], of the cache's type */
    hipkv_tensor rope;  /* [rows or more, rope_dim]; may be left out if rope_dim is 0 */
    int64_t reserved_slot;
    const int32_t *live_count;
} hipkv_mla_set_args;

HIPKV_API hipkv_status hipkv_mla_set(const hipkv_mla_set_args *args, const hipkv_launch *launch);

/* nope[i] ++ rope[i] = cache[slots[i]], bit for bit; zeros for padding. */
typedef struct hipkv_mla_get_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    const hipkv_cache *cache;
    hipkv_tensor slots; /* [rows], int32 or int64 */
    hipkv_tensor nope;  /* out: [rows or more, nope_dim], of the cache's type */
    hipkv_tensor rope;  /* out: [rows or more, rope_dim]; may be left out if rope_dim is 0 */
    const int32_t *live_count;
} hipkv_mla_get_args;

HIPKV_API hipkv_status hipkv_mla_get(const hipkv_mla_get_args *args, const hipkv_launch *launch);

#endif
