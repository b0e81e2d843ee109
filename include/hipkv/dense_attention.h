/* Dense MLA attention: a request's queries attend to its tokens, through a block table. */
#ifndef HIPKV_DENSE_ATTENTION_H
#define HIPKV_DENSE_ATTENTION_H

#include "attention.h"
#include "block_table.h"

enum {
    /* A row's bits depend only on its query and its keys. Each query then reads the cache anew. */
    HIPKV_DENSE_MLA_BATCH_INVARIANT = HIPKV_SPARSE_MLA_BATCH_INVARIANT,
    HIPKV_DENSE_MLA_POSITIVE_EMPTY_LSE = HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE,
    HIPKV_DENSE_MLA_FP8_PRODUCTS = HIPKV_SPARSE_MLA_FP8_PRODUCTS,
    /* Every query of a request sees what its last one does. */
    HIPKV_DENSE_MLA_NON_CAUSAL = 1 << 8
};

/* A request has L tokens in the cache, of which the last Q are this step's queries. Query j sees
 * the positions below n = L - Q + j + 1, and with a window only the last `window` of those. The
 * result is that of hipkv_sparse_mla for their slots, and the fields that both have mean the same.
 *
 * A request's queries read the cache together. A cache row that none of them sees has no effect,
 * even if it holds NaN. Under context parallelism, lengths and the window count the positions of
 * the whole sequence, and a call attends to this rank's share of them.
 *
 * A negative page is padding. A length that passes the request's pages is cut, with a fault. The
 * row of a fault is the request. Every index tensor is int32 or int64. The call needs a workspace.
 */
typedef struct hipkv_dense_mla_args {
    uint32_t struct_size;
    uint32_t flags; /* HIPKV_DENSE_MLA_* */
    hipkv_tensor q; /* [rows, heads, width]; a request's rows are consecutive */
    hipkv_tensor q_rope;
    const float *q_scale;
    const hipkv_cache *cache;
    const hipkv_block_table *table; /* [requests or more, columns] */
    hipkv_tensor seq_lens;          /* [requests]: L */
    /* Optional: [requests + 1], ascending from 0. Rows past its end have no keys. Without it, all
     * requests have equally many rows. */
    hipkv_tensor query_indptr;
    /* Optional: [requests + 1]. The table then has one row, as hipkv_list_pages writes it. */
    hipkv_tensor page_indptr;
    hipkv_tensor last_page_lens; /* with page_indptr, in place of seq_lens: [requests] */
    int64_t window;              /* 0 is none */
    hipkv_tensor sinks;
    hipkv_tensor out;
    hipkv_tensor lse;
    hipkv_tensor max_logit;
    float softmax_scale;
    int32_t splits;
    const char *variant;
    const int32_t *live_count; /* of requests; the rows of the others have no keys */
} hipkv_dense_mla_args;

HIPKV_API hipkv_status hipkv_dense_mla(const hipkv_dense_mla_args *args,
                                       const hipkv_launch *launch);

#endif
