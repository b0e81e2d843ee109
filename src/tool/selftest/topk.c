#include <math.h>

#include "harness/probe.h"
#include "tool/selftest/selftest.h"

/* With so many rows, one block reads all segments of the only live one. */
static const char *check_whole_row(hipkv_dtype dtype) {
    const int rows = 2 * current_device().compute_units;
    hipkv_topk_args args = HIPKV_MAKE(
        hipkv_topk_args, .scores = fill_normal(NEW_TENSOR(dtype, LAYOUT_DENSE, 1, 70000), 1),
        .indices = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows, 20), .live_count = new_count(1));
    args.scores = (hipkv_tensor){args.scores.data, dtype, 2, {rows, 70000}, {0, 1}};
    const hipkv_launch launch = NEW_LAUNCH(topk, &args);
    return MIRROR_RUN(topk, &args, &launch);
}

/* A row of several parts, a short one and an empty one; with many ties, and some NaN. */
static const char *selftest_topk(void) {
    enum { ROWS = 3, WIDTH = 33000, K = 300 };
    const hipkv_tensor scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, ROWS, WIDTH);
    float *host = mirror_host(scores.data);
    for (int i = 0; i < ROWS * WIDTH; i++)
        host[i] = i % 97 ? (float)(random_below(999) - 500) : NAN;
    hipkv_topk_args args =
        HIPKV_MAKE(hipkv_topk_args, .scores = scores, .starts = NEW_INDICES(HIPKV_INT32, 3, 5, 0),
                   .ends = NEW_INDICES(HIPKV_INT32, WIDTH, 200, -1),
                   .indices = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS, K),
                   .top_scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, ROWS, K));
    const hipkv_launch launch = NEW_LAUNCH(topk, &args);
    RETURN_PROBLEM(MIRROR_RUN(topk, &args, &launch));
    args.flags = HIPKV_TOPK_BY_SCORE;
    args.ids = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS, WIDTH), WIDTH);
    RETURN_PROBLEM(MIRROR_RUN(topk, &args, &launch));
    args.scores = fill_normal(NEW_TENSOR(HIPKV_FP16, LAYOUT_DENSE, ROWS, WIDTH), 1);
    RETURN_PROBLEM(MIRROR_RUN(topk, &args, &launch));
    RETURN_PROBLEM(check_whole_row(HIPKV_BF16));
    return check_whole_row(HIPKV_FP32);
}

const selftest topk_selftests[] = {SELFTEST(topk), {0}};
