/* Sparse MLA attention with sinks.
 *
 *   prefill: 4,096 queries, each with k distinct rows out of the same 32,768. Calls repeat.
 *   decode:  b queries, each with k distinct rows from its own run of 32,768. Calls differ.
 *            DeepSeek-V4 adds a window of consecutive rows from a second cache.
 *   mixed:   decode with lengths from 1 to 2k - 1, and the same total of keys.
 *   drafts:  decode with q queries a request.
 *
 * selections.h has the lists of drafts, and of a prefill that overlaps or is causal. */
#include "harness/attention_samples.h"
#include "tool/bench/attention.h"
#include "tool/bench/selections.h"

enum { PREFILL_ROWS = 4096, RUN_ROWS = 32768, WINDOW_KEYS = 128 };

typedef enum { PREFILL, OVERLAP, CAUSAL, DECODE, MIXED, DRAFTS } workload_kind;

typedef struct workload {
    hipkv_cache cache, window_cache;
    attention_slice all;  /* the rows of every call, one after another */
    int64_t rows, keys;   /* in a call, and the mean in a row */
    int64_t request_rows; /* 0 in a prefill */
    int step;             /* 0 if every call has the same inputs, else 1 */
} workload;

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

/* A request's windows shift by one. */
static hipkv_tensor window_slots(bench_case *bench, int64_t rows, int64_t request_rows,
                                 int64_t run_rows, int64_t pool_rows) {
    const hipkv_tensor slots = BENCH_TENSOR(bench, HIPKV_INT32, rows, WINDOW_KEYS);
    for (int64_t row = 0, first = 0; row < rows; row++, first++) {
        if (row % request_rows == 0)
            first = row / request_rows * run_rows % pool_rows +
                    random_below(run_rows - WINDOW_KEYS - request_rows + 1);
        for (int i = 0; i < WINDOW_KEYS; i++)
            set_index(&slots, row, i, first + i);
    }
    return bench_upload(slots);
}

static bool shares_keys(workload_kind kind) {
    return kind == OVERLAP || kind == CAUSAL || kind == DRAFTS;
}

static hipkv_keys make_keys(bench_case *bench, const workload *w, workload_kind kind,
                            hipkv_tensor slots, int64_t run_rows) {
    const bench_options *options = bench->options;
    const bool is_shared = options->shared_keys || (shares_keys(kind) && !options->no_shared_keys);
    const int64_t runs = cache_slots(&w->cache) / run_rows;
    hipkv_keys keys =
        HIPKV_MAKE(hipkv_keys, .flags = is_shared ? HIPKV_KEYS_SHARED : 0, .cache = &w->cache,
                   .slots = slots, .request_rows = kind == DRAFTS ? w->request_rows : 0);
    if (kind == OVERLAP)
        select_for_prefill(slots, run_rows);
    else if (kind == CAUSAL)
        keys.lengths = select_causally(bench, slots);
    else if (kind == DRAFTS)
        select_for_drafts(slots, w->request_rows, run_rows, runs);
    else
        generate_distinct(slots, run_rows, runs);
    if (kind == MIXED)
        keys.lengths = mixed_lengths(bench, w->rows, w->keys);
    return keys;
}

/* DeepSeek-V4 and V4.1 attend to a window and to compressed rows. */
static bool is_compressed(const hipkv_cache *cache) {
    return cache->nope_dim == 448;
}

/* Beside fp4 rows, a window is fp8. */
static hipkv_cache make_window_cache(bench_case *bench, hipkv_cache cache) {
    if (cache.dtype == HIPKV_UINT8) {
        cache.format =
            cache_bytes_apart(&cache) ? HIPKV_FORMAT_DEEPSEEK_V41_SPLIT : HIPKV_FORMAT_DEEPSEEK_V41;
        cache.dtype = HIPKV_FP8_E4M3;
    }
    bench_fill_cache(bench, &cache);
    return cache;
}

static void make_workload(bench_case *bench, workload *w, workload_kind kind) {
    const int64_t heads = bench->values[1], width = kind == MIXED ? 2 * w->keys : w->keys;
    const int64_t least_run_rows = kind == OVERLAP ? width + w->rows : width;
    if (least_run_rows > RUN_ROWS || w->request_rows > WINDOW_KEYS)
        bench_fail(bench, "it may have at most %d keys a row, and %d queries a request",
                   (int)(RUN_ROWS - least_run_rows + width), WINDOW_KEYS);
    /* Filling the cache would take a CPU longer than any case. */
    int64_t run_rows = has_small_sizes() ? 2 * WINDOW_KEYS : RUN_ROWS;
    while (run_rows < least_run_rows)
        run_rows *= 2;
    w->step = w->request_rows > 0;
    const int64_t pool_rows =
        !w->step || run_rows > bench_pool_rows() ? run_rows : bench_pool_rows();
    w->cache = bench_attention_cache(bench, pool_rows);
    const bool has_window = w->step && is_compressed(&w->cache);
    const int64_t requests = w->step ? w->rows / w->request_rows : w->rows;
    const int calls =
        bench_choose_calls(bench, requests * (w->keys + (has_window ? WINDOW_KEYS : 0)) *
                                      (int64_t)cache_row_bytes(&w->cache));
    const int64_t total = w->step ? calls * w->rows : w->rows;

    w->all.keys =
        make_keys(bench, w, kind, BENCH_TENSOR(bench, HIPKV_INT32, total, width), run_rows);
    if (has_window) {
        w->window_cache = make_window_cache(bench, w->cache);
        w->all.extra_keys =
            HIPKV_MAKE(hipkv_keys, .cache = &w->window_cache,
                       .slots = window_slots(bench, total, w->request_rows, run_rows, pool_rows));
    }

    hipkv_sparse_mla_args *args = &w->all.args;
    *args = bench_queries(bench, &w->cache, total, heads);
    args->keys = &w->all.keys;
    args->extra_keys = has_window ? &w->all.extra_keys : NULL;
    args->sinks = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, heads), 0, 1);
}

static hipkv_sparse_mla_args *args_of_call(const workload *w, int call, attention_slice *part) {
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

static hipkv_status call(bench_case *bench, const void *w, attention_setting setting) {
    attention_slice part = {0};
    hipkv_sparse_mla_args *args = args_of_call(w, bench->call, &part);
    args->variant = setting.variant;
    args->splits = setting.splits;
    return hipkv_sparse_mla(args, &bench->launch);
}

static void run(bench_case *bench, workload_kind kind, int64_t requests, int64_t request_rows,
                int64_t keys) {
    workload w = {.rows = bench_shrink(bench, requests, 2) * (request_rows ? request_rows : 1),
                  .keys = bench_shrink(bench, keys, 128),
                  .request_rows = request_rows};
    make_workload(bench, &w, kind);
    attention_checks *checks = bench_new_checks(bench, w.all.args.out);
    BENCH_FOR_SAMPLES (bench, row, w.all.args.out.shape[0], ATTENTION_SAMPLES)
        bench_add_check(checks, row, &w.all.args, row);
    if (!shares_keys(kind))
        time_floor(bench, &w);
    bench_time_attention(bench, &(attention_job){call, &w, checks});
}

static void run_prefill(bench_case *bench) {
    const workload_kind kinds[] = {PREFILL, OVERLAP, CAUSAL, PREFILL},
                        kind = kinds[bench->values[3]];
    bench->has_fp8_products = bench->values[3] == 3;
    run(bench, kind, kind == CAUSAL ? bench->values[2] : PREFILL_ROWS, 0, bench->values[2]);
}

static int64_t usual_top_k(const bench_case *bench) {
    const hipkv_cache cache = bench_describe_cache(bench->values[0], 0);
    return !is_compressed(&cache) ? 2048 : bench->values[1] > 64 ? 1024 : 512;
}

static void run_decode(bench_case *bench) {
    bench->has_fp8_products = bench->values[3];
    run(bench, DECODE, bench->values[2], 1, usual_top_k(bench));
}

static void run_decode_lengths(bench_case *bench) {
    run(bench, bench->values[4] ? MIXED : DECODE, bench->values[2], 1, bench->values[3]);
}

static void run_decode_drafts(bench_case *bench) {
    run(bench, DRAFTS, bench->values[2], bench->values[3], usual_top_k(bench));
}

const bench_family bench_prefill = {
    "prefill/" BENCH_FORMATS "/h#/k#(|/overlap|/causal|/qfp8)", run_prefill,
    BENCH_LISTED(
        {"core", "prefill/bf16-512/h16/k2048"}, {"attention", "prefill/bf16-512/h8/k2048"},
        {"attention", "prefill/bf16-512/h32/k2048"}, {"attention", "prefill/bf16-512/h64/k512"},
        {"attention", "prefill/bf16-512/h64/k2048"}, {"attention", "prefill/bf16-576/h16/k2048"},
        {"attention", "prefill/bf16-576/h128/k2048"}, {"attention", "prefill/fp8-656/h16/k2048"},
        {"shared", "prefill/bf16-512/h16/k2048/causal"},
        {"shared", "prefill/bf16-512/h16/k2048/overlap"},
        {"shared", "prefill/bf16-576/h8/k2048/overlap"},
        {"shared", "prefill/bf16-576/h16/k2048/causal"},
        {"shared", "prefill/bf16-576/h16/k2048/overlap"},
        {"shared", "prefill/bf16-576/h32/k2048/causal"},
        {"shared", "prefill/bf16-576/h32/k2048/overlap"},
        {"shared", "prefill/bf16-576/h64/k2048/overlap"}, {"fp8", "prefill/fp8-576/h16/k2048/qfp8"},
        {"fp8", "prefill/fp8-576/h64/k2048/qfp8"})};

const bench_family bench_decode = {
    "decode/" BENCH_FORMATS "/h#/b#(|/qfp8)", run_decode,
    BENCH_LISTED(
        {"core", "decode/bf16-512/h16/b1"}, {"core", "decode/bf16-512/h16/b128"},
        {"attention", "decode/bf16-512/h8/b4"}, {"attention", "decode/bf16-576/h16/b1"},
        {"attention", "decode/bf16-576/h16/b8"}, {"attention", "decode/bf16-576/h16/b32"},
        {"attention", "decode/bf16-576/h16/b128"}, {"attention", "decode/bf16-576/h24/b48"},
        {"attention", "decode/bf16-576/h128/b1"}, {"attention", "decode/bf16-576/h128/b16"},
        {"attention", "decode/bf16-576/h128/b32"}, {"attention", "decode/bf16-576/h128/b128"},
        {"attention", "decode/bf16-576/h128/b200"}, {"attention", "decode/dsv4-584/h16/b1"},
        {"attention", "decode/dsv4-584/h16/b32"}, {"attention", "decode/dsv4-584/h16/b128"},
        {"attention", "decode/dsv4-584/h64/b128"}, {"attention", "decode/dsv4-584/h128/b128"},
        {"attention", "decode/fp8-512/h16/b128"}, {"attention", "decode/fp8-576/h16/b128"},
        {"attention", "decode/dsv41-528/h16/b128"}, {"attention", "decode/dsv41-528/h64/b128"},
        {"attention", "decode/dsv41-288/h16/b128"}, {"attention", "decode/dsv41-288/h64/b128"},
        {"attention", "decode/glm-528/h16/b128"}, {"attention", "decode/glm-528/h64/b128"},
        {"attention", "decode/fp8-656/h8/b16"}, {"attention", "decode/fp8-656/h16/b1"},
        {"attention", "decode/fp8-656/h16/b8"}, {"attention", "decode/fp8-656/h16/b32"},
        {"attention", "decode/fp8-656/h16/b128"}, {"attention", "decode/fp8-656/h16/b140"},
        {"attention", "decode/fp8-656/h16/b256"}, {"attention", "decode/fp8-656/h32/b16"},
        {"attention", "decode/fp8-656/h64/b4"}, {"attention", "decode/fp8-656/h64/b32"},
        {"attention", "decode/fp8-656/h64/b128"}, {"attention", "decode/fp8-656/h64/b140"},
        {"attention", "decode/fp8-656/h64/b200"}, {"attention", "decode/fp8-656/h128/b1"},
        {"attention", "decode/fp8-656/h128/b32"}, {"attention", "decode/fp8-656/h128/b72"},
        {"attention", "decode/fp8-656/h128/b128"}, {"attention", "decode/fp8-656/h128/b200"},
        {"fp8", "decode/fp8-576/h16/b128/qfp8"}, {"fp8", "decode/fp8-576/h64/b128/qfp8"})};

const bench_family bench_decode_lengths = {
    "decode/" BENCH_FORMATS "/h#/b#/k#(|/mixed)", run_decode_lengths,
    BENCH_LISTED({"attention", "decode/bf16-512/h64/b96/k1536"},
                 {"attention", "decode/bf16-576/h64/b48/k1536"},
                 {"uneven", "decode/bf16-576/h16/b32/k1024"},
                 {"uneven", "decode/bf16-576/h16/b32/k1024/mixed"},
                 {"uneven", "decode/fp8-656/h16/b128/k1024"},
                 {"uneven", "decode/fp8-656/h16/b128/k1024/mixed"},
                 {"uneven", "decode/bf16-576/h128/b128/k1024"},
                 {"uneven", "decode/bf16-576/h128/b128/k1024/mixed"})};

const bench_family bench_decode_drafts = {
    "decode/" BENCH_FORMATS "/h#/b#/q#", run_decode_drafts,
    BENCH_LISTED({"shared", "decode/bf16-576/h16/b32/q2"}, {"shared", "decode/dsv4-584/h16/b32/q4"},
                 {"shared", "decode/fp8-656/h16/b32/q2"}, {"shared", "decode/fp8-656/h16/b32/q4"},
                 {"shared", "decode/fp8-656/h64/b64/q2"}, {"shared", "decode/fp8-656/h128/b32/q2"},
                 {"shared", "decode/fp8-656/h128/b64/q2"})};
