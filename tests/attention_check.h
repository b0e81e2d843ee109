/* What the attention tests share. */
#ifndef HK_TESTS_ATTENTION_CHECK_H
#define HK_TESTS_ATTENTION_CHECK_H

#include <math.h>

#include "check.h"
#include "harness/attention_samples.h"

#define FOR_EACH_VARIANT(name)                                                                     \
    for (const char *name = hipkv_sparse_mla_variant(0); name; name = next_variant(name))

static inline const char *next_variant(const char *name) {
    int index = 0;
    while (strcmp(hipkv_sparse_mla_variant(index), name) != 0)
        index++;
    return hipkv_sparse_mla_variant(index + 1);
}

static inline const char *variant_of(const hipkv_sparse_mla_args *args) {
    return args->variant ? args->variant : "the default variant";
}

#define ASSERT_ATTENDS(sample)                                                                     \
    do {                                                                                           \
        const hipkv_sparse_mla_args *tried = &(sample)->args;                                      \
        const char *problem = mirror_run_sparse_mla(tried, &(sample)->launch);                     \
        cr_assert_null(problem, "%s, %d splits, %d heads: %s", variant_of(tried), tried->splits,   \
                       (int)tried->out.shape[1], problem);                                         \
    } while (0)

/* A call with null data pointers. */
static inline void describe(attention_sample *sample, int64_t rows, int heads, int keys,
                            key_form form) {
    sample->cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 64,
                               .num_pages = 1 << 16, .nope_dim = 512, .rope_dim = 64);
    sample->keys = HIPKV_MAKE(hipkv_keys, .cache = &sample->cache,
                              .slots = hipkv_tensor_2d(NULL, HIPKV_INT32, rows, keys));
    if (form == KEYS_WITH_LENGTHS)
        sample->keys.lengths = hipkv_tensor_1d(NULL, HIPKV_INT32, rows);
    if (form == KEYS_RAGGED) {
        sample->keys.slots = hipkv_tensor_1d(NULL, HIPKV_INT32, rows * keys);
        sample->keys.indptr = hipkv_tensor_1d(NULL, HIPKV_INT32, rows ? rows + 1 : 0);
    }
    sample->args = HIPKV_MAKE(hipkv_sparse_mla_args, .keys = &sample->keys, .softmax_scale = 1,
                              .q = hipkv_tensor_3d(NULL, HIPKV_BF16, rows, heads, 576),
                              .out = hipkv_tensor_3d(NULL, HIPKV_BF16, rows, heads, VALUE_WIDTH));
}

static inline hipkv_plan plan_of(const hipkv_sparse_mla_args *args) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    if (hipkv_sparse_mla(args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)) != HIPKV_SUCCESS)
        cr_assert_fail("%s", hipkv_last_error());
    return plan;
}

/* A variant with no kernel for a call leaves it to another, which has its own turn. */
static inline bool has_own_kernel(const hipkv_sparse_mla_args *args) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    ASSERT_SUCCESS(hipkv_sparse_mla(args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    return plan.num_kernels == 0 || strcmp(plan.kernel, args->variant) == 0;
}

#define ASSERT_EVERY_VARIANT_ATTENDS(sample)                                                       \
    FOR_EACH_VARIANT (each_variant) {                                                              \
        (sample)->args.variant = each_variant;                                                     \
        if (has_own_kernel(&(sample)->args))                                                       \
            ASSERT_ATTENDS(sample);                                                                \
    }

/* In every variant. With 0 splits the planner chooses. It frees all mirrors. */
static inline void check_shape_in_splits(attention_shape shape, int splits) {
    attention_sample sample;
    make_attention_sample(&sample, shape);
    sample.args.splits = splits;
    ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    mirror_free_all();
}

#define MAKE_SAMPLE(name, ...)                                                                     \
    attention_sample name;                                                                         \
    make_attention_sample(&name, (attention_shape){__VA_ARGS__})

#define GENERATE_SAMPLE(name, ...)                                                                 \
    attention_sample name;                                                                         \
    generate_attention_sample(&name, (attention_shape){__VA_ARGS__})

/* Of a dense tensor. */
static inline size_t bytes_of(const hipkv_tensor *tensor) {
    return (size_t)(tensor->shape[0] * tensor->strides[0]) * hipkv_dtype_size(tensor->dtype);
}

/* For generated samples: spoils out and lse on the device, and runs the call. */
static inline void run_attention(const hipkv_sparse_mla_args *args, hipkv_launch *launch) {
    ASSERT_NONE(add_sparse_mla_workspace(args, launch));
    mirror_upload();
    HIP_MUST(hipMemsetAsync(args->out.data, 0xFF, bytes_of(&args->out), NULL));
    HIP_MUST(hipMemsetAsync(args->lse.data, 0xFF, bytes_of(&args->lse), NULL));
    ASSERT_SUCCESS(hipkv_sparse_mla(args, launch));
}

/* For generated samples: holds one row of a call that has run against the reference. */
static inline void assert_row_attended(const hipkv_sparse_mla_args *args, int64_t row) {
    attention_error error = {0};
    download_sparse_mla_inputs(args, row);
    measure_sparse_mla_row(args, NULL, row, &error);
    cr_assert(is_within_tolerance(args, &error),
              "%s, %d splits: row %lld of %lld is off by %g, and its lse by %g", variant_of(args),
              args->splits, (long long)row, (long long)args->out.shape[0], error.worst_head,
              error.worst_statistic);
}

static inline uint64_t add_to_digest(uint64_t digest, const void *device, size_t bytes) {
    const uint8_t *bits = mirror_download(device, bytes);
    for (size_t i = 0; i < bytes; i++)
        digest = (digest ^ bits[i]) * 0x100000001B3U;
    return digest;
}

/* A hash of what the device holds in a row of dense out and lse. */
static inline uint64_t row_digest(const hipkv_sparse_mla_args *args, int64_t row) {
    uint64_t digest = 0;
    FOR_EACH (hipkv_tensor, tensor, args->out, args->lse)
        digest = add_to_digest(digest, device_element(&tensor, row, 0, 0),
                               bytes_of(&tensor) / (size_t)tensor.shape[0]);
    return digest;
}

#endif
