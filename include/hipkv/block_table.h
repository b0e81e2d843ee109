/* Block tables, which give each request's token positions their slots. */
#ifndef HIPKV_BLOCK_TABLE_H
#define HIPKV_BLOCK_TABLE_H

#include "launch.h"
#include "tensor.h"

/*   slot(request, position) = pages[request, position / page_size] * slots_per_page
 *                             + position % page_size
 *
 * A negative request, position or page gives -1. So does a too large one, which is a fault.
 *
 * Context parallelism deals a request's tokens to the ranks in runs of `interleave`. A rank's table
 * holds only its own tokens, one after the other. Positions stay those of the whole sequence, and
 * one that another rank owns gives -1, with no fault.
 *
 * Where the table goes with a cache, page_size and slots_per_page are 0 or the cache's page size,
 * and the cache bounds the pages too. */
typedef struct hipkv_block_table {
    uint32_t struct_size;
    uint32_t flags;         /* none yet */
    hipkv_tensor pages;     /* [requests, columns], int32 or int64 */
    int32_t page_size;      /* required, unless the table goes with a cache */
    int32_t slots_per_page; /* more than page_size where layers share pages; 0 is page_size */
    int32_t num_pages;      /* the bound of a page; 0 admits all whose slots fit in int32 */
    int32_t world_size;     /* 0 is one rank */
    int32_t rank;
    int32_t interleave; /* 0 is 1 */
} hipkv_block_table;

/* Whole sequences, one after the other, in place of a gather's slots. Row indptr[r] + j has
 * slot(r, starts[r] + j). Rows outside every sequence are padding, and so is a sequence with a
 * negative start or first row. An indptr that ends past the last row is a fault there. */
typedef struct hipkv_sequences {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    const hipkv_block_table *table;
    hipkv_tensor indptr; /* [sequences + 1], ascending; int32 or int64 */
    hipkv_tensor starts; /* optional: [sequences or more], int32 or int64 */
} hipkv_sequences;

/* Each request's pages in ragged form, as FlashInfer and AITER take them:
 * pages[indptr[r] : indptr[r + 1]] are those that hold this rank's share of seq_lens[r] tokens. A
 * list is cut, with a fault, where it passes the table or the capacity; its last page is then full.
 * The rest of `pages` stays untouched. Every tensor is int32 or int64. */
typedef struct hipkv_list_pages_args {
    uint32_t struct_size;
    uint32_t flags;                 /* none yet */
    const hipkv_block_table *table; /* [requests or more, columns] */
    hipkv_tensor seq_lens;          /* [requests] */
    hipkv_tensor pages;             /* out: [capacity] */
    hipkv_tensor indptr;            /* out: [requests + 1] */
    hipkv_tensor last_page_lens;    /* optional out: [requests]; 0 for an empty list */
    const int32_t *live_count;
} hipkv_list_pages_args;

HIPKV_API hipkv_status hipkv_list_pages(const hipkv_list_pages_args *args,
                                        const hipkv_launch *launch);

/* The same table in smaller pages: out[r, c] = pages[r, c / factor] * factor + c % factor. A page
 * whose parts pass int32 is a fault. */
typedef struct hipkv_split_pages_args {
    uint32_t struct_size;
    uint32_t flags;     /* none yet */
    hipkv_tensor pages; /* [requests, columns], int32 or int64 */
    hipkv_tensor out;   /* [requests, columns * factor], int32 or int64 */
    int64_t factor;     /* required: small pages in a large one */
    const int32_t *live_count;
} hipkv_split_pages_args;

HIPKV_API hipkv_status hipkv_split_pages(const hipkv_split_pages_args *args,
                                         const hipkv_launch *launch);

/* A table for indirect loads of one head, from a cache of [pages, num_heads, page_size, dim] that
 * is viewed as [pages * num_heads * factor, page_size / factor, dim]. With j = 128 * l + p:
 *
 *   out[l, p, tile] = (pages[tile, j / factor] * num_heads + head) * factor + j % factor
 *
 * Tiles are padded to a multiple of 128. Those, and tiles that are not live, hold page 0, so that
 * a load through them is safe. A page whose entries pass int32 is a fault. */
typedef struct hipkv_block_table_transform_args {
    uint32_t struct_size;
    uint32_t flags;     /* none yet */
    hipkv_tensor pages; /* [tiles, pages in a tile], int32 or int64 */
    hipkv_tensor out;   /* [pages in a tile * factor / 128, 128, padded tiles], int32 */
    int32_t num_heads;  /* 0 is 1 */
    int32_t head;
    int64_t factor; /* 0 is the least that makes a tile a multiple of 128 entries */
    const int32_t *live_count;
} hipkv_block_table_transform_args;

HIPKV_API hipkv_status hipkv_block_table_transform(const hipkv_block_table_transform_args *args,
                                                   const hipkv_launch *launch);

#endif
