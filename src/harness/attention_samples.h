/* Seeded attention problems, for the tests and the selftest. */
#ifndef HK_HARNESS_ATTENTION_SAMPLES_H
#define HK_HARNESS_ATTENTION_SAMPLES_H

#include "harness/samples.h"
#include "reference/sparse_mla.h"

/* Normal values; in an fp8 format, with scales that differ by row and group. */
void fill_cache_row(const hipkv_cache *cache, int64_t slot);

/* Every element of a row, as stored; its scales become 1, or NaN where e2m1 cannot. */
void set_cache_row(const hipkv_cache *cache, int64_t slot, double value);

typedef enum { KEYS_DENSE, KEYS_WITH_LENGTHS, KEYS_RAGGED, KEY_FORM_COUNT } key_form;

/* Zero is the default. */
typedef struct attention_shape {
    int rows, heads, keys;
    hipkv_dtype dtype;       /* bf16 */
    hipkv_dtype cache_dtype; /* the same; in a DeepSeek format, OCP e4m3 or e2m1 */
    hipkv_dtype q_dtype;     /* the same */
    hipkv_format format;
    int nope_dim, rope_dim; /* 512 + 0, or the format's */
    bool splits_q;
    key_form form;           /* lengths are random */
    hipkv_dtype index_dtype; /* int32 */
    int padding_percent;
    int overlap_percent;   /* of a row's keys that the next has too; it asks for shared keys */
    bool has_fp8_products; /* it allows them, and sets the types of the cache and of q */
    tensor_layout layout;
    double score_deviation; /* 1 */
} attention_shape;

/* It points into itself, so it cannot be copied. */
typedef struct attention_sample {
    hipkv_cache cache;
    hipkv_keys keys;
    hipkv_sparse_mla_args args;
    hipkv_launch launch;
} attention_sample;

/* With sinks, lse, max_logit and a fault record. Rows of the cache that no key names hold NaN. */
void make_attention_sample(attention_sample *sample, attention_shape shape);

/* The same for batches too large to make on the host, with dense tensors and no padding. Only the
 * lengths or indptr are watched, and they start at full rows. */
void generate_attention_sample(attention_sample *sample, attention_shape shape);

/* True rotations of `width` elements. Some positions are padding, and some past the table. */
hipkv_rotation new_inverse_rotation(hipkv_dtype dtype, tensor_layout layout, int64_t rows,
                                    int64_t width);

/* In a ragged sample, rows must be set in rising order. */
void set_key_count(const hipkv_keys *keys, int64_t row, int64_t count);

/* A call on some of another call's rows. It points into itself. */
typedef struct attention_slice {
    hipkv_keys keys, extra_keys;
    hipkv_sparse_mla_args args;
} attention_slice;

/* Returns &slice->args. */
hipkv_sparse_mla_args *slice_attention(attention_slice *slice, const hipkv_sparse_mla_args *whole,
                                       int64_t first, int64_t rows);

#endif
