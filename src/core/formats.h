/* The definitions of the cache formats. */
#ifndef HK_CORE_FORMATS_H
#define HK_CORE_FORMATS_H

#include <hipkv/cache.h>

#include "core/tensor.h"

/* What vLLM's writers of e8m0 rows and of indexer keys put under a group's largest magnitude. */
#define HK_VLLM_LEAST_AMAX 1e-4F

typedef enum hk_scale_place {
    HK_SCALES_AFTER_CODES, /* in their row */
    HK_SCALES_AFTER_ROWS,  /* at the end of their page */
    HK_SCALES_APART        /* in a cache of their own */
} hk_scale_place;

/* A row is `code_width` codes, and then the rest of its elements in bf16. The plain format has only
 * a name and a family, since each cache chooses its own type and widths. */
typedef struct hk_format {
    const char *name;
    hipkv_format_family family;
    int32_t nope_dim, rope_dim;
    int32_t code_width, code_bits;
    uint32_t code_types; /* the set that a cache chooses from */
    hk_scale_type scale_type;
    int32_t group_width; /* the codes that share a scale */
    hk_scale_place scale_place;
    int32_t zero_bytes;    /* at the end of a row */
    float least_amax;      /* the default of hipkv_scaling */
    int32_t page_multiple; /* if set, the default page stride is rounded up to so many bytes */
    int32_t shuffled_rows; /* if set, a page is made of tiles of so many rows */
} hk_format;

/* A family of 0 allows any. After a failure this gives the plain format. */
const hk_format *hk_check_format(hk_call *call, const char *name, hipkv_format format,
                                 hipkv_format_family family, int32_t page_size);

static inline bool hk_has_own_scales(const hk_format *format) {
    return format->scale_type != HK_SCALE_NONE;
}

static inline bool hk_has_mxfp4(const hk_format *format) {
    return format->family == HIPKV_FAMILY_INDEXER && format->scale_type == HK_SCALE_E8M0;
}

/* Whether a page's layout leaves no room for padding between its rows. */
bool hk_has_dense_rows(const hk_format *format);

/* Where the parts of a row lie, in bytes. For the plain format they are all zeros. */
typedef struct hk_row_layout {
    int32_t code_bytes;
    int32_t offset_16bit;
    int32_t row_bytes;        /* without the next */
    int32_t page_scale_bytes; /* what each row has at the end of its page */
    int32_t num_scales;       /* with the zeros that fill their last word */
} hk_row_layout;
hk_row_layout hk_row_layout_of(const hk_format *format);

/* The default stride of pages whose rows are `row_stride` bytes apart. */
int64_t hk_default_page_stride(const hk_format *format, int64_t page_size, int64_t row_stride);

#endif
