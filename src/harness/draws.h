/* Seeded choices for property tests. */
#ifndef HK_HARNESS_DRAWS_H
#define HK_HARNESS_DRAWS_H

#include "harness/samples.h"

#define ONE_OF(...) ((int64_t[]){__VA_ARGS__}[random_below(COUNT_OF(((int64_t[]){__VA_ARGS__})))])

bool one_in(int64_t cases);

/* Mostly small, and now and then past a block's threads or a round of its loop. */
int64_t any_size(int64_t most);

/* In any layout, some with their rows in reverse. Vectors and matrices hold indices. */
hipkv_tensor any_tensor(hipkv_dtype dtype, int rank, const int64_t *shape);
hipkv_tensor any_vector(int64_t length);
hipkv_tensor any_matrix(int64_t rows, int64_t columns);

/* The tensor, or now and then none. */
hipkv_tensor optional(hipkv_tensor tensor);

const int32_t *any_live_count(int64_t rows);

/* An index that is padding or past the bound, unless 32 bits cut it short. */
int64_t garbage(int64_t bound);

#endif
