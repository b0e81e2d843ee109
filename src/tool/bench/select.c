/* From indexer queries to slots: a query for each of b requests, or the last t of one. Each request
 * has n keys in shuffled pages. Decode calls each have keys of their own. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "reference/selection.h"
#include "tool/bench/bench.h"

enum { PAGE_SIZE = 64, SAMPLES = 3 };

/* The tensors hold the rows, or requests, of all calls. */
typedef struct workload {
    hipkv_cache cache;
    hipkv_tensor pages, ends, query, weights, slots;
    int64_t requests, rows; /* in one call */
    int32_t k;
    uint32_t flags;
} workload;

typedef struct one_call {
    hipkv_block_table table;
    hipkv_indexer_keys keys;
    hipkv_select_args args;
} one_call;

static const hipkv_select_args *describe_call(const workload *w, int64_t index, one_call *call) {
    const int64_t first = index * w->requests;
    call->table = HIPKV_MAKE(hipkv_block_table, .pages = bench_rows(w->pages, first, w->requests),
                             .page_size = PAGE_SIZE);
    call->keys = HIPKV_MAKE(hipkv_indexer_keys, .cache = &w->cache, .table = &call->table,
                            .ends = bench_rows(w->ends, first, w->requests),
                            .rows_per_request = (int32_t)(w->rows / w->requests));
    call->args = HIPKV_MAKE(hipkv_select_args, .flags = w->flags,
                            .query = bench_rows(w->query, index * w->rows, w->rows),
                            .weights = bench_rows(w->weights, index * w->rows, w->rows),
                            .keys = &call->keys, .kv_table = &call->table, .k = w->k,
                            .slots = bench_rows(w->slots, index * w->rows, w->rows));
    return &call->args;
}

/* Scores within rounding of the k-th may fall on either side of it. So the error is that of the
 * chosen keys' true scores, in descending order, against the k best. */
static void check_row(bench_case *bench, const hipkv_select_args *args, int64_t row) {
    const hipkv_cache *cache = args->keys->cache;
    bench_download(bench_rows(args->query, row, 1));
    bench_download(bench_rows(args->weights, row, 1));
    bench_download(bench_rows(args->slots, row, 1));
    const row_keys seen = keys_of_row(args->keys, INT64_MAX, args->query.shape[0], row, NULL);
    const int64_t length = seen.range.end,
                  page_bytes = (int64_t)cache_bytes(cache) / cache->num_pages;
    const hipkv_tensor pages = bench_download(bench_rows(args->kv_table->pages, seen.request, 1));
    for (int64_t i = 0; i < pages.shape[1]; i++)
        mirror_download(cache_row(cache, get_index(&pages, 0, i) * PAGE_SIZE), (size_t)page_bytes);

    candidate *all = must_calloc((size_t)(length + args->k), sizeof *all), *chosen = all + length;
    score_row(&args->query, &args->weights, args->keys, row, seen, NULL, all);
    int64_t count = 0;
    for (int64_t key = 0; key < length && count < args->k; key++)
        if (table_slot(args->kv_table, seen.request, key, NULL, 0, 0) ==
            get_index(&args->slots, row, count))
            chosen[count++] = all[key];
    choose_top(chosen, count, args->k, HIPKV_TOPK_BY_SCORE);
    const int64_t wanted = choose_top(all, length, args->k, HIPKV_TOPK_BY_SCORE);
    for (int64_t i = 0; i < wanted; i++)
        bench_compare_value(bench, i < count ? chosen[i].score : NAN, all[i].score);
    free(all);
}

static bool is_variant(const bench_case *bench, const char *name) {
    return bench->options->variant && !strcmp(bench->options->variant, name);
}

static void time_select(bench_case *bench, bool is_prefill, uint32_t flags) {
    const int64_t heads = bench->values[0], length = bench_shrink(bench, bench->values[2], 600);
    const int64_t columns = (length + PAGE_SIZE - 1) / PAGE_SIZE;
    const hipkv_dtype dtype = is_variant(bench, "fnuz") ? HIPKV_FP8_E4M3_FNUZ : HIPKV_FP8_E4M3;
    workload w = {.cache = HIPKV_MAKE(hipkv_cache, .format = HIPKV_FORMAT_INDEXER, .dtype = dtype,
                                      .page_size = PAGE_SIZE, .nope_dim = HIPKV_INDEXER_DIM),
                  .rows = bench_shrink(bench, bench->values[1], 2),
                  .k = (int32_t)bench_shrink(bench, bench->values[3], 64),
                  .flags = flags};
    w.requests = is_prefill ? 1 : w.rows;
    w.cache.num_pages = w.requests * columns;
    const int64_t bytes = (int64_t)cache_bytes(&w.cache);
    bench_choose_calls(bench, is_prefill ? 4 * w.rows * length : bytes);
    const int64_t inputs = is_prefill ? 1 : bench->calls, requests = inputs * w.requests;
    w.cache.num_pages *= inputs;
    w.cache.data = bench_alloc(bench, cache_bytes(&w.cache));
    generate_cache(&w.cache);
    const hipkv_tensor pages = generate_distinct(
        BENCH_TENSOR(bench, HIPKV_INT32, w.cache.num_pages), w.cache.num_pages, 1);
    w.pages = hipkv_tensor_2d(pages.data, HIPKV_INT32, requests, columns);
    w.ends = BENCH_TENSOR(bench, HIPKV_INT32, requests);
    for (int64_t request = 0; request < requests; request++)
        set_index(&w.ends, request, 0, length);
    bench_upload(w.ends);
    w.query = generate_normal(
        BENCH_TENSOR(bench, w.cache.dtype, inputs * w.rows, heads, HIPKV_INDEXER_DIM), 0, 1);
    w.weights = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, inputs * w.rows, heads), 0, 1);
    w.slots = BENCH_TENSOR(bench, HIPKV_INT32, inputs * w.rows, w.k);

    one_call call;
    BENCH_TIME(bench, hipkv_select(describe_call(&w, bench->call % inputs, &call), &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, inputs * w.rows, SAMPLES)
        check_row(bench, describe_call(&w, row / w.rows, &call), row % w.rows);
}

/* The variant "fp16" is the kernel that every target has. */
static uint32_t flags_of(const bench_case *bench) {
    return is_variant(bench, "fp16") ? HIPKV_INDEXER_FP16_PRODUCTS : 0;
}

static void run_decode(bench_case *bench) {
    time_select(bench, false, flags_of(bench));
}

static void run_prefill(bench_case *bench) {
    time_select(bench, true, flags_of(bench));
}

const bench_family bench_select_decode = {
    "select/decode/h#/b#/n#/k#", run_decode,
    BENCH_LISTED({"select", "select/decode/h64/b1/n32768/k2048"},
                 {"select", "select/decode/h32/b32/n8192/k512"},
                 {"select", "select/decode/h64/b32/n32768/k2048"},
                 {"select", "select/decode/h64/b32/n131072/k2048"})};

const bench_family bench_select_prefill = {
    "select/prefill/h#/t#/n#/k#", run_prefill,
    BENCH_LISTED({"select", "select/prefill/h64/t4096/n32768/k2048"})};
