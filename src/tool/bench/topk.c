/* Top-k of r rows of n scores. Every call reads the same scores. */
#include "tool/bench/bench.h"

enum { SAMPLES = 4 };

static void time_topk(bench_case *bench, float mean, float deviation, uint32_t flags) {
    const int64_t rows = bench_shrink(bench, bench->values[0], 2), k = bench->values[2];
    const int64_t columns = bench_shrink(bench, bench->values[1], 40000);
    const hipkv_topk_args args = HIPKV_MAKE(
        hipkv_topk_args, .flags = flags,
        .scores = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, rows, columns), mean, deviation),
        .indices = BENCH_TENSOR(bench, HIPKV_INT32, rows, k));
    bench_choose_calls(bench, 4 * rows * (columns + k));
    BENCH_TIME(bench, hipkv_topk(&args, &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, rows, SAMPLES) {
        hipkv_topk_args one = args;
        one.scores = bench_download(bench_rows(args.scores, row, 1));
        one.indices = bench_rows(args.indices, row, 1);
        reference_topk(&one, NULL);
        bench_compare(bench, one.indices);
    }
}

static void run_random(bench_case *bench) {
    time_topk(bench, 0, 1, 0);
}

/* Clustered scores lie within a few thousand units in the last place. */
static void run_special(bench_case *bench) {
    enum { EQUAL, CLUSTERED, BY_SCORE };
    const int64_t kind = bench->values[3];
    time_topk(bench, 1.3F, (float[]){[EQUAL] = 0, [CLUSTERED] = 1e-4F, [BY_SCORE] = 1}[kind],
              kind == BY_SCORE ? HIPKV_TOPK_BY_SCORE : 0);
}

const bench_family bench_topk = {
    "topk/r#/n#/k#", run_random,
    BENCH_LISTED({"select", "topk/r1/n32768/k2048"}, {"select", "topk/r32/n8192/k512"},
                 {"select", "topk/r32/n131072/k2048"}, {"select", "topk/r4096/n32768/k2048"})};

const bench_family bench_topk_special = {
    "topk/r#/n#/k#/(equal|clustered|by-score)", run_special,
    BENCH_LISTED({"select", "topk/r32/n131072/k2048/equal"},
                 {"select", "topk/r32/n131072/k2048/clustered"},
                 {"select", "topk/r4096/n32768/k2048/equal"},
                 {"select", "topk/r4096/n32768/k2048/clustered"},
                 {"select", "topk/r32/n8192/k512/by-score"})};
