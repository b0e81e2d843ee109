/* Attention in fp64, and a device's result held against it. Attention is not exact, so unlike the
 * other references this one works a row at a time, and leaves the output mirrors alone. */
#ifndef HK_REFERENCE_SPARSE_MLA_H
#define HK_REFERENCE_SPARSE_MLA_H

#include "reference/cache.h"

enum { VALUE_WIDTH = 512, NARROW_VALUE_WIDTH = 256 };

static inline int value_width_of(const hipkv_cache *cache) {
    return cache->nope_dim == NARROW_VALUE_WIDTH ? NARROW_VALUE_WIDTH : VALUE_WIDTH;
}

/* The L2 error of a head must stay under this share of the result's norm. */
#define ATTENTION_TOLERANCE 5e-3
/* The same for lse and max_logit, as a share of max(1, the result's size). */
#define STATISTIC_TOLERANCE 1e-4
/* Of all three, in a call that allows fp8 products. */
#define FP8_PRODUCTS_TOLERANCE 2e-2

typedef struct head_result {
    double out[VALUE_WIDTH];
    double lse, max_logit;
} head_result;

/* Fills results[heads] from the mirrors of the inputs, and notes the row's faults. A key is its
 * codes times their scales, and nothing is rounded. */
void reference_sparse_mla_row(const hipkv_sparse_mla_args *args, const hipkv_launch *launch,
                              int64_t row, head_result *results);

/* For inputs that were made on the device: brings all that a row reads to the mirrors. */
void download_sparse_mla_inputs(const hipkv_sparse_mla_args *args, int64_t row);

/* Sums over the rows that were measured. A NaN on one side only counts as infinite. */
typedef struct attention_error {
    double squared_error, squared_norm;
    double worst_head;
    double worst_statistic;
} attention_error;

/* Brings a row's outputs to their mirrors, and adds their error against the reference. */
void measure_sparse_mla_row(const hipkv_sparse_mla_args *args, const hipkv_launch *launch,
                            int64_t row, attention_error *error);

bool is_within_tolerance(const hipkv_sparse_mla_args *args, const attention_error *error);

/* Measures every row of a call that has run. Null if all are within tolerance and no other byte
 * has changed, else what is wrong. */
const char *sparse_mla_difference(const hipkv_sparse_mla_args *args, const hipkv_launch *launch);

/* Gives the launch a workspace full of NaN, unless it has one that is large enough. */
void add_spoilt_workspace(size_t bytes, hipkv_launch *launch);
/* The outputs start as NaN, so that an earlier run cannot pass for the next. */
void upload_with_spoilt_outputs(const hipkv_sparse_mla_args *args);

/* Plans the call, and adds its workspace. Null, or why the call is refused. */
const char *add_sparse_mla_workspace(const hipkv_sparse_mla_args *args, hipkv_launch *launch);

/* MIRROR_RUN for attention, which does both of those. */
const char *mirror_run_sparse_mla(const hipkv_sparse_mla_args *args, hipkv_launch *launch);

#endif
