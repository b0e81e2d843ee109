/* Seeded inputs for the indexer, in mirrors. Their elements are small whole numbers, so every order
 * of summing gives the same bits, and many scores tie. */
#ifndef HK_HARNESS_INDEXER_SAMPLES_H
#define HK_HARNESS_INDEXER_SAMPLES_H

#include "harness/samples.h"

/* With whole numbers from -most to most. Returns the tensor. */
hipkv_tensor fill_whole(hipkv_tensor tensor, int most);

/* Full of the sentinel. */
hipkv_cache new_indexer_cache(hipkv_format format, hipkv_dtype dtype, int32_t page_size,
                              int64_t num_pages);
void fill_indexer_key(const hipkv_cache *cache, int64_t slot);

/* Different pages for each request, out of requests * columns. */
hipkv_block_table new_shuffled_table(int32_t page_size, int64_t requests, int64_t columns);

/* The keys point into the sample, which must not move. Their ends are left to the caller. */
typedef struct indexer_sample {
    hipkv_cache cache, scale_cache;
    hipkv_block_table table;
    hipkv_indexer_keys keys;
    hipkv_tensor query, query_scales, weights;
} indexer_sample;

/* A type of uint8 is MXFP4. */
void make_queries(indexer_sample *sample, hipkv_dtype dtype, tensor_layout layout, int64_t rows,
                  int64_t heads);
void make_queries_of_width(indexer_sample *sample, hipkv_dtype dtype, tensor_layout layout,
                           int64_t rows, int64_t heads, int64_t width);
/* Of the queries' type. */
void make_paged_keys(indexer_sample *sample, hipkv_format format, int32_t page_size,
                     int64_t requests, int64_t keys_each);
void make_ragged_keys(indexer_sample *sample, tensor_layout layout, int64_t count);

/* One request's table for a million keys, all in one page. Rows see up to `most` of them. Row 0 is
 * padding, but so long that only 48 rows fit in a chunk of `select`. */
void make_keys_for_chunks(indexer_sample *sample, hipkv_format format, int64_t most);

hipkv_indexer_scores_args scores_args_for(const indexer_sample *sample, tensor_layout layout,
                                          int64_t width);
/* With `tokens` as its one output. */
hipkv_select_args select_args_for(const indexer_sample *sample, int32_t k, int64_t width);

/* Rows for these requests and positions, with rings of zeros. Each softmax weight is 0 or shared
 * equally, so the pooled keys are exact too. */
hipkv_kpool_set_args new_kpool_set(const hipkv_cache *cache, const hipkv_block_table *table,
                                   hipkv_dtype dtype, tensor_layout layout, hipkv_tensor requests,
                                   hipkv_tensor positions, int64_t pool_size, int64_t ring_size);

#endif
