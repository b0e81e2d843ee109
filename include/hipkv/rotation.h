/* RoPE, fused into the calls that write keys and quantise queries. */
#ifndef HIPKV_ROTATION_H
#define HIPKV_ROTATION_H

#include "tensor.h"

typedef int32_t hipkv_pairing;
enum {
    HIPKV_PAIRING_HALVES = 1,  /* GPT-NeoX: pair i is elements i and i + rope_dim / 2 */
    HIPKV_PAIRING_ADJACENT = 2 /* GPT-J, DeepSeek: pair i is elements 2i and 2i + 1 */
};

/* RoPE. Each pair (x, y) becomes (x cos - y sin, y cos + x sin), in fp32 with nothing fused, and is
 * rounded to its own type. The tensors of numbers are bf16, fp16 or fp32.
 *
 * A row whose position is negative or past the table is padding: it is not cached, and counts as
 * zeros in any output. */
typedef struct hipkv_rotation {
    uint32_t struct_size;
    hipkv_pairing pairing;
    hipkv_tensor positions; /* [rows or more], int32 or int64 */
    hipkv_tensor cos_sin;   /* [any, rope_dim]: a position's cosines, then its sines */
    /* 1 turns the last rope_dim elements of an indexer key or head, and 0 its first. An MLA row's
     * are its last either way. */
    int64_t turns_last;
} hipkv_rotation;

#endif
