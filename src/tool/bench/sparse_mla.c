/* Sparse MLA attention with sinks.
 *
 *   prefill: 4,096 queries, each with k distinct rows out of the same 32,768. Calls repeat.
 *   decode:  b queries, each with k distinct rows from its own run of 32,768. Calls differ.
 *            DeepSeek-V4 adds a window of consecutive rows from a second cache.
 *   mixed:   decode with lengths from 1 to 2k - 1, and the same total of keys. */
#include <math.h>
#include <string.h>

#include "harness/attention_samples.h"
#include "tool/bench/bench.h"

enum { MAX_HEADS = 128, SAMPLES = 3, PREFILL_ROWS = 4096, RUN_ROWS = 32768, WINDOW_KEYS = 128 };

typedef enum { PREFILL, DECODE, MIXED } workload_kind;

typedef struct workload {
    hipkv_cache cache, window_cache;
    attention_slice all; /* the rows of every call, one after another */
    int64_t rows, keys;  /* in a call, and the mean in a row */
    int step;            /* 0 if every call has the same inputs, else 1 */
} workload;

typedef struct sample {
    int64_t row;
    head_result heads[MAX_HEADS];
} sample;

/* Pairs of lengths that add up to 2 * mean, shuffled within each call. */
static hipkv_tensor mixed_lengths(bench_case *bench, int64_t rows, int64_t mean) {
    const hipkv_tensor lengths = BENCH_TENSOR(bench, HIPKV_INT32, bench->calls * rows);
    for (int64_t first = 0; first < lengths.shape[0]; first += rows)
        for (int64_t i = 0, length = 0; i < rows; i++) {
            length = i % 2           ? 2 * mean - length
                     : i + 1 == rows ? mean
                                     : 1 + random_below(2 * mean - 1);
            const int64_t other = first + random_below(i + 1);
            set_index(&lengths, first + i, 0, get_index(&lengths, other, 0));
            set_index(&lengths, other, 0, length);
        }
    return bench_upload(lengths);
}

static hipkv_tensor window_slots(bench_case *bench, int64_t rows, int64_t run_rows,
                                 int64_t pool_rows) {
    const hipkv_tensor slots = BENCH_TENSOR(bench, HIPKV_INT32, rows, WINDOW_KEYS);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t first = row * run_rows % pool_rows + random_below(run_rows - WINDOW_KEYS);
        for (int i = 0; i < WINDOW_KEYS; i++)
            set_index(&slots, row, i, first + i);
    }
    return bench_upload(slots);
}

static void make_workload(bench_case *bench, workload *w, workload_kind kind, int64_t rows,
                          int64_t keys) {
    const int64_t heads = bench->values[1], width = kind == MIXED ? 2 * keys : keys;
    if (heads > MAX_HEADS || width > RUN_ROWS)
        bench_fail(bench, "it may have at most %d heads, and %d keys a row", MAX_HEADS, RUN_ROWS);
    /* Filling the cache would take a CPU longer than any case. */
    int64_t run_rows = has_small_sizes() ? 2 * WINDOW_KEYS : RUN_ROWS;
    while (run_rows < width)
        run_rows *= 2;
    const int64_t pool_rows =
        kind == PREFILL || run_rows > bench_pool_rows() ? run_rows : bench_pool_rows();
    *w = (workload){.cache = bench_describe_cache(bench->values[0], pool_rows),
                    .rows = rows,
                    .keys = keys,
                    .step = kind != PREFILL};
    const bool has_window = kind != PREFILL && w->cache.format == HIPKV_FORMAT_DEEPSEEK_V4;
    const int calls = bench_choose_calls(bench, rows * (keys + (has_window ? WINDOW_KEYS : 0)) *
                                                    (int64_t)cache_row_bytes(&w->cache));
    const int64_t total = w->step ? calls * rows : rows;

    bench_fill_cache(bench, &w->cache);
    w->all.keys = HIPKV_MAKE(hipkv_keys, .cache = &w->cache);
    w->all.keys.slots = generate_distinct(BENCH_TENSOR(bench, HIPKV_INT32, total, width), run_rows,
                                          pool_rows / run_rows);
    if (kind == MIXED)
        w->all.keys.lengths = mixed_lengths(bench, rows, keys);
    if (has_window) {
        w->window_cache = w->cache;
        bench_fill_cache(bench, &w->window_cache);
        w->all.extra_keys = HIPKV_MAKE(hipkv_keys, .cache = &w->window_cache,
                                       .slots = window_slots(bench, total, run_rows, pool_rows));
    }

    const hipkv_dtype dtype = w->cache.dtype == HIPKV_FP16 ? HIPKV_FP16 : HIPKV_BF16;
    const int q_width = w->cache.nope_dim + w->cache.rope_dim;
    hipkv_sparse_mla_args *args = &w->all.args;
    *args =
        HIPKV_MAKE(hipkv_sparse_mla_args,
                   .flags = bench->options->batch_invariant ? HIPKV_SPARSE_MLA_BATCH_INVARIANT : 0,
                   .keys = &w->all.keys, .extra_keys = has_window ? &w->all.extra_keys : NULL,
                   .softmax_scale = 1 / sqrtf((float)q_width), .splits = bench->options->splits);
    args->q = generate_normal(BENCH_TENSOR(bench, dtype, total, heads, q_width), 0, 1);
    args->sinks = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, heads), 0, 1);
    args->out = BENCH_TENSOR(bench, dtype, total, heads, VALUE_WIDTH);
}

static const hipkv_sparse_mla_args *args_of_call(const workload *w, int call,
                                                 attention_slice *part) {
    return slice_attention(part, &w->all.args, w->rows * call * w->step, w->rows);
}

static void time_floor(bench_case *bench, const workload *w) {
    hipkv_keys keys[BENCH_MAX_CALLS], windows[BENCH_MAX_CALLS];
    for (int call = 0; call < bench->calls; call++) {
        attention_slice part = {0};
        args_of_call(w, call, &part);
        keys[call] = part.keys;
        keys[call].slots.shape[1] = w->keys; /* as many rows as mixed lengths name */
        windows[call] = part.extra_keys;
    }
    bench_gather_floor(bench, keys, w->all.args.extra_keys ? windows : NULL, 1);
}

static void time_variant(bench_case *bench, workload *w, const char *variant, const sample *samples,
                         int num_samples) {
    const hipkv_tensor *out = &w->all.args.out;
    const size_t row_bytes = (size_t)out->strides[0] * hipkv_dtype_size(out->dtype);
    for (int i = 0; i < num_samples; i++) /* so that no variant passes on another's results */
        HIP_MUST(hipMemsetAsync(device_element(out, samples[i].row, 0, 0), 0xFF, row_bytes, NULL));
    w->all.args.variant = variant;
    bench->result = (bench_result){.floor_us = bench->result.floor_us};
    attention_slice part = {0};
    BENCH_TIME(bench, hipkv_sparse_mla(args_of_call(w, bench->call, &part), &bench->launch));
    for (const sample *s = samples; s < samples + num_samples; s++) {
        bench_download(bench_rows(*out, s->row, 1));
        for (int head = 0; head < out->shape[1]; head++)
            for (int d = 0; d < VALUE_WIDTH; d++)
                bench_compare_value(bench, get_value(out, s->row, head, d), s->heads[head].out[d]);
    }
    bench_report(bench);
}

static void run(bench_case *bench, workload_kind kind, int64_t rows, int64_t keys) {
    workload w;
    make_workload(bench, &w, kind, bench_shrink(bench, rows, 2), bench_shrink(bench, keys, 128));
    static sample samples[SAMPLES];
    int num_samples = 0;
    BENCH_FOR_SAMPLES (bench, row, w.all.args.out.shape[0], SAMPLES) {
        download_sparse_mla_inputs(&w.all.args, row);
        samples[num_samples].row = row;
        reference_sparse_mla_row(&w.all.args, NULL, row, samples[num_samples++].heads);
    }
    time_floor(bench, &w);
    if (!bench->options->sweep) {
        time_variant(bench, &w, bench->options->variant, samples, num_samples);
        return;
    }
    /* The plain variant is a fallback, and would take most of the time. */
    for (int i = 0; hipkv_sparse_mla_variant(i); i++)
        if (strcmp(hipkv_sparse_mla_variant(i), "sparse_mla_plain") != 0)
            time_variant(bench, &w, hipkv_sparse_mla_variant(i), samples, num_samples);
}

static void run_prefill(bench_case *bench) {
    run(bench, PREFILL, PREFILL_ROWS, bench->values[2]);
}

/* With the model's usual top-k. */
static void run_decode(bench_case *bench) {
    const bool is_v4 = bench_describe_cache(bench->values[0], 0).format == HIPKV_FORMAT_DEEPSEEK_V4;
    run(bench, DECODE, bench->values[2], !is_v4 ? 2048 : bench->values[1] > 64 ? 1024 : 512);
}

static void run_decode_lengths(bench_case *bench) {
    run(bench, bench->values[4] ? MIXED : DECODE, bench->values[2], bench->values[3]);
}

const bench_family bench_prefill = {
    "prefill/" BENCH_FORMATS "/h#/k#", run_prefill,
    BENCH_LISTED(
        {"core", "prefill/bf16-512/h16/k2048"}, {"attention", "prefill/bf16-512/h8/k2048"},
        {"attention", "prefill/bf16-512/h32/k2048"}, {"attention", "prefill/bf16-512/h64/k2048"},
        {"attention", "prefill/bf16-512/h64/k512"}, {"attention", "prefill/bf16-576/h128/k2048"})};

const bench_family bench_decode = {
    "decode/" BENCH_FORMATS "/h#/b#", run_decode,
    BENCH_LISTED(
        {"core", "decode/bf16-512/h16/b1"}, {"core", "decode/bf16-512/h16/b128"},
        {"attention", "decode/bf16-576/h16/b1"}, {"attention", "decode/bf16-576/h16/b8"},
        {"attention", "decode/bf16-576/h16/b32"}, {"attention", "decode/bf16-576/h16/b128"},
        {"attention", "decode/bf16-576/h128/b1"}, {"attention", "decode/bf16-576/h128/b32"},
        {"attention", "decode/bf16-576/h128/b128"}, {"attention", "decode/fp8-656/h16/b1"},
        {"attention", "decode/fp8-656/h16/b8"}, {"attention", "decode/fp8-656/h16/b32"},
        {"attention", "decode/fp8-656/h16/b128"}, {"attention", "decode/fp8-656/h16/b256"},
        {"attention", "decode/fp8-656/h64/b32"}, {"attention", "decode/fp8-656/h64/b128"},
        {"attention", "decode/fp8-656/h128/b1"}, {"attention", "decode/fp8-656/h128/b32"},
        {"attention", "decode/fp8-656/h128/b128"}, {"attention", "decode/fp8-512/h16/b128"},
        {"attention", "decode/dsv4-584/h16/b1"}, {"attention", "decode/dsv4-584/h16/b32"},
        {"attention", "decode/dsv4-584/h16/b128"}, {"attention", "decode/dsv4-584/h64/b128"},
        {"attention", "decode/dsv4-584/h128/b128"})};

const bench_family bench_decode_lengths = {
    "decode/" BENCH_FORMATS "/h#/b#/k#(|/mixed)", run_decode_lengths,
    BENCH_LISTED({"uneven", "decode/bf16-576/h16/b32/k1024"},
                 {"uneven", "decode/bf16-576/h16/b32/k1024/mixed"},
                 {"uneven", "decode/fp8-656/h16/b128/k1024"},
                 {"uneven", "decode/fp8-656/h16/b128/k1024/mixed"},
                 {"uneven", "decode/bf16-576/h128/b128/k1024"},
                 {"uneven", "decode/bf16-576/h128/b128/k1024/mixed"})};
