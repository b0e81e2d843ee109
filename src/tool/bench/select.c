/* From indexer queries to slots: the last q queries of each of b requests, or the last t of one.
 * Each request has n keys in shuffled pages. Decode calls each have keys of their own. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "reference/mxfp4.h"
#include "reference/selection.h"
#include "tool/bench/bench.h"

enum { PAGE_SIZE = 64, BLOCK_SIZE = 8, SAMPLES = 3 };

/* The tensors hold the rows, or requests, of all calls. */
typedef struct workload {
    hipkv_cache cache;
    hipkv_tensor pages, ends, query, query_scales, weights, slots, blocks;
    int64_t inputs;         /* calls that differ */
    int64_t requests, rows; /* in one call */
    int64_t length;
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
    if (w->query_scales.data)
        call->args.query_scales = bench_rows(w->query_scales, index * w->rows, w->rows);
    if (w->blocks.data) {
        call->args.blocks = bench_rows(w->blocks, index * w->rows, w->rows);
        call->args.block_size = BLOCK_SIZE;
    }
    return &call->args;
}

/* Returns the row's true scores, with room for `spare` more. Keys outside its blocks have NaN. */
static candidate *score_on_host(const hipkv_select_args *args, int64_t row, row_keys seen,
                                int64_t spare) {
    const hipkv_cache *cache = args->keys->cache;
    const size_t page_bytes = cache_bytes(cache) / (size_t)cache->num_pages;
    bench_download(bench_rows(args->query, row, 1));
    bench_download(bench_rows(args->weights, row, 1));
    if (args->query_scales.data)
        bench_download(bench_rows(args->query_scales, row, 1));
    const hipkv_tensor pages = bench_download(bench_rows(args->kv_table->pages, seen.request, 1));
    for (int64_t i = 0; i * PAGE_SIZE < seen.range.end; i++)
        mirror_download(cache_row(cache, get_index(&pages, 0, i) * PAGE_SIZE), page_bytes);
    candidate *scored = must_calloc((size_t)(seen.range.end + spare), sizeof *scored);
    const hipkv_indexer_scores_args scoring = scoring_of(args);
    if (args->block_size)
        bench_download(bench_rows(args->blocks, row, 1));
    candidate *listed = must_calloc((size_t)(seen.range.end + BLOCK_SIZE), sizeof *listed);
    const int64_t count = score_row(&scoring, row, seen, NULL, listed);
    for (int64_t key = 0; key < seen.range.end; key++)
        scored[key] = (candidate){NAN, key};
    for (int64_t i = 0; i < count; i++)
        if (listed[i].index >= 0)
            scored[listed[i].index] = listed[i];
    free(listed);
    return scored;
}

/* Scores within rounding of the k-th may fall on either side of it. So the error is that of the
 * chosen keys' true scores, in descending order, against the k best. */
static void check_row(bench_case *bench, const hipkv_select_args *args, int64_t row) {
    const row_keys seen = keys_of_row(args->keys, INT64_MAX, args->query.shape[0], row, NULL);
    const int64_t length = seen.range.end;
    candidate *all = score_on_host(args, row, seen, args->k), *chosen = all + length;
    bench_download(bench_rows(args->slots, row, 1));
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

typedef struct shape {
    bool is_prefill, is_mxfp4;
    int64_t drafts;     /* the queries of a request, in decode */
    int64_t table_keys; /* that a row of the table can hold, if that is more than n */
    int64_t blocks;     /* the candidates of a row, if it has any */
} shape;

/* The variant "fp16" is the kernel that every target has. */
static workload make_workload(bench_case *bench, shape s) {
    const int64_t heads = bench->values[0], length = bench_shrink(bench, bench->values[2], 600);
    const int64_t columns = (length + PAGE_SIZE - 1) / PAGE_SIZE;
    const int64_t count = bench_shrink(bench, bench->values[1], 2);
    const hipkv_dtype dtype = is_variant(bench, "fnuz") ? HIPKV_FP8_E4M3_FNUZ : HIPKV_FP8_E4M3;
    workload w = {.cache = HIPKV_MAKE(hipkv_cache, .format = HIPKV_FORMAT_INDEXER, .dtype = dtype,
                                      .page_size = PAGE_SIZE, .nope_dim = HIPKV_INDEXER_DIM),
                  .requests = s.is_prefill ? 1 : count,
                  .rows = s.drafts ? count * s.drafts : count,
                  .length = length,
                  .flags = is_variant(bench, "fp16") ? HIPKV_INDEXER_FP16_PRODUCTS : 0};
    if (s.is_mxfp4) {
        w.cache.format = HIPKV_FORMAT_INDEXER_MXFP4;
        w.cache.dtype = HIPKV_UINT8;
    }
    w.cache.num_pages = w.requests * columns;
    const int64_t bytes = (int64_t)cache_bytes(&w.cache);
    bench_choose_calls(bench, s.is_prefill ? 4 * w.rows * length : bytes);
    w.inputs = s.is_prefill ? 1 : bench->calls;
    const int64_t requests = w.inputs * w.requests, rows = w.inputs * w.rows;
    w.cache.num_pages *= w.inputs;
    w.cache.data = bench_alloc(bench, cache_bytes(&w.cache));
    generate_cache(&w.cache);
    /* Past its own pages, a row of the table runs on into those of the next requests. */
    const int64_t width = s.table_keys > length ? (s.table_keys - 1) / PAGE_SIZE + 1 : columns;
    const hipkv_tensor pages = BENCH_TENSOR(bench, HIPKV_INT32, w.cache.num_pages + width);
    generate_distinct(bench_rows(pages, 0, w.cache.num_pages), w.cache.num_pages, 1);
    w.pages = (hipkv_tensor){pages.data, HIPKV_INT32, 2, {requests, width}, {columns, 1}};
    w.ends = BENCH_TENSOR(bench, HIPKV_INT32, requests);
    for (int64_t request = 0; request < requests; request++)
        set_index(&w.ends, request, 0, length);
    bench_upload(w.ends);
    if (s.is_mxfp4) {
        w.query = BENCH_TENSOR(bench, HIPKV_UINT8, rows, heads, MXFP4_CODES);
        w.query_scales = BENCH_TENSOR(bench, HIPKV_UINT8, rows, heads, MXFP4_SCALES);
        generate_mxfp4(w.query, w.query_scales);
    } else {
        w.query = generate_normal(BENCH_TENSOR(bench, dtype, rows, heads, HIPKV_INDEXER_DIM), 0, 1);
    }
    w.weights = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, rows, heads), 0, 1);
    return w;
}

/* A row has one block from each of `count` equal stretches of its keys. */
static hipkv_tensor spread_blocks(bench_case *bench, const workload *w, int64_t count) {
    const int64_t stretch = w->length / BLOCK_SIZE / count;
    if (stretch == 0)
        bench_fail(bench, "a row has fewer keys than its blocks");
    const hipkv_tensor blocks = BENCH_TENSOR(bench, HIPKV_INT32, w->inputs * w->rows, count);
    for (int64_t i = 0; i < blocks.shape[0] * count; i++)
        set_index(&blocks, i / count, i % count, i % count * stretch + random_below(stretch));
    return bench_upload(blocks);
}

static void time_select(bench_case *bench, shape s) {
    workload w = make_workload(bench, s);
    w.k = (int32_t)bench_shrink(bench, bench->values[3], 64);
    w.slots = BENCH_TENSOR(bench, HIPKV_INT32, w.inputs * w.rows, w.k);
    if (s.blocks)
        w.blocks = spread_blocks(bench, &w, bench_shrink(bench, s.blocks, 20));
    one_call call;
    BENCH_TIME(bench,
               hipkv_select(describe_call(&w, bench->call % w.inputs, &call), &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w.inputs * w.rows, SAMPLES)
        check_row(bench, describe_call(&w, row / w.rows, &call), row % w.rows);
}

static hipkv_status score(const hipkv_select_args *args, hipkv_tensor scores,
                          const hipkv_launch *launch) {
    hipkv_indexer_scores_args scoring = scoring_of(args);
    scoring.flags = args->flags;
    scoring.scores = scores;
    return hipkv_indexer_scores(&scoring, launch);
}

/* As in `select`, every call writes its scores to the same place. So only the last is checked. */
static void time_scores(bench_case *bench, shape s) {
    const workload w = make_workload(bench, s);
    const hipkv_tensor scores = BENCH_TENSOR(bench, HIPKV_FP32, w.rows, w.length);
    one_call call;
    BENCH_TIME(bench,
               score(describe_call(&w, bench->call % w.inputs, &call), scores, &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w.rows, SAMPLES) {
        const row_keys seen = keys_of_row(&call.keys, INT64_MAX, w.rows, row, NULL);
        candidate *expected = score_on_host(&call.args, row, seen, 0);
        bench_download(bench_rows(scores, row, 1));
        for (int64_t key = 0; key < seen.range.end; key++)
            bench_compare_value(bench, get_value(&scores, row, key, 0), expected[key].score);
        free(expected);
    }
}

static void run_decode(bench_case *bench) {
    time_select(bench, (shape){0});
}

static void run_decode_options(bench_case *bench) {
    const int64_t value = bench->values[5];
    const shape options[] = {{.drafts = value}, {.table_keys = value}, {.blocks = value}};
    time_select(bench, options[bench->values[4]]);
}

static void run_prefill(bench_case *bench) {
    time_select(bench, (shape){.is_prefill = true});
}

static void run_prefill_table(bench_case *bench) {
    time_select(bench, (shape){.is_prefill = true, .table_keys = bench->values[4]});
}

static void run_scores_decode(bench_case *bench) {
    time_scores(bench, (shape){.drafts = bench->values[3], .is_mxfp4 = bench->values[4]});
}

static void run_scores_prefill(bench_case *bench) {
    time_scores(bench, (shape){.is_prefill = true, .is_mxfp4 = bench->values[3]});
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

const bench_family bench_select_decode_options = {
    "select/decode/h#/b#/n#/k#/(q|table|blocks)#", run_decode_options,
    BENCH_LISTED({"select", "select/decode/h64/b16/n32768/k2048/q4"},
                 {"select", "select/decode/h64/b256/n8192/k2048/table1048576"},
                 {"select", "select/decode/h32/b32/n32768/k512/blocks2048"},
                 {"select", "select/decode/h32/b32/n131072/k512/blocks2048"})};

const bench_family bench_select_prefill_table = {
    "select/prefill/h#/t#/n#/k#/table#", run_prefill_table,
    BENCH_LISTED({"select", "select/prefill/h64/t4096/n8192/k2048/table1048576"})};

const bench_family bench_scores_decode = {
    "scores/decode/h#/b#/n#/q#(|/mxfp4)", run_scores_decode,
    BENCH_LISTED({"select", "scores/decode/h64/b32/n32768/q1"},
                 {"select", "scores/decode/h64/b32/n32768/q1/mxfp4"},
                 {"select", "scores/decode/h32/b32/n32768/q1"},
                 {"select", "scores/decode/h32/b32/n32768/q1/mxfp4"})};

const bench_family bench_scores_prefill = {
    "scores/prefill/h#/t#/n#(|/mxfp4)", run_scores_prefill,
    BENCH_LISTED({"select", "scores/prefill/h64/t2048/n8192"},
                 {"select", "scores/prefill/h64/t2048/n8192/mxfp4"})};
