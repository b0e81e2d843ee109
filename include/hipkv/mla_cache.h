/* Writing MLA rows, nope followed by rope, to slots, and reading them back.
 *
 * Rows of a plain cache's own type move bit for bit, and its scale is not applied. Rows of another
 * type are converted: bf16, fp16 or fp32 for any floating-point cache, and fp8 too for a plain one
 * with no scale. Conversion goes through fp32. A writer divides by the scale and a reader
 * multiplies; each then rounds to nearest even. fp8 saturates, infinities too. A converted NaN is
 * all ones but the sign, or 0x80 in FNUZ. Every GPU gives the same bytes. */
#ifndef HIPKV_MLA_CACHE_H
#define HIPKV_MLA_CACHE_H

#include "block_table.h"
#include "cache.h"
#include "launch.h"
#include "norm.h"
#include "rotation.h"

/* cache[slots[i]] = nope[i] ++ rope[i]. If two rows name one slot, it gets an unspecified mix of
 * them. A rotation, a norm and HIPKV_WRITE_SANITIZE need a floating-point cache. */
typedef struct hipkv_mla_set_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_WRITE_* */
    const hipkv_cache *cache;
    hipkv_tensor slots; /* [rows], int32 or int64 */
    hipkv_tensor nope;  /* [rows or more, nope_dim] */
    hipkv_tensor rope;  /* [rows or more, rope_dim]; may be left out if rope_dim is 0 */
    int64_t reserved_slot;
    const int32_t *live_count;
    hipkv_scaling scaling;          /* for the DeepSeek formats */
    const hipkv_rotation *rotation; /* optional: rope is rotated on its way */
    /* The next three need a rotation. Outputs are written whatever the row's slot, and each may be
     * its input. */
    hipkv_tensor rope_out;  /* out, optional: the rotated key, of the shape and type of `rope` */
    hipkv_tensor query;     /* optional: [rows or more, heads, rope_dim], to be rotated too */
    hipkv_tensor query_out; /* out, with `query`: likewise, and of its type */
    const hipkv_norm *norm; /* optional: nope is normalised on its way, if it is at most 512 wide */
    /* Optional, with `query`: [rows or more, heads, nope_dim], of its type. query_out is then
     * query_nope ++ the rotated query, of that type or fp8, and overlaps no input. */
    hipkv_tensor query_nope;
    const float *query_scale; /* fp8 query_out only: one divisor in device memory; null means 1 */
    /* Optional, with `query_nope`: each whole head is normalised before RoPE, and is rounded only
     * after it. That needs a nope_dim that is a multiple of 16, a rope_dim that is one of 32, and
     * at most 512 in all. query_out may then be the memory of its two inputs. */
    const hipkv_norm *query_norm;
} hipkv_mla_set_args;

HIPKV_API hipkv_status hipkv_mla_set(const hipkv_mla_set_args *args, const hipkv_launch *launch);

/* nope[i] ++ rope[i] = cache[slots[i]]; zeros for padding. `sequences` takes no int32 or int64
 * cache. */
typedef struct hipkv_mla_get_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    const hipkv_cache *cache;
    hipkv_tensor slots; /* [rows], int32 or int64 */
    hipkv_tensor nope;  /* out: [rows or more, nope_dim] */
    hipkv_tensor rope;  /* out: [rows or more, rope_dim]; may be left out if rope_dim is 0 */
    const int32_t *live_count;
    const hipkv_sequences *sequences; /* in place of `slots`; all of nope's rows are then written */
} hipkv_mla_get_args;

HIPKV_API hipkv_status hipkv_mla_get(const hipkv_mla_get_args *args, const hipkv_launch *launch);

/* destination[destination_slots[i]] = source[source_slots[i]], as a get into fp32 and then a set
 * would do it; but an element whose type stays keeps its bits if both caches give it the same
 * `scale` pointer, or no scale. The caches have the same widths, and any formats, floating-point
 * types and geometry. No row may be both read and written. */
typedef struct hipkv_mla_convert_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_WRITE_* */
    const hipkv_cache *source;
    const hipkv_cache *destination;
    hipkv_tensor source_slots;      /* [rows], int32 or int64 */
    hipkv_tensor destination_slots; /* likewise */
    int64_t reserved_slot;          /* of `destination` */
    const int32_t *live_count;
    hipkv_scaling scaling; /* if `destination` has a DeepSeek format */
} hipkv_mla_convert_args;

HIPKV_API hipkv_status hipkv_mla_convert(const hipkv_mla_convert_args *args,
                                         const hipkv_launch *launch);

#endif
