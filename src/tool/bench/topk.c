/* Top-k of r rows of n scores. Every call reads the same scores. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tool/bench/bench.h"

enum { SAMPLES = 4 };

/* In the order of the pattern's choices. */
typedef enum {
    EQUAL,
    CLUSTERED,
    ZEROS,
    RISING,
    FALLING,
    FEW,
    PLATEAU,
    MASKED,
    BF16,
    BY_SCORE,
    NORMAL
} score_kind;

static int compare_scores(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Makes one row of this kind from normal scores, and repeats it. */
static void reshape(hipkv_tensor scores, score_kind kind) {
    const size_t columns = (size_t)scores.shape[1];
    float *row = mirror_host(bench_download(bench_rows(scores, 0, 1)).data);
    if (kind == RISING || kind == FALLING)
        qsort(row, columns, sizeof *row, compare_scores);
    for (size_t i = 0; i < columns; i++)
        row[i] = kind == FALLING                       ? -row[i]
                 : kind == FEW                         ? roundf(row[i])
                 : kind == PLATEAU && i < columns / 32 ? 1e6F
                 : kind == MASKED && i % 3             ? -1e30F
                                                       : row[i];
    for (int64_t copy = 1; copy < scores.shape[0]; copy++)
        memcpy(row + copy * columns, row, columns * sizeof *row);
    bench_upload(scores);
}

static void time_topk(bench_case *bench, score_kind kind) {
    const int64_t rows = bench_shrink(bench, bench->values[0], 2), k = bench->values[2];
    const int64_t columns = bench_shrink(bench, bench->values[1], 40000);
    const hipkv_topk_args args = HIPKV_MAKE(
        hipkv_topk_args, .flags = kind == BY_SCORE ? HIPKV_TOPK_BY_SCORE : 0,
        .scores = BENCH_TENSOR(bench, kind == BF16 ? HIPKV_BF16 : HIPKV_FP32, rows, columns),
        .indices = BENCH_TENSOR(bench, HIPKV_INT32, rows, k));
    /* Clustered scores lie within a few thousand units in the last place. */
    if (kind <= CLUSTERED)
        generate_normal(args.scores, 1.3F, kind == CLUSTERED ? 1e-4F : 0);
    else
        generate_normal(args.scores, 0, kind == ZEROS ? 0 : 1);
    if (kind >= RISING && kind <= MASKED)
        reshape(args.scores, kind);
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

static void run_blocks(bench_case *bench) {
    const int64_t rows = bench_shrink(bench, bench->values[0], 2), k = bench->values[2];
    const int64_t columns = bench_shrink(bench, bench->values[1], 40000);
    const hipkv_top_blocks_args args =
        HIPKV_MAKE(hipkv_top_blocks_args, .block_size = 8,
                   .scores = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, rows, columns), 0, 1),
                   .blocks = BENCH_TENSOR(bench, HIPKV_INT32, rows, k));
    bench_choose_calls(bench, 4 * rows * (columns + k));
    BENCH_TIME(bench, hipkv_top_blocks(&args, &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, rows, SAMPLES) {
        hipkv_top_blocks_args one = args;
        one.scores = bench_download(bench_rows(args.scores, row, 1));
        one.blocks = bench_rows(args.blocks, row, 1);
        reference_top_blocks(&one, NULL);
        bench_compare(bench, one.blocks);
    }
}

static void run_normal(bench_case *bench) {
    time_topk(bench, NORMAL);
}

static void run_special(bench_case *bench) {
    time_topk(bench, (score_kind)bench->values[3]);
}

const bench_family bench_topk = {
    "topk/r#/n#/k#", run_normal,
    BENCH_LISTED({"select", "topk/r1/n32768/k2048"}, {"select", "topk/r32/n8192/k512"},
                 {"select", "topk/r32/n131072/k2048"}, {"select", "topk/r4096/n32768/k2048"})};

const bench_family bench_topk_special = {
    "topk/r#/n#/k#/(equal|clustered|zeros|rising|falling|few|plateau|masked|bf16|by-score)",
    run_special,
    BENCH_LISTED(
        {"select", "topk/r32/n131072/k2048/equal"}, {"select", "topk/r32/n131072/k2048/clustered"},
        {"select", "topk/r32/n131072/k2048/rising"}, {"select", "topk/r4096/n32768/k2048/equal"},
        {"select", "topk/r4096/n32768/k2048/clustered"},
        {"select", "topk/r32/n8192/k512/by-score"})};

const bench_family bench_top_blocks = {"top_blocks/r#/n#/k#", run_blocks,
                                       BENCH_LISTED({"select", "top_blocks/r32/n131072/k2048"})};
