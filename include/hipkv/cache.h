/* A paged cache of rows. Slot s is row s % page_size of page s / page_size. */
#ifndef HIPKV_CACHE_H
#define HIPKV_CACHE_H

#include "tensor.h"

typedef int32_t hipkv_format;
enum {
    /* nope_dim + rope_dim elements of `dtype`. fp8 elements stand for element * scale. */
    HIPKV_FORMAT_PLAIN = 0,
    /* 656 bytes a row: 512 e4m3, four fp32 scales, 64 bf16. */
    HIPKV_FORMAT_DEEPSEEK_V32 = 1,
    /* 576 bytes a row: 448 e4m3, 64 bf16. After a page's rows, 8 bytes of e8m0 scales for each. */
    HIPKV_FORMAT_DEEPSEEK_V4 = 2,
    /* Indexer keys, for the operations of indexer.h and kpool.h: nope_dim is 128. 128 e4m3 a row;
     * after a page's rows, an fp32 scale for each. */
    HIPKV_FORMAT_INDEXER = 3,
    /* The same in AMD's tiles, for pages of a multiple of 16 rows: element d of row t is byte
     * t / 16 * 2048 + d / 16 * 256 + t % 16 * 16 + d % 16. */
    HIPKV_FORMAT_INDEXER_SHUFFLED = 4,
    /* As HIPKV_FORMAT_INDEXER, with a nope_dim of 64 and of 32. kpool does not take them. */
    HIPKV_FORMAT_INDEXER_64 = 5,
    HIPKV_FORMAT_INDEXER_32 = 6,
    /* Indexer keys in MXFP4: nope_dim is 128, and dtype HIPKV_UINT8. Row t of a page of P has 64
     * bytes b of e2m1 codes, each even element in a low half, and an e8m0 scale s for each 32
     * elements. Codes are at 64 * t + b, and scales at 64 * P + 4 * t + s. */
    HIPKV_FORMAT_INDEXER_MXFP4 = 7,
    /* The same for pages of a multiple of 32 rows: codes at t / 32 * 2048 + b / 16 * 512 + t % 32 *
     * 16 + b % 16, and scales at 64 * P + t / 32 * 128 + s % 2 * 64 + t % 32 * 2 + s / 2. */
    HIPKV_FORMAT_INDEXER_MXFP4_SHUFFLED = 8,
    /* Only those codes, for pages of a multiple of 64 rows: at t / 64 * 4096 + b / 16 * 1024 +
     * t % 64 * 16 + b % 16. An operation takes their scales as its `scale_cache`. */
    HIPKV_FORMAT_INDEXER_MXFP4_CODES = 9,
    /* Those scales, in as many pages of the same size: at t / 64 * 256 + 64 * s + t % 16 * 4 +
     * t % 64 / 16. */
    HIPKV_FORMAT_INDEXER_MXFP4_SCALES = 10,
    /* 528 bytes a row, for models without RoPE: 512 e4m3, four fp32 scales. */
    HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE = 11,
    /* The same in 656 bytes. Writers fill the last 128 with zeros, and readers ignore them. */
    HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE = 12,
    /* 528 bytes a row: all 448 + 64 elements in e4m3, then an e8m0 scale for each 32. */
    HIPKV_FORMAT_DEEPSEEK_V41 = 13,
    /* 512 bytes a row: those codes. After a page's rows, 16 bytes of those scales for each. */
    HIPKV_FORMAT_DEEPSEEK_V41_SPLIT = 14,
    /* 288 bytes a row, and dtype HIPKV_UINT8: all 448 + 64 elements in e2m1, each even one in the
     * low half of its byte, then an OCP e4m3 scale for each 16. */
    HIPKV_FORMAT_DEEPSEEK_V41_FP4 = 15,
    /* 256 bytes a row: those codes. After a page's rows, 32 bytes of those scales for each. */
    HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT = 16
};

/* Which operations take a format. Pools take both families. */
typedef int32_t hipkv_format_family;
enum {
    HIPKV_FAMILY_MLA = 1,    /* those of mla_cache.h, and attention */
    HIPKV_FAMILY_INDEXER = 2 /* those of indexer.h and kpool.h */
};

typedef struct hipkv_cache {
    uint32_t struct_size;
    hipkv_format format;
    void *data;
    hipkv_dtype dtype; /* unless it is plain or fp4: HIPKV_FP8_E4M3 or HIPKV_FP8_E4M3_FNUZ */
    int32_t page_size; /* rows in a page */
    int64_t num_pages;
    int64_t page_stride; /* in elements of `dtype`; 0 is the format's default stride */
    int64_t row_stride;  /* likewise; only the default where scales follow a page's rows */
    int32_t nope_dim;    /* required in every format: 512 in V32, 448 in V4 and V41, or a key's */
    int32_t rope_dim;    /* must be 64, or 0 in the indexer and in rows without RoPE */
    const float *scale;  /* plain fp8 only: one value in device memory; null means 1 */
} hipkv_cache;

/* Flags of the operations that write rows to a cache. */
enum {
    /* `reserved_slot` is set, and is skipped like padding. */
    HIPKV_WRITE_SKIP_RESERVED = 1 << 0,
    /* NaN becomes 0. An infinity keeps its sign, and becomes the largest value of the source's type
     * or the cache's, whichever is less; under a scale it saturates. */
    HIPKV_WRITE_SANITIZE = 1 << 1
};

/* How a writer makes the scale of a group of elements. With amax their largest finite magnitude,
 *
 *   scale = max(max(amax, least_amax) / divisor, least_scale)
 *
 * An e4m3 scale is then clamped to [2^-9, 448], and rounded to nearest even.
 * Zeros give vLLM's formula for the format. hipkv_kpool_set follows vLLM's pooling kernel: its
 * divisor 0 is 240 in FNUZ, and its scale is always a power of two. This struct never grows. */
typedef struct hipkv_scaling {
    float divisor;           /* from 2 to the type's largest value; 0 is that, or 224 in FNUZ */
    float least_amax;        /* up to 1; 0 is 1e-4 in V4, fp8 V41 and the indexer, else none */
    float least_scale;       /* up to 1; never less than FLT_MIN */
    int32_t is_power_of_two; /* 1 rounds the scale up to one, as e8m0 scales always are */
} hipkv_scaling;

#endif
