#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "check.h"
#include "harness/draws.h"

TestSuite(topk, .fini = mirror_free_all);

typedef enum {
    NORMAL,
    EQUAL,
    CLUSTERED,
    FEW_VALUES,
    ANY_BITS,
    EXTREMES,
    RISING,
    FALLING,
    ON_EDGES,
    HEAVY_TAILED,
    SMALL_TIES,
    MASKED,
    PLATEAU,
    KINDS
} score_kind;

static float draw_score(score_kind kind, int64_t column) {
    static const float extremes[] = {NAN,     -NAN,     INFINITY,     -INFINITY,     0.0F, -0.0F,
                                     FLT_MAX, -FLT_MAX, FLT_TRUE_MIN, -FLT_TRUE_MIN, -0.0F};
    float any = 0;
    switch (kind) {
    case NORMAL: return (float)random_normal();
    case EQUAL: return -3;
    case CLUSTERED: return 1 + (float)random_below(700) * FLT_EPSILON;
    case FEW_VALUES: return (float)(random_below(7) - 3);
    case ANY_BITS: random_bytes(&any, sizeof any); return any;
    case EXTREMES: return extremes[random_below(COUNT_OF(extremes))];
    case FALLING: return -(float)column;
    /* The first round's bins have a width of a power of two. */
    case ON_EDGES:
        return (float)(random_below(2049) - 1024) / 1024 *
               (1 + (float)ONE_OF(-1, 0, 1) * FLT_EPSILON);
    case HEAVY_TAILED: return (float)exp(20 * random_normal());
    /* With the width, a tie grows from a few scores to more than can be ranked. */
    case SMALL_TIES: return (float)(round(random_normal() * 32) / 32);
    case MASKED: return random_below(50) ? -1e30F : (float)random_normal();
    /* No sample of a long row falls on it. */
    case PLATEAU: return column < 2500 ? 1e6F : (float)random_normal();
    default: return (float)column;
    }
}

static float *score_at(const hipkv_topk_args *args, int64_t row, int64_t column) {
    return host_element(&args->scores, row, column, 0);
}

/* Row r has scores of kind first + r. */
static hipkv_topk_args new_topk(score_kind first, tensor_layout layout, int64_t rows, int64_t width,
                                int64_t k) {
    const hipkv_topk_args args =
        HIPKV_MAKE(hipkv_topk_args, .scores = NEW_TENSOR(HIPKV_FP32, layout, rows, width),
                   .indices = NEW_TENSOR(layout % 2 ? HIPKV_INT64 : HIPKV_INT32, layout, rows, k));
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < width; column++)
            *score_at(&args, row, column) = draw_score((first + row) % KINDS, column);
    return args;
}

static void add_top_scores(hipkv_topk_args *args, tensor_layout layout) {
    args->top_scores =
        NEW_TENSOR(HIPKV_FP32, layout, args->indices.shape[0], args->indices.shape[1]);
}

static hipkv_launch run(const hipkv_topk_args *args) {
    const hipkv_launch launch = NEW_LAUNCH(topk, args);
    ASSERT_AGREES(topk, args, &launch);
    return launch;
}

/* The row holds `count` indices from `first` on, then -1. */
static void assert_run(const hipkv_topk_args *args, int64_t row, int64_t first, int64_t count) {
    for (int64_t i = 0; i < args->indices.shape[1]; i++)
        cr_assert_eq(get_index(&args->indices, row, i), i < count ? first + i : -1);
}

Test(topk, every_distribution_width_and_k_is_exact) {
    static const int64_t shapes[][2] = {{1, 1},        {31, 192},     {513, 512},   {2051, 2051},
                                        {8192, 512},   {8193, 4096},  {20000, 1},   {32768, 2048},
                                        {32769, 2176}, {70001, 4096}, {5000, 4095}, {0, 4}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        const tensor_layout layout = i % LAYOUT_COUNT;
        hipkv_topk_args args = new_topk(NORMAL, layout, KINDS, shapes[i][0], shapes[i][1]);
        run(&args);
        add_top_scores(&args, layout);
        args.flags = HIPKV_TOPK_BY_SCORE;
        run(&args);
        mirror_free_all();
    }
}

/* The long row's first and latest keys lie in different segments. */
Test(topk, first_and_latest_keys_are_chosen_whatever_they_score) {
    FOR_EACH (int64_t, width, 30, 70000) {
        hipkv_topk_args args = new_topk(EQUAL, LAYOUT_DENSE, 1, width, 6);
        args.starts = NEW_INDICES(HIPKV_INT32, 4);
        args.ends = NEW_INDICES(HIPKV_INT32, width - 6);
        args.first_keys = 2;
        args.latest_keys = 3;
        *score_at(&args, 0, 4) = *score_at(&args, 0, width - 7) = NAN;
        *score_at(&args, 0, 14) = 1;
        add_top_scores(&args, LAYOUT_DENSE);
        run(&args);
        const int64_t expected[] = {0, 1, 10, width - 13, width - 12, width - 11};
        for (int i = 0; i < 6; i++) {
            cr_assert_eq(get_index(&args.indices, 0, i), expected[i]);
            cr_assert_eq(get_value(&args.top_scores, 0, i, 0), i == 2 ? 1 : INFINITY);
        }
    }
}

Test(topk, many_short_rows_with_ranges) {
    enum { ROWS = 140, WIDTH = 8192 };
    hipkv_topk_args args = new_topk(NORMAL, LAYOUT_DENSE, ROWS, WIDTH, 256);
    args.starts = fill_distinct(NEW_TENSOR(HIPKV_INT64, LAYOUT_STRIDED, ROWS), ROWS);
    args.ends = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS), WIDTH + 1);
    set_index(&args.starts, 0, 0, 0);
    set_index(&args.ends, 0, 0, WIDTH);
    run(&args);
    args.flags = HIPKV_TOPK_BY_SCORE;
    args.live_count = new_count(20);
    run(&args);
    assert_run(&args, 20, 0, 0);
}

/* Dense fp32 rows have kernels of their own, and the count of rows sets the size of a block or a
 * cluster. Those past the first are not live. */
Test(topk, dense_rows_are_exact_in_blocks_and_clusters_of_every_size) {
    static const int64_t shapes[][3] = {
        {700, 8000, 2048}, {700, 3000, 7},     {KINDS, 8192, 2048}, {KINDS, 30000, 512},
        {60, 30000, 4096}, {100, 30000, 2048}, {30, 65536, 1024},   {KINDS, 130000, 2048}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        hipkv_topk_args args = new_topk(NORMAL, LAYOUT_DENSE, KINDS, shapes[i][1], shapes[i][2]);
        args.scores.shape[0] = shapes[i][0];
        args.indices = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, shapes[i][0], shapes[i][2]);
        args.live_count = new_count(KINDS);
        run(&args);
        mirror_free_all();
    }
    for (score_kind kind = 0; kind < KINDS; kind++) {
        const hipkv_topk_args args = new_topk(kind, LAYOUT_DENSE, 1, 100000, 2048);
        run(&args);
        mirror_free_all();
    }
}

Test(topk, long_rows_keep_the_right_set) {
    enum { WIDTH = 262144, K = 2048 };
    hipkv_topk_args args = new_topk(EQUAL, LAYOUT_DENSE, 4, WIDTH, K);
    const hipkv_tensor order =
        fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 4, WIDTH), WIDTH);
    for (int row = 0; row < 4; row++)
        for (int i = 0; i < WIDTH; i++)
            *score_at(&args, row, i) = 1 + (float)get_index(&order, row, i) * FLT_EPSILON;
    run(&args);
    for (int row = 0; row < 4; row++)
        for (int i = 0; i < K; i++)
            cr_assert_geq(get_index(&order, row, get_index(&args.indices, row, i)), 260096);
}

Test(topk, rows_of_up_to_a_million_have_as_many_parts_as_they_need) {
    hipkv_topk_args args = new_topk(FEW_VALUES, LAYOUT_DENSE, 4, 1 << 20, 4096);
    args.starts = NEW_INDICES(HIPKV_INT32, 0, 7, 1000001, 1);
    args.ends = NEW_INDICES(HIPKV_INT32, 1 << 20, 100000, 1001000, 300000);
    add_top_scores(&args, LAYOUT_DENSE);
    run(&args);
}

static int count_launches(const hipkv_topk_args *args) {
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    ASSERT_SUCCESS(hipkv_topk(args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    return plan.num_kernels;
}

/* The rows that are not live keep the device busy, so each live one has a single block. */
Test(topk, one_block_reads_a_long_row_of_any_distribution_in_one_launch) {
    enum { ROWS = 700, WIDTH = 120000 };
    FOR_EACH (int64_t, k, 100, 2048, 4096) {
        hipkv_topk_args args = new_topk(NORMAL, LAYOUT_DENSE, KINDS, WIDTH, k);
        args.scores.shape[0] = ROWS;
        args.indices = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS, k);
        args.live_count = new_count(KINDS);
        cr_assert_eq(count_launches(&args), 1);
        run(&args);
        if (k == 100) { /* each half of a score is one in a 16-bit type */
            args.scores = (hipkv_tensor){
                args.scores.data, HIPKV_BF16, 2, {ROWS, WIDTH}, {INT64_C(2) * WIDTH, 1}};
            run(&args);
        }
        mirror_free_all();
    }
}

Test(topk, no_row_takes_more_than_two_launches) {
    FOR_EACH (int64_t, width, 40000, 1 << 20, HIPKV_MAX_SCORES)
        cr_assert_leq(count_launches(&HIPKV_MAKE(
                          hipkv_topk_args, .scores = hipkv_tensor_2d(NULL, HIPKV_FP32, 1, width),
                          .indices = hipkv_tensor_2d(NULL, HIPKV_INT32, 1, HIPKV_MAX_TOPK))),
                      2);
}

static int compare_ints(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

Test(topk, any_order_gives_the_same_set) {
    enum { K = 280 };
    FOR_EACH (int64_t, width, 300, 70000) {
        hipkv_topk_args args = new_topk(FEW_VALUES, LAYOUT_DENSE, 1, width, K);
        args.flags = HIPKV_TOPK_ANY_ORDER;
        args.ids = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 1, width), 2 * width);
        const hipkv_launch launch = NEW_LAUNCH(topk, &args);
        mirror_upload();
        ASSERT_SUCCESS(hipkv_topk(&args, &launch));
        int32_t chosen[K];
        memcpy(chosen, mirror_download(args.indices.data, sizeof chosen), sizeof chosen);
        qsort(chosen, K, sizeof *chosen, compare_ints);
        reference_topk(&args, &launch);
        cr_assert_arr_eq(chosen, mirror_host(args.indices.data), sizeof chosen);
    }
}

Test(topk, cases_worked_out_on_paper) {
    hipkv_topk_args args = new_topk(EQUAL, LAYOUT_DENSE, 1, 4096, 512);
    fill_value(args.scores, NAN);
    *score_at(&args, 0, 7) = 1;
    *score_at(&args, 0, 9) = 2;
    run(&args);
    for (int i = 0; i < 512; i++)
        cr_assert_eq(get_index(&args.indices, 0, i), i == 0 ? 7 : i == 1 ? 9 : -1);

    args = new_topk(RISING, LAYOUT_DENSE, 3, 8, 8);
    args.ends = NEW_INDICES(HIPKV_INT32, 5, 0, -1);
    run(&args);
    for (int row = 0; row < 3; row++)
        assert_run(&args, row, 0, row == 0 ? 5 : 0);

    FOR_EACH (int64_t, length, 0, 3, 1024, 1025, 8448) {
        args = new_topk(RISING, LAYOUT_DENSE, 1, 8448, 512);
        args.ends = NEW_INDICES(HIPKV_INT32, length);
        run(&args);
        assert_run(&args, 0, length > 512 ? length - 512 : 0, length);
    }

    args = new_topk(EQUAL, LAYOUT_DENSE, 1, 8192, 2048);
    for (int repeat = 0; repeat < 100; repeat++)
        ASSERT_AGREES(topk, &args, NULL);
    assert_run(&args, 0, 0, 2048);
}

Test(topk, the_rows_of_a_request_end_causally) {
    hipkv_topk_args args = new_topk(NORMAL, LAYOUT_DENSE, 9, 40, 64);
    fill_normal(args.scores, 1);
    args.rows_per_request = 3;
    args.ends = NEW_INDICES(HIPKV_INT32, 40, 1, 0);
    run(&args);
    for (int row = 0; row < 9; row++)
        assert_run(&args, row, 0, row < 3 ? 38 + row : row == 5);
}

Test(topk, garbage_ranges_are_clipped_and_noted) {
    hipkv_topk_args args = new_topk(NORMAL, LAYOUT_DENSE, 8, 100, 16);
    const int64_t huge = (INT64_C(1) << 32) + 5;
    args.starts = NEW_INDICES(HIPKV_INT64, -1, INT64_MIN, 50, 0, 90, huge, 0, INT64_MAX);
    args.ends = NEW_INDICES(HIPKV_INT64, 200, 50, 40, INT64_MIN, 101, 50, huge, INT64_MAX);
    const hipkv_launch launch = run(&args);
    ASSERT_FAULT(&launch, HIPKV_FAULT_LENGTH, 4, 0);
    FOR_EACH (int64_t, row, 0, 1, 2, 3, 5, 7)
        assert_run(&args, row, 0, 0);
}

Test(topk, ids_break_ties_and_give_the_order) {
    FOR_EACH (int64_t, width, 300, 40000) {
        hipkv_topk_args args = new_topk(EQUAL, LAYOUT_DENSE, 5, width, 280);
        args.ids = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_STRIDED, 5, width), 2 * width);
        for (int64_t i = 0; i < width; i += 7)
            set_index(&args.ids, i % 5, i, i % 2 ? -1 - i : INT32_MAX - i);
        for (int64_t i = 0; i < width; i += 3)
            set_index(&args.ids, 2, i, -1);
        add_top_scores(&args, LAYOUT_PADDED);
        FOR_EACH (uint32_t, flags, 0, HIPKV_TOPK_BY_SCORE) {
            args.flags = flags;
            run(&args);
        }
    }
}

/* One for each request, from `least` to `most` or garbage. */
static hipkv_tensor any_bounds(int64_t requests, int64_t least, int64_t most) {
    const hipkv_tensor bounds = any_vector(requests);
    for (int64_t i = 0; i < requests; i++)
        set_index(&bounds, i, 0,
                  one_in(5) ? garbage(most + 1) : least + random_below(most - least + 1));
    return optional(bounds);
}

Test(topk, any_call_agrees_with_the_reference) {
    for (int seed = 0; seed < 120; seed++) {
        random_seed(seed);
        const int64_t together = ONE_OF(1, 1, 2, 3), requests = any_size(4);
        const int64_t rows = requests * together, width = any_size(seed % 4 ? 9000 : 100000);
        const int64_t k = 1 + any_size(HIPKV_MAX_TOPK - 1);
        hipkv_topk_args args =
            HIPKV_MAKE(hipkv_topk_args, .rows_per_request = together > 1 ? together : seed % 2,
                       .flags = one_in(2) ? HIPKV_TOPK_BY_SCORE : 0);
        const hipkv_dtype dtype =
            (hipkv_dtype)ONE_OF(HIPKV_FP32, HIPKV_FP32, HIPKV_BF16, HIPKV_FP16);
        args.scores = any_tensor(dtype, 2, (int64_t[]){rows, width});
        args.starts = any_bounds(requests, 0, width / 4);
        args.ends = any_bounds(requests, width / 2, width);
        args.indices = any_matrix(rows, k);
        args.top_scores = optional(any_tensor(HIPKV_FP32, 2, (int64_t[]){rows, k}));
        args.live_count = any_live_count(rows);
        if (one_in(3))
            args.ids = any_tensor(HIPKV_INT32, 2, (int64_t[]){rows, width});
        if (!args.ids.dtype && one_in(3)) {
            args.first_keys = (int32_t)random_below(k + 1);
            args.latest_keys = (int32_t)random_below(k + 1 - args.first_keys);
        }
        for (int64_t row = 0; row < rows; row++) {
            const score_kind kind = (score_kind)random_below(KINDS);
            for (int64_t column = 0; column < width; column++) {
                if (dtype == HIPKV_FP32)
                    *score_at(&args, row, column) = draw_score(kind, column);
                else if (kind == ANY_BITS)
                    random_bytes(host_element(&args.scores, row, column, 0), 2);
                else
                    set_value(&args.scores, row, column, 0, draw_score(kind, column));
                if (args.ids.dtype)
                    set_index(&args.ids, row, column,
                              one_in(8) ? garbage(width) : random_below(width));
            }
        }
        const hipkv_launch launch = NEW_LAUNCH(topk, &args);
        const char *problem = MIRROR_RUN(topk, &args, &launch);
        cr_assert_null(problem, "seed %d: %s", seed, problem);
        mirror_free_all();
    }
}

/* Context parallelism: rank r has the tokens r, r + RANKS and so on. */
Test(topk, the_top_of_each_ranks_top_is_the_global_top) {
    enum { RANKS = 4, OWNED = 500, K = 700 };
    const hipkv_topk_args whole = new_topk(FEW_VALUES, LAYOUT_DENSE, 1, RANKS * OWNED, K);
    run(&whole);
    hipkv_topk_args ranks = new_topk(EQUAL, LAYOUT_DENSE, RANKS, 0, K);
    ranks.scores = (hipkv_tensor){whole.scores.data, HIPKV_FP32, 2, {RANKS, OWNED}, {1, RANKS}};
    add_top_scores(&ranks, LAYOUT_DENSE);
    run(&ranks);
    int32_t *ids = mirror_host(ranks.indices.data);
    for (int i = 0; i < RANKS * K; i++)
        ids[i] = ids[i] < 0 ? -1 : ids[i] * RANKS + i / K;
    hipkv_topk_args merge = new_topk(EQUAL, LAYOUT_DENSE, 1, 0, K);
    merge.scores = hipkv_tensor_2d(ranks.top_scores.data, HIPKV_FP32, 1, RANKS * K);
    merge.ids = hipkv_tensor_2d(ranks.indices.data, HIPKV_INT32, 1, RANKS * K);
    run(&merge);
    cr_assert_arr_eq(mirror_host(merge.indices.data), mirror_host(whole.indices.data),
                     K * sizeof(int32_t));
}

Test(topk, scores_past_two_gib_are_reached) {
    enum { ROWS = 8193, WIDTH = 65536, K = 1024, LENGTH = 40000 };
    const int step = has_small_sizes() ? 16 : 1;
    const int64_t rows = ROWS / step + (step > 1);
    hipkv_topk_args args = new_topk(EQUAL, LAYOUT_DENSE, rows, 0, K);
    args.scores = hipkv_tensor_2d(mirror_alloc_unwatched(sizeof(float) * (ROWS + step) * WIDTH),
                                  HIPKV_FP32, rows, (int64_t)WIDTH * step);
    args.ends = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows);
    memset(mirror_host(args.ends.data), 0, (size_t)rows * sizeof(int32_t));
    FOR_EACH (int64_t, row, 0, rows / 2, rows - 1) {
        mirror_watch(device_element(&args.scores, row, 0, 0), LENGTH * sizeof(float));
        for (int i = 0; i < LENGTH; i++)
            *score_at(&args, row, i) = i == 5 ? 100 : draw_score(NORMAL, i);
        set_index(&args.ends, row, 0, LENGTH);
    }
    args.flags = HIPKV_TOPK_BY_SCORE;
    cr_assert_leq(run(&args).workspace_bytes, 16 << 20);
    cr_assert_eq(get_index(&args.indices, rows - 1, 0), 5);
}

Test(topk, a_graph_replays_at_other_lengths) {
    hipkv_topk_args args = new_topk(NORMAL, LAYOUT_DENSE, 1, 100000, 64);
    args.ends = NEW_INDICES(HIPKV_INT32, 100);
    hipkv_launch launch = NEW_LAUNCH(topk, &args);
    hipStream_t stream = NULL;
    hipGraph_t graph = NULL;
    hipGraphExec_t replay = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    launch.stream = stream;
    HIP_MUST(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    ASSERT_SUCCESS(hipkv_topk(&args, &launch));
    HIP_MUST(hipStreamEndCapture(stream, &graph));
    HIP_MUST(hipGraphInstantiateWithFlags(&replay, graph, 0));
    FOR_EACH (int64_t, length, 100000, 100, 100000) {
        set_index(&args.ends, 0, 0, length);
        fill_normal(args.scores, 1);
        /* Scratch that a call had freed would now be one of these guarded buffers. */
        for (size_t bytes = 256; bytes <= 1 << 20; bytes *= 2)
            mirror_alloc(bytes);
        mirror_upload();
        HIP_MUST(hipGraphLaunch(replay, stream));
        reference_topk(&args, &launch);
        ASSERT_NONE(mirror_difference());
    }
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipGraphDestroy(graph));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(topk, bad_arguments_are_named_and_no_rows_need_no_memory) {
    const hipkv_topk_args good = new_topk(NORMAL, LAYOUT_DENSE, 2, 40000, 8);
    hipkv_launch launch = NEW_LAUNCH(topk, &good);
#define REFUSED(change, status, fragment)                                                          \
    do {                                                                                           \
        hipkv_topk_args args = good;                                                               \
        change;                                                                                    \
        ASSERT_REFUSED(HIPKV_ERROR_##status, fragment, hipkv_topk(&args, &launch));                \
    } while (0)
    REFUSED(args.indices.shape[1] = 4097, UNSUPPORTED, "is 4097; expected at most 4096");
    REFUSED(args.scores.dtype = HIPKV_FP8_E4M3, UNSUPPORTED, "scores has type fp8_e4m3");
    REFUSED(args.flags = HIPKV_TOPK_BY_SCORE | HIPKV_TOPK_ANY_ORDER, ARGUMENT, "and for any order");
    REFUSED(args.first_keys = -1, ARGUMENT, "first_keys is -1");
    REFUSED((args.first_keys = 5, args.latest_keys = 4), ARGUMENT, "latest_keys is 4");
    REFUSED((args.latest_keys = 1, args.ids = args.scores, args.ids.dtype = HIPKV_INT32),
            UNSUPPORTED, "expected no first_keys or latest_keys");
    REFUSED(args.scores.shape[1] = HIPKV_MAX_SCORES + 1, UNSUPPORTED, "the width of scores is");
    REFUSED(args.rows_per_request = 3, ARGUMENT, "a divisor of the 2 rows");
    REFUSED(args.ends = NEW_INDICES(HIPKV_INT32, 1), ARGUMENT, "ends has shape [1]");
    REFUSED(launch.workspace_bytes--, WORKSPACE, "launch.workspace");
    ASSERT_SUCCESS(hipkv_topk(&HIPKV_MAKE(hipkv_topk_args,
                                          .scores = hipkv_tensor_2d(NULL, HIPKV_FP32, 0, 1 << 20),
                                          .indices = hipkv_tensor_2d(NULL, HIPKV_INT32, 0, 8)),
                              NULL));
}
