/* The caches whose bytes are stored in 0.1.bin, in its order, and the values that they hold. This
 * describes bytes that exist, so it never changes, and it needs only the headers of 0.1. */
#ifndef HK_TESTS_RELEASES_CACHES_H
#define HK_TESTS_RELEASES_CACHES_H

#include <hipkv/hipkv.h>
#include <stdbool.h>

enum { STORED_HEADS = 2 };
typedef enum { NO_SCALES, ONE_SCALE, HEAD_SCALES, TOKEN_SCALES } stored_scales;

/* Every slot is written. A K/V cache's bytes are its keys, its values, and the scales of each. */
typedef struct stored_cache {
    hipkv_format format;
    hipkv_kv_layout layout; /* 0 unless it is a K/V cache */
    hipkv_dtype dtype;
    int32_t pages, page_size;
    int32_t dim, other_dim; /* nope and rope, or key and value */
    stored_scales scales;   /* that lie outside the pages */
    int32_t bytes;
} stored_cache;

static const stored_cache STORED_CACHES[] = {
    {HIPKV_FORMAT_PLAIN, 0, HIPKV_BF16, 2, 2, 512, 64, NO_SCALES, 4608},
    {HIPKV_FORMAT_PLAIN, 0, HIPKV_FP16, 2, 2, 448, 64, NO_SCALES, 4096},
    {HIPKV_FORMAT_PLAIN, 0, HIPKV_FP32, 2, 2, 24, 8, NO_SCALES, 512},
    {HIPKV_FORMAT_PLAIN, 0, HIPKV_FP8_E4M3, 2, 2, 512, 64, ONE_SCALE, 2304},
    {HIPKV_FORMAT_PLAIN, 0, HIPKV_FP8_E4M3_FNUZ, 2, 2, 512, 0, ONE_SCALE, 2048},
    {HIPKV_FORMAT_PLAIN, 0, HIPKV_FP8_E5M2, 2, 2, 448, 64, NO_SCALES, 2048},
    {HIPKV_FORMAT_DEEPSEEK_V32, 0, HIPKV_FP8_E4M3, 2, 2, 512, 64, NO_SCALES, 2624},
    {HIPKV_FORMAT_DEEPSEEK_V32, 0, HIPKV_FP8_E4M3_FNUZ, 2, 2, 512, 64, NO_SCALES, 2624},
    {HIPKV_FORMAT_DEEPSEEK_V4, 0, HIPKV_FP8_E4M3, 2, 2, 448, 64, NO_SCALES, 3456},
    {HIPKV_FORMAT_DEEPSEEK_V4, 0, HIPKV_FP8_E4M3_FNUZ, 2, 2, 448, 64, NO_SCALES, 3456},
    {HIPKV_FORMAT_INDEXER, 0, HIPKV_FP8_E4M3, 2, 2, 128, 0, NO_SCALES, 528},
    {HIPKV_FORMAT_INDEXER, 0, HIPKV_FP8_E4M3_FNUZ, 2, 2, 128, 0, NO_SCALES, 528},
    {HIPKV_FORMAT_INDEXER_SHUFFLED, 0, HIPKV_FP8_E4M3, 2, 16, 128, 0, NO_SCALES, 4224},
    {HIPKV_FORMAT_INDEXER_SHUFFLED, 0, HIPKV_FP8_E4M3_FNUZ, 1, 32, 128, 0, NO_SCALES, 4224},
    {0, HIPKV_KV_NHD, HIPKV_BF16, 2, 2, 16, 8, NO_SCALES, 384},
    {0, HIPKV_KV_NHD, HIPKV_FP8_E4M3, 2, 2, 16, 8, TOKEN_SCALES, 256},
    {0, HIPKV_KV_HND, HIPKV_FP16, 2, 2, 16, 8, NO_SCALES, 384},
    {0, HIPKV_KV_HND, HIPKV_FP8_E5M2, 2, 2, 16, 8, ONE_SCALE, 192},
    {0, HIPKV_KV_ROCM_PAGED, HIPKV_BF16, 2, 2, 16, 8, NO_SCALES, 384},
    {0, HIPKV_KV_ROCM_PAGED, HIPKV_FP8_E4M3_FNUZ, 2, 2, 32, 8, HEAD_SCALES, 320},
    {0, HIPKV_KV_SHUFFLED, HIPKV_FP16, 2, 16, 16, 8, NO_SCALES, 3072},
    {0, HIPKV_KV_SHUFFLED, HIPKV_FP8_E4M3_FNUZ, 1, 32, 32, 8, TOKEN_SCALES, 3072},
    {0, HIPKV_KV_COMBINED, HIPKV_BF16, 2, 2, 16, 16, NO_SCALES, 512},
    {0, HIPKV_KV_COMBINED, HIPKV_FP8_E4M3, 2, 2, 16, 16, HEAD_SCALES, 256},
};

/* The scales that the caller gives: the first alone, or one for each head. */
static const float STORED_SCALES[STORED_HEADS] = {0.375F, 1.5F};

static inline bool is_stored_indexer(const stored_cache *s) {
    return s->format == HIPKV_FORMAT_INDEXER || s->format == HIPKV_FORMAT_INDEXER_SHUFFLED;
}

/* Element `column` of a slot's row, or of one of its heads, where values count as heads 2 and 3.
 * Every format holds it exactly: it is an integer up to 7 times a unit that its group shares, and
 * each group has a 7, as 448 and 224 are 7 times a power of two. An indexer's key has one sign,
 * because RDNA 3 sums only such products exactly. */
static inline float stored_value(const stored_cache *s, int slot, int head, int column) {
    const bool is_v4 = s->format == HIPKV_FORMAT_DEEPSEEK_V4;
    const bool has_fp32_scale = s->scales != NO_SCALES || (s->format && !is_v4);
    const int group = column / (is_v4 ? 64 : 128);
    const float unit = (has_fp32_scale ? 3.0F : 1.0F) / (float)(2 << (slot + head + group) % 5);
    uint32_t hash = (uint32_t)((slot * 4 + head) * 1024 + column + 1) * 2654435761U;
    hash = (hash ^ hash >> 15) * 2246822519U >> 16;
    const bool is_negative = is_stored_indexer(s) ? slot % 2 != 0 : hash % 2 != 0;
    const uint32_t integer = column % 64 == slot % 8 ? 7 : 1 + hash / 2 % 7;
    return (is_negative ? -unit : unit) * (float)integer;
}

/* `data` has the cache's bytes, and `scales` STORED_SCALES. Both are on the device. */
static inline hipkv_cache stored_row_cache(const stored_cache *s, void *data, const float *scales) {
    return HIPKV_MAKE(hipkv_cache, .format = s->format, .data = data, .dtype = s->dtype,
                      .page_size = s->page_size, .num_pages = s->pages, .nope_dim = s->dim,
                      .rope_dim = s->other_dim, .scale = s->scales ? scales : NULL);
}

static inline hipkv_kv_cache stored_kv_cache(const stored_cache *s, char *data, float *scales) {
    const size_t heads = (size_t)s->pages * (size_t)s->page_size * STORED_HEADS;
    char *values = data + heads * (size_t)s->dim * hipkv_dtype_size(s->dtype);
    char *end = values + heads * (size_t)s->other_dim * hipkv_dtype_size(s->dtype);
    hipkv_kv_cache cache =
        HIPKV_MAKE(hipkv_kv_cache, .layout = s->layout, .keys = data,
                   .values = s->layout == HIPKV_KV_COMBINED ? NULL : values, .dtype = s->dtype,
                   .page_size = s->page_size, .num_pages = s->pages, .num_heads = STORED_HEADS,
                   .key_dim = s->dim, .value_dim = s->other_dim);
    if (s->scales == TOKEN_SCALES) {
        cache.key_scales = hipkv_tensor_3d(end, HIPKV_FP32, s->pages, STORED_HEADS, s->page_size);
        cache.value_scales = cache.key_scales;
        cache.value_scales.data = end + heads * sizeof(float);
    } else if (s->scales) {
        cache.key_scales = cache.value_scales =
            hipkv_tensor_1d(scales, HIPKV_FP32, s->scales == ONE_SCALE ? 1 : STORED_HEADS);
    }
    return cache;
}

#endif
