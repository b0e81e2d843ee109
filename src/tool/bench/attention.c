#include "tool/bench/attention.h"

#include <math.h>
#include <string.h>

enum { MAX_HEADS = 256 };

struct attention_checks {
    hipkv_tensor out;
    int count;
    int64_t rows[ATTENTION_SAMPLES];
    head_result heads[ATTENTION_SAMPLES][MAX_HEADS];
};

hipkv_cache bench_attention_cache(bench_case *bench, int64_t rows) {
    hipkv_cache cache = bench_describe_cache(bench->values[0], rows);
    if (bench->has_fp8_products &&
        (cache.format != HIPKV_FORMAT_PLAIN || hipkv_dtype_size(cache.dtype) != 1))
        bench_fail(bench, "fp8 products need a plain fp8 cache");
    if (bench->has_fp8_products)
        cache.dtype = current_device().fp8_dtype;
    bench_fill_cache(bench, &cache);
    if (bench->has_fp8_products)
        cache.scale = NULL;
    return cache;
}

hipkv_sparse_mla_args bench_queries(bench_case *bench, const hipkv_cache *cache, int64_t rows,
                                    int64_t heads) {
    if (heads > MAX_HEADS)
        bench_fail(bench, "it may have at most %d heads", MAX_HEADS);
    const hipkv_dtype dtype = cache->dtype == HIPKV_FP16 ? HIPKV_FP16 : HIPKV_BF16;
    const int width = cache->nope_dim + cache->rope_dim;
    const hipkv_dtype q_dtype = bench->has_fp8_products ? cache->dtype : dtype;
    return HIPKV_MAKE(hipkv_sparse_mla_args,
                      .flags =
                          (bench->options->batch_invariant ? HIPKV_SPARSE_MLA_BATCH_INVARIANT : 0) |
                          (bench->has_fp8_products ? HIPKV_SPARSE_MLA_FP8_PRODUCTS : 0),
                      .q = generate_normal(BENCH_TENSOR(bench, q_dtype, rows, heads, width), 0, 1),
                      .out = BENCH_TENSOR(bench, dtype, rows, heads, value_width_of(cache)),
                      .softmax_scale = 1 / sqrtf((float)width));
}

attention_checks *bench_new_checks(bench_case *bench, hipkv_tensor out) {
    attention_checks *checks = mirror_host(bench_alloc(bench, sizeof *checks));
    checks->out = out;
    checks->count = 0;
    return checks;
}

void bench_add_check(attention_checks *checks, int64_t row, const hipkv_sparse_mla_args *listed,
                     int64_t listed_row) {
    download_sparse_mla_inputs(listed, listed_row);
    checks->rows[checks->count] = row;
    reference_sparse_mla_row(listed, NULL, listed_row, checks->heads[checks->count++]);
}

void bench_measure_attention(bench_case *bench, const attention_job *job,
                             attention_setting setting) {
    const attention_checks *checks = job->checks;
    const hipkv_tensor *out = &checks->out;
    const size_t row_bytes = (size_t)out->strides[0] * hipkv_dtype_size(out->dtype);
    for (int i = 0; i < checks->count; i++) /* so that no variant passes on another's results */
        HIP_MUST(hipMemsetAsync(device_element(out, checks->rows[i], 0, 0), 0xFF, row_bytes, NULL));
    bench->result = (bench_result){.floor_us = bench->result.floor_us};
    BENCH_TIME(bench, job->call(bench, job->workload, setting));
    for (int i = 0; i < checks->count; i++) {
        bench_download(bench_rows(*out, checks->rows[i], 1));
        for (int head = 0; head < out->shape[1]; head++)
            for (int d = 0; d < out->shape[2]; d++)
                bench_compare_value(bench, get_value(out, checks->rows[i], head, d),
                                    checks->heads[i][head].out[d]);
    }
}

static void time_variant(bench_case *bench, const attention_job *job, const char *variant) {
    bench_measure_attention(bench, job, (attention_setting){variant, bench->options->splits});
    bench_report(bench);
}

void bench_time_attention(bench_case *bench, const attention_job *job) {
    if (bench->options->take_attention) {
        bench->is_reported = true;
        bench->options->take_attention(bench, job);
        return;
    }
    if (!bench->options->sweep) {
        time_variant(bench, job, bench->options->variant);
        return;
    }
    /* The plain variant is a fallback, and would take most of the time. */
    for (int i = 0; hipkv_sparse_mla_variant(i); i++)
        if (strcmp(hipkv_sparse_mla_variant(i), "sparse_mla_plain") != 0)
            time_variant(bench, job, hipkv_sparse_mla_variant(i));
}
