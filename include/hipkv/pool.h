/* Copying and zeroing pages or rows of all layers at once, on the device or to and from the host.
 * Bytes move as they are, so any format works. */
#ifndef HIPKV_POOL_H
#define HIPKV_POOL_H

#include "cache.h"
#include "launch.h"

/* The caches of several layers that have one geometry, in device memory or pinned host memory.
 * Row r of page p of layer l starts at this byte, and is slot p * page_size + r:
 *
 *   (layers ? layers[l] : data + l * layer_stride) + p * page_stride + r * row_stride
 *
 * Zero strides give a dense layer-first pool. In a dense page-first one, layer_stride is a page's
 * bytes, and page_stride is num_layers times that.
 *
 * The DeepSeek-V4, split and indexer formats keep a row's scales apart from it. Name such a
 * `format`, and hipkv_copy_rows moves both. Its row_bytes counts the scales: 584, 528 or 288, or an
 * indexer key's width plus 4, or 68 in MXFP4. MXFP4's codes and scales in two buffers are two
 * pools, of 64 and 4.
 */
typedef struct hipkv_pool {
    uint32_t struct_size;
    uint32_t flags;       /* none yet */
    void *data;           /* layer 0; null if `layers` is set */
    void *const *layers;  /* or each layer's address, in a host array that the call reads at once */
    int32_t num_layers;   /* 0 is 1 */
    int32_t page_size;    /* rows in a page; 0 is 1, which suits pages that are not made of rows */
    int64_t num_pages;    /* in each layer */
    int64_t row_bytes;    /* required */
    int64_t page_stride;  /* in bytes; 0 is page_size * row_stride, padded in V4 as in a cache */
    int64_t layer_stride; /* in bytes; 0 is num_pages * page_stride; unset with `layers` */
    hipkv_format format;  /* of each layer */
    int32_t row_stride;   /* in bytes; 0 is row_bytes. Only hipkv_copy_rows takes any other. */
} hipkv_pool;

enum {
    /* Every pair reads what its source held before the call, even if another pair writes there.
     * This compacts accepted drafts, shifts or permutes within one pool. The call then needs a
     * workspace, which holds all that it moves. */
    HIPKV_COPY_OVERLAPPING = 1 << 0
};

/* destination[layer, destination_pages[i]] = source[layer, source_pages[i]], in every layer. The
 * pools may be the same one. They have as many layers, and as many bytes in a page.
 *
 * A pair with a padding page is skipped. A fault's column is 0 for a source, 1 for a destination.
 * Pairs move in no order: no page may be written twice, and only with HIPKV_COPY_OVERLAPPING may
 * one be written and read by different pairs. */
typedef struct hipkv_copy_pages_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_COPY_* */
    const hipkv_pool *source;
    const hipkv_pool *destination;
    hipkv_tensor source_pages;      /* [pairs], int32 or int64 */
    hipkv_tensor destination_pages; /* likewise */
    const int32_t *live_count;      /* of pairs */
} hipkv_copy_pages_args;

HIPKV_API hipkv_status hipkv_copy_pages(const hipkv_copy_pages_args *args,
                                        const hipkv_launch *launch);

/* As hipkv_copy_pages, for single rows. The pools have the same row_bytes, and any page sizes.
 * If one has a format that keeps scales apart, the other has it too; but the indexer's flat and
 * shuffled formats of one type can be paired. */
typedef struct hipkv_copy_rows_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_COPY_* */
    const hipkv_pool *source;
    const hipkv_pool *destination;
    hipkv_tensor source_slots;      /* [pairs], int32 or int64 */
    hipkv_tensor destination_slots; /* likewise */
    const int32_t *live_count;      /* of pairs */
} hipkv_copy_rows_args;

HIPKV_API hipkv_status hipkv_copy_rows(const hipkv_copy_rows_args *args,
                                       const hipkv_launch *launch);

/* pool[layer, pages[i]] = 0, in every layer. Bytes between pages stay as they are. */
typedef struct hipkv_zero_pages_args {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    const hipkv_pool *pool;
    hipkv_tensor pages;        /* [count], int32 or int64 */
    const int32_t *live_count; /* of `pages` */
} hipkv_zero_pages_args;

HIPKV_API hipkv_status hipkv_zero_pages(const hipkv_zero_pages_args *args,
                                        const hipkv_launch *launch);

#endif
