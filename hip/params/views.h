/* Checked arguments, as the host hands them to kernels. Strides and offsets are in bytes. */
#ifndef HK_PARAMS_VIEWS_H
#define HK_PARAMS_VIEWS_H

#include <hipkv/address.h>
#include <hipkv/launch.h>
#include <hipkv/tensor.h>

#include "runtime/kernel.h"

/* A tensor of up to three dimensions. An absent one is all zeros. */
typedef struct hk_view {
    char *data;
    int64_t strides[3];
    hipkv_dtype dtype;
    int32_t is_packed; /* the last dimension is dense, and starts on 16 bytes everywhere */
} hk_view;

typedef int32_t hk_scale_type;
enum {
    HK_SCALE_NONE,
    HK_SCALE_TENSOR, /* one fp32 for a whole plain cache */
    HK_SCALE_FP32,   /* from here on, each row has its own: one for each group of columns */
    HK_SCALE_E8M0,
    HK_SCALE_E4M3 /* OCP; its codes are e2m1, two to a byte */
};

/* The shuffled indexer format keeps together the same chunk of so many rows. */
enum { HK_SHUFFLED_ROWS = 16, HK_SHUFFLED_CHUNK_BYTES = 16 };

/* A row's own scale serves 16, 32, 64 or 128 columns. */
enum { HK_LOG2_MIN_GROUP_WIDTH = 4, HK_LOG2_MAX_GROUP_WIDTH = 7 };

/* A row of any format is `code_width` quantised elements, its codes, and then 16-bit elements. */
typedef struct hk_cache_view {
    char *data;
    hipkv_addressing rows;
    int32_t num_slots;
    int32_t is_aligned; /* rows start on 16 bytes, and their scales on 4 */
    int32_t width;
    int32_t code_width;
    hipkv_dtype code_dtype;
    hipkv_dtype dtype_16bit;
    int32_t offset_16bit; /* of the first 16-bit element in its row */
    hk_scale_type scale_type;
    int32_t log2_group_width; /* a plain row is one group */
    int16_t num_scales;       /* of a row's own, with the zeros that fill their last word */
    int16_t zero_bytes;       /* that a writer puts in place of 16-bit elements */
    char *scales;
    hipkv_addressing scale_rows;
} hk_cache_view;

/* DeepSeek-V4.1's rows are all codes, with a scale of one byte for each 16 or 32 of them. */
enum { HK_MICROSCALED_WIDTH = 512, HK_MICROSCALED_ROPE_WIDTH = 64 };

HIPKV_INLINE int hk_is_microscaled(const hk_cache_view *cache) {
    return cache->scale_type >= HK_SCALE_E8M0 && cache->code_width == cache->width;
}

/* The rows of a call, and where to report a bad one. */
typedef struct hk_rows {
    int64_t count;
    const int32_t *live_count;
    hipkv_fault *fault;
} hk_rows;

/* A fault holds the complement of (row, column) above its kind, so that the greatest word is the
 * lowest position and zero is none. */
enum { HK_FAULT_KIND_BITS = 8, HK_FAULT_COLUMN_BITS = 25 };

HIPKV_INLINE int hk_dtype_bytes(hipkv_dtype dtype) {
    switch (dtype) {
    case HIPKV_INT64: return 8;
    case HIPKV_FP32:
    case HIPKV_INT32: return 4;
    case HIPKV_BF16:
    case HIPKV_FP16: return 2;
    default: return 1;
    }
}

/* The largest finite value of a floating-point type. */
HIPKV_INLINE float hk_largest_value(hipkv_dtype dtype) {
    switch (dtype) {
    case HIPKV_FP8_E4M3: return 448;
    case HIPKV_FP8_E4M3_FNUZ: return 240;
    case HIPKV_FP8_E5M2: return 57344;
    case HIPKV_FP16: return 65504;
    case HIPKV_BF16: return 0x1.FEp127F;
    default: return 0x1.FFFFFEp127F;
    }
}

#endif
