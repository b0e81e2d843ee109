/* MXFP4 rows, from their documented layouts. */
#ifndef HK_REFERENCE_MXFP4_H
#define HK_REFERENCE_MXFP4_H

#include <hipkv/cache.h>

#include "reference/cache.h"

enum { MXFP4_WIDTH = 128, MXFP4_CODES = 64, MXFP4_SCALES = 4, MXFP4_BYTES = 68 };

static inline bool is_mxfp4(hipkv_format format) {
    return format >= HIPKV_FORMAT_INDEXER_MXFP4 && format <= HIPKV_FORMAT_INDEXER_MXFP4_SCALES;
}

/* Where byte i of row t lies in its page. A row's scales count as its last bytes. */
int64_t mxfp4_offset(hipkv_format format, int64_t page_size, int64_t t, int64_t i);

/* The mirrors of a row's bytes. */
typedef struct mxfp4_row {
    uint8_t *bytes[MXFP4_BYTES];
} mxfp4_row;

mxfp4_row mxfp4_in_cache(const hipkv_cache *cache, const hipkv_cache *scale_cache, int64_t slot);
/* `head` counts only in tensors of three dimensions. */
mxfp4_row mxfp4_in_tensors(const hipkv_tensor *codes, const hipkv_tensor *scales, int64_t row,
                           int64_t head);

void read_mxfp4(const mxfp4_row *row, double *values);
void write_mxfp4(const mxfp4_row *row, const float *values, hipkv_scaling scaling);

#endif
