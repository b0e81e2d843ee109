/* Block tables, which give each request's token positions their slots. */
#ifndef HIPKV_BLOCK_TABLE_H
#define HIPKV_BLOCK_TABLE_H

#include "launch.h"
#include "tensor.h"

/*   slot(request, position) = pages[request, position / page_size] * slots_per_page
 *                             + position % page_size
 *
 * A negative request, position or page gives -1. So does one past its bound, which is a fault.
 *
 * Context parallelism deals a request's tokens to the ranks in runs of `interleave`. A rank's table
 * holds only its own tokens, one after the other. Positions stay those of the whole sequence, and
 * one that another rank owns gives -1, with no fault. */
typedef struct hipkv_block_table {
    uint32_t struct_size;
    uint32_t flags;         /* none yet */
    hipkv_tensor pages;     /* [requests, columns], int32 or int64 */
    int32_t page_size;      /* required, unless the operation has a cache that gives it */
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

#endif
