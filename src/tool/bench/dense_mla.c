/* Dense MLA attention: b requests of n tokens in shuffled pages, each with q causal queries. Each
 * call has other pages. */
#include "reference/dense_mla.h"

#include <string.h>

#include "tool/bench/attention.h"

typedef struct workload {
    hipkv_cache cache;
    hipkv_block_table table; /* and `args`: the requests of every call, one after another */
    hipkv_dense_mla_args args;
    int64_t requests, tokens, queries;
} workload;

static void make_workload(bench_case *bench, workload *w, int64_t request_rows) {
    const int64_t heads = bench->values[1];
    *w = (workload){.requests = bench_shrink(bench, bench->values[2], 2),
                    .tokens = bench_shrink(bench, bench->values[3], 128),
                    .queries = bench_shrink(bench, request_rows, 2)};
    const hipkv_cache page = bench_describe_cache(bench->values[0], 1);
    const int64_t columns = (w->tokens + page.page_size - 1) / page.page_size;
    const int64_t requests =
        w->requests *
        bench_choose_calls(bench, w->requests * w->tokens * (int64_t)cache_row_bytes(&page));
    w->cache = bench_attention_cache(bench, requests * columns * page.page_size);
    const hipkv_tensor pages = bench_download(generate_distinct(
        BENCH_TENSOR(bench, HIPKV_INT32, requests * columns), w->cache.num_pages, 1));
    w->table = HIPKV_MAKE(hipkv_block_table,
                          .pages = hipkv_tensor_2d(pages.data, HIPKV_INT32, requests, columns));

    const hipkv_sparse_mla_args queries =
        bench_queries(bench, &w->cache, requests * w->queries, heads);
    const hipkv_tensor lengths = BENCH_TENSOR(bench, HIPKV_INT32, requests);
    for (int64_t i = 0; i < requests; i++)
        set_index(&lengths, i, 0, w->tokens);
    w->args = HIPKV_MAKE(hipkv_dense_mla_args, .flags = queries.flags, .q = queries.q,
                         .cache = &w->cache, .table = &w->table, .seq_lens = bench_upload(lengths),
                         .out = queries.out, .softmax_scale = queries.softmax_scale);
}

static hipkv_status call(bench_case *bench, const void *context, attention_setting setting) {
    const workload *w = context;
    const int64_t first = bench->call * w->requests, rows = w->requests * w->queries;
    hipkv_block_table table = w->table;
    hipkv_dense_mla_args args = w->args;
    table.pages = bench_rows(table.pages, first, w->requests);
    args.table = &table;
    args.seq_lens = bench_rows(args.seq_lens, first, w->requests);
    args.q = bench_rows(args.q, bench->call * rows, rows);
    args.out = bench_rows(args.out, bench->call * rows, rows);
    args.variant = setting.variant;
    args.splits = setting.splits;
    return hipkv_dense_mla(&args, &bench->launch);
}

/* The slots of `count` rows, which are `step` apart. The rest of a row is padding. */
static hipkv_keys list_rows(bench_case *bench, const workload *w, int64_t first, int64_t count,
                            int64_t step) {
    const hipkv_tensor slots = BENCH_TENSOR(bench, HIPKV_INT32, count, w->tokens);
    memset(mirror_host(slots.data), 0xFF, (size_t)(count * w->tokens) * sizeof(int32_t));
    for (int64_t i = 0; i < count; i++)
        list_dense_keys(&w->args, NULL, first + i * step, host_element(&slots, i, 0, 0));
    return HIPKV_MAKE(hipkv_keys, .cache = &w->cache, .slots = bench_upload(slots));
}

static void run(bench_case *bench, int64_t request_rows) {
    workload w;
    make_workload(bench, &w, request_rows);
    attention_checks *checks = bench_new_checks(bench, w.args.out);
    BENCH_FOR_SAMPLES (bench, row, w.args.out.shape[0], ATTENTION_SAMPLES) {
        const hipkv_keys keys = list_rows(bench, &w, row, 1, 1);
        hipkv_sparse_mla_args listed = as_sparse_mla(&w.args, &keys);
        listed.q = bench_rows(listed.q, row, 1);
        bench_add_check(checks, row, &listed, 0);
    }
    if (!bench->options->no_floor) {
        hipkv_keys keys[BENCH_MAX_CALLS];
        for (int i = 0; i < bench->calls; i++)
            keys[i] =
                list_rows(bench, &w, (i * w.requests + 1) * w.queries - 1, w.requests, w.queries);
        bench_gather_floor(bench, keys, NULL, 1);
    }
    bench_time_attention(bench, &(attention_job){call, &w, checks});
}

static void run_dense(bench_case *bench) {
    run(bench, bench->values[4]);
}

static void run_dense_fp8(bench_case *bench) {
    bench->has_fp8_products = true;
    run(bench, 1);
}

const bench_family bench_dense = {
    "dense/" BENCH_FORMATS "/h#/b#/n#/q#", run_dense,
    BENCH_LISTED(
        {"dense", "dense/bf16-576/h16/b1/n65536/q1"}, {"dense", "dense/bf16-576/h16/b1/n65536/q2"},
        {"dense", "dense/bf16-576/h16/b32/n4096/q1"}, {"dense", "dense/bf16-576/h16/b128/n4096/q2"},
        {"dense", "dense/bf16-576/h128/b1/n4096/q1"}, {"dense", "dense/bf16-576/h128/b1/n4096/q2"},
        {"dense", "dense/bf16-576/h128/b1/n65536/q2"},
        {"dense", "dense/bf16-576/h128/b8/n65536/q1"},
        {"dense", "dense/bf16-576/h128/b32/n4096/q1"},
        {"dense", "dense/bf16-576/h128/b32/n4096/q2"})};

const bench_family bench_dense_fp8 = {"dense/" BENCH_FORMATS "/h#/b#/n#/qfp8", run_dense_fp8,
                                      BENCH_LISTED({"fp8", "dense/fp8-576/h16/b128/n4096/qfp8"},
                                                   {"fp8", "dense/fp8-576/h128/b128/n4096/qfp8"})};
