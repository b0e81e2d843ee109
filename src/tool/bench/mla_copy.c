/* MLA set and get of n distinct random slots, with no change of type. */
#include "tool/bench/bench.h"

enum { NOPE_DIM = 512, ROPE_DIM = 64, PAGE_SIZE = 64, SAMPLES = 32 };

/* The tensors hold the rows of all calls. */
typedef struct workload {
    hipkv_cache cache;
    hipkv_tensor slots, nope, rope;
    int64_t rows, bytes; /* in one call */
} workload;

static workload new_workload(bench_case *bench) {
    const hipkv_dtype dtype =
        (hipkv_dtype[]){HIPKV_BF16, HIPKV_FP16, HIPKV_FP8_E4M3}[bench->values[0]];
    workload w = {.cache = HIPKV_MAKE(hipkv_cache, .dtype = dtype, .page_size = PAGE_SIZE,
                                      .nope_dim = NOPE_DIM, .rope_dim = ROPE_DIM),
                  .rows = bench_shrink(bench->values[1], 64)};
    w.bytes = w.rows * (int64_t)cache_row_bytes(&w.cache);
    const int64_t total = w.rows * bench_choose_calls(bench, 2 * w.bytes);
    w.cache.num_pages =
        ((total > BENCH_POOL_ROWS ? total : BENCH_POOL_ROWS) + PAGE_SIZE - 1) / PAGE_SIZE;
    w.cache.data = bench_alloc(bench, cache_bytes(&w.cache));
    generate_cache(&w.cache);
    w.slots = generate_distinct(BENCH_TENSOR(bench, HIPKV_INT64, total), cache_slots(&w.cache), 1);
    w.nope = generate_normal(BENCH_TENSOR(bench, dtype, total, NOPE_DIM), 0, 1);
    w.rope = generate_normal(BENCH_TENSOR(bench, dtype, total, ROPE_DIM), 0, 1);
    return w;
}

#define ARGS_FOR_ROWS(type, w, first, count)                                                       \
    HIPKV_MAKE(type, .cache = &(w).cache, .slots = bench_rows((w).slots, first, count),            \
               .nope = bench_rows((w).nope, first, count),                                         \
               .rope = bench_rows((w).rope, first, count))

static void run_set(bench_case *bench) {
    const workload w = new_workload(bench);
    BENCH_TIME(bench,
               hipkv_mla_set(&ARGS_FOR_ROWS(hipkv_mla_set_args, w, bench->call * w.rows, w.rows),
                             &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w.slots.shape[0], SAMPLES) {
        const hipkv_mla_set_args args = ARGS_FOR_ROWS(hipkv_mla_set_args, w, row, 1);
        bench_download(args.slots);
        bench_download(args.nope);
        bench_download(args.rope);
        reference_mla_set(&args, NULL);
        bench_compare_cache_row(bench, &w.cache, get_index(&args.slots, 0, 0));
    }
    bench_copy_floor(bench, w.bytes);
}

static void run_get(bench_case *bench) {
    const workload w = new_workload(bench);
    BENCH_TIME(bench,
               hipkv_mla_get(&ARGS_FOR_ROWS(hipkv_mla_get_args, w, bench->call * w.rows, w.rows),
                             &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w.slots.shape[0], SAMPLES) {
        const hipkv_mla_get_args args = ARGS_FOR_ROWS(hipkv_mla_get_args, w, row, 1);
        bench_download(args.slots);
        bench_download_cache_row(&w.cache, get_index(&args.slots, 0, 0));
        reference_mla_get(&args, NULL);
        bench_compare(bench, args.nope);
        bench_compare(bench, args.rope);
    }
    bench_copy_floor(bench, w.bytes);
}

const bench_family bench_mla_set = {
    "mla_set/(bf16|fp16|fp8)/n#", run_set,
    BENCH_LISTED({"core", "mla_set/bf16/n4"}, {"core", "mla_set/bf16/n512"},
                 {"core", "mla_set/bf16/n4096"}, {"core", "mla_set/bf16/n65536"},
                 {"core", "mla_set/fp8/n4096"}, {"core", "mla_set/fp8/n65536"})};

const bench_family bench_mla_get = {
    "mla_get/(bf16|fp16|fp8)/n#", run_get,
    BENCH_LISTED({"core", "mla_get/bf16/n4"}, {"core", "mla_get/bf16/n4096"},
                 {"core", "mla_get/bf16/n65536"}, {"core", "mla_get/fp8/n65536"})};
