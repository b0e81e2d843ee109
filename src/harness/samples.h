/* Seeded inputs, in mirror buffers. Call mirror_upload before the device reads them. */
#ifndef HK_HARNESS_SAMPLES_H
#define HK_HARNESS_SAMPLES_H

#include "reference/cache.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

/* Each thread has its own sequence, which starts from seed 0. */
void random_seed(uint64_t seed);
uint64_t random_bits(void);
int64_t random_below(int64_t bound);
double random_normal(void);
void random_bytes(void *host, size_t bytes);
/* `count` different numbers below `bound`, in random order. */
void random_distinct(int64_t *numbers, int64_t count, int64_t bound);

typedef enum {
    LAYOUT_DENSE,
    LAYOUT_PADDED,     /* gaps between rows, all still on 16 bytes */
    LAYOUT_MISALIGNED, /* starts one element in, with odd gaps */
    LAYOUT_STRIDED,    /* every other element of the last dimension */
    LAYOUT_COUNT
} tensor_layout;

/* A tensor of one to three dimensions, full of the sentinel. */
#define NEW_TENSOR(dtype, layout, ...)                                                             \
    new_tensor(dtype, layout, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
hipkv_tensor new_tensor(hipkv_dtype dtype, tensor_layout layout, int rank, const int64_t *shape);

/* Gives a dense tensor unwatched memory, which holds garbage, and returns it. */
hipkv_tensor allocate_unwatched(hipkv_tensor tensor);

/* A dense one-dimensional tensor of these integers. */
#define NEW_INDICES(dtype, ...)                                                                    \
    new_indices(dtype, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
hipkv_tensor new_indices(hipkv_dtype dtype, int64_t count, const int64_t *values);

/* Each returns the tensor that it has filled. */
hipkv_tensor fill_bits(hipkv_tensor tensor); /* any bits, NaN among them */
hipkv_tensor fill_normal(hipkv_tensor tensor, double deviation);
hipkv_tensor fill_value(hipkv_tensor tensor, double value);
hipkv_tensor fill_distinct(hipkv_tensor indices, int64_t bound); /* within each row */

int32_t *new_count(int32_t count);
float *new_scale(float scale);
hipkv_fault *new_fault(void);

/* A launch with a fault record, and a workspace full of garbage that is just as large as the plan
 * of the operation asks. */
#define NEW_LAUNCH(operation, args)                                                                \
    __extension__({                                                                                \
        hipkv_plan planned = HIPKV_INIT(hipkv_plan);                                               \
        hipkv_##operation(args, &HIPKV_MAKE(hipkv_launch, .plan = &planned));                      \
        new_launch(planned.workspace_bytes);                                                       \
    })
hipkv_launch new_launch(size_t workspace_bytes);

/* With the format's widths, or 512 + 64, and no memory. V4.1's fp4 formats ignore `dtype`. */
hipkv_cache describe_cache(hipkv_format format, hipkv_dtype dtype, int32_t page_size,
                           int64_t num_pages);

/* Gives the cache memory, full of the sentinel, `misalignment` elements into its buffer. */
void allocate_cache(hipkv_cache *cache, int misalignment);

/* For a cache in an unwatched pool: watches a row, its scales, and the bytes on both sides. Watch
 * all rows before filling any. */
void watch_cache_row(const hipkv_cache *cache, int64_t slot);

#endif
