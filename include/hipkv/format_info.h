/* The geometry of the cache formats, for code that allocates caches. */
#ifndef HIPKV_FORMAT_INFO_H
#define HIPKV_FORMAT_INFO_H

#include "cache.h"
#include "status.h"

/* The plain format has 0 for its widths and bytes, since each cache chooses its own. */
typedef struct hipkv_format_info {
    uint32_t struct_size;
    hipkv_format_family family;
    const char *name; /* static, such as "deepseek_v32" */
    int32_t nope_dim;
    int32_t rope_dim;
    int32_t row_bytes;          /* all that a row takes of its page, with its scales */
    int32_t scale_bytes_apart;  /* the part of those that lies after the page's rows */
    int32_t page_size_multiple; /* a page's rows must be a multiple of this */
    int32_t page_alignment;     /* the default page stride is a multiple of so many bytes */
    int64_t page_bytes;         /* the default page stride */
} hipkv_format_info;

/* Describes a format with pages of `page_size` rows; with 0, page_bytes is 0. The caller sets
 * info->struct_size. It needs no device. Formats count from 0, and one past the last is
 * HIPKV_ERROR_UNSUPPORTED. */
HIPKV_API hipkv_status hipkv_get_format_info(hipkv_format format, int32_t page_size,
                                             hipkv_format_info *info);

#endif
