/* Slice update, page moves and the merge. */
#include "tool/bench/bench.h"

enum { SAMPLES = 8 };

/* n tokens of 4,096 bytes, in slices that each fill a random page of 32. */
static void run_slice_update(bench_case *bench) {
    enum { WIDTH = 2048, PAGE_SIZE = 32 };
    const int64_t rows = bench_shrink(bench, bench->values[0], 40), bytes = rows * WIDTH * 2;
    const int64_t slices = (rows + PAGE_SIZE - 1) / PAGE_SIZE;
    const int64_t calls = bench_choose_calls(bench, 2 * bytes), total = calls * slices;
    hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = PAGE_SIZE,
                   .num_pages = total + bench_pool_rows() / 4 / PAGE_SIZE, .nope_dim = WIDTH);
    cache.data = bench_alloc(bench, cache_bytes(&cache));
    const hipkv_tensor source =
        generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, calls * rows, WIDTH), 0, 1);
    const hipkv_tensor pages =
        fill_distinct(BENCH_TENSOR(bench, HIPKV_INT32, total), cache.num_pages);
    const hipkv_tensor tables = BENCH_TENSOR(bench, HIPKV_INT32, 3 * calls, slices);
    for (int64_t i = 0; i < total; i++) {
        const int64_t top = i / slices * 3, slice = i % slices, left = rows - slice * PAGE_SIZE;
        set_index(&tables, top, slice, get_index(&pages, i, 0) * PAGE_SIZE);
        set_index(&tables, top + 1, slice, slice * PAGE_SIZE);
        set_index(&tables, top + 2, slice, left < PAGE_SIZE ? left : PAGE_SIZE);
    }
    bench_upload(tables);
    const hipkv_tensor count = BENCH_TENSOR(bench, HIPKV_INT32, 1);
    set_index(&count, 0, 0, slices);
    bench_upload(count);

#define ARGS_FOR_CALL(call)                                                                        \
    HIPKV_MAKE(hipkv_slice_update_args, .cache = &cache, .live_count = count.data,                 \
               .source = bench_rows(source, (call) * rows, rows),                                  \
               .slices = bench_rows(tables, (call) * INT64_C(3), 3))
    BENCH_TIME(bench, hipkv_slice_update(&ARGS_FOR_CALL(bench->call), &bench->launch));
    BENCH_FOR_SAMPLES (bench, i, total, SAMPLES) {
        hipkv_slice_update_args args = ARGS_FOR_CALL(i / slices);
        args.slices.data = device_element(&args.slices, 0, i % slices, 0);
        args.slices.shape[1] = 1;
        const int64_t length = get_index(&args.slices, 2, 0);
        bench_download(bench_rows(args.source, get_index(&args.slices, 1, 0), length));
        reference_slice_update(&args, NULL);
        bench_compare(bench, hipkv_tensor_2d(cache_row(&cache, get_index(&args.slices, 0, 0)),
                                             HIPKV_BF16, length, WIDTH));
    }
    bench_copy_floor(bench, bytes);
}

/* p pages of 64 rows of 1,152 bytes, between random pages of one pool. */
static void run_copy_pages(bench_case *bench) {
    enum { WIDTH = 576 };
    const int32_t page_size = (int32_t)bench_shrink(bench, 64, 4);
    const int64_t pairs = bench_shrink(bench, bench->values[0], 4),
                  bytes = pairs * page_size * WIDTH * 2;
    const int64_t total = pairs * bench_choose_calls(bench, 2 * bytes);
    const int64_t least = bench_pool_rows() / 64, num_pages = 2 * total > least ? 2 * total : least;
    const hipkv_tensor memory =
        generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, num_pages, page_size, WIDTH), 0, 1);
    const hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .data = memory.data, .num_pages = num_pages,
                                       .page_size = page_size, .row_bytes = 2 * WIDTH);
    const hipkv_tensor pages =
        generate_distinct(BENCH_TENSOR(bench, HIPKV_INT64, 2 * total), num_pages, 1);

#define ARGS_FOR_PAIRS(first, count)                                                               \
    HIPKV_MAKE(hipkv_copy_pages_args, .source = &pool, .destination = &pool,                       \
               .source_pages = bench_rows(pages, first, count),                                    \
               .destination_pages = bench_rows(pages, total + (first), count))
    BENCH_TIME(bench,
               hipkv_copy_pages(&ARGS_FOR_PAIRS(bench->call * pairs, pairs), &bench->launch));
    bench_download(pages);
    BENCH_FOR_SAMPLES (bench, i, total, SAMPLES) {
        bench_download(bench_rows(memory, get_index(&pages, i, 0), 1));
        reference_copy_pages(&ARGS_FOR_PAIRS(i, 1), NULL);
        bench_compare(bench, bench_rows(memory, get_index(&pages, total + i, 0), 1));
    }
    bench_copy_floor(bench, bytes);
}

/* Each tensor holds the rows of all calls, part after part, and then the results. */
typedef struct merge_workload {
    int64_t parts, rows;
    hipkv_tensor outs, lses, sinks;
    hipkv_tensor part_outs[HIPKV_MAX_MERGE_PARTS], part_lses[HIPKV_MAX_MERGE_PARTS];
    hipkv_merge_attention_args args;
} merge_workload;

static const hipkv_merge_attention_args *merge_args(merge_workload *w, int64_t first,
                                                    int64_t count) {
    for (int64_t i = 0; i < w->parts; i++, first += w->rows) {
        w->part_outs[i] = bench_rows(w->outs, first, count);
        w->part_lses[i] = bench_rows(w->lses, first, count);
    }
    w->args = HIPKV_MAKE(hipkv_merge_attention_args, .part_outs = w->part_outs,
                         .part_lses = w->part_lses, .num_parts = w->parts, .sinks = w->sinks,
                         .out = bench_rows(w->outs, first, count),
                         .lse = bench_rows(w->lses, first, count));
    return &w->args;
}

/* n parts of t rows and h heads of 512 bf16, with sinks and LSE. */
static void run_merge_attention(bench_case *bench) {
    enum { DIM = 512, MAX_HEADS = 1024 };
    const int64_t parts = bench->values[0], heads = bench_shrink(bench, bench->values[1], 4);
    if (parts > HIPKV_MAX_MERGE_PARTS || heads > MAX_HEADS)
        bench_fail(bench, "it takes up to %d parts and %d heads", HIPKV_MAX_MERGE_PARTS, MAX_HEADS);
    const int64_t rows = bench_shrink(bench, bench->values[2], 2);
    const int64_t bytes = (parts + 1) * rows * heads * DIM * 2;
    merge_workload w = {.parts = parts, .rows = rows * bench_choose_calls(bench, bytes)};
    const int64_t total = (parts + 1) * w.rows;
    w.outs = generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, total, heads, DIM), 0, 1);
    w.lses = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, total, heads), 0, 1);
    w.sinks = bench_download(generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, heads), 0, 1));
    BENCH_TIME(bench,
               hipkv_merge_attention(merge_args(&w, bench->call * rows, rows), &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w.rows, SAMPLES) {
        const hipkv_merge_attention_args *args = merge_args(&w, row, 1);
        for (int64_t i = 0; i < parts; i++) {
            bench_download(args->part_outs[i]);
            bench_download(args->part_lses[i]);
        }
        reference_merge_attention(args, NULL);
        bench_compare(bench, args->out);
        bench_compare(bench, args->lse);
    }
    bench_copy_floor(bench, bytes / 2);
}

const bench_family bench_slice_update = {"slice_update/n#", run_slice_update,
                                         BENCH_LISTED({"core", "slice_update/n16384"})};

const bench_family bench_copy_pages = {"copy_pages/p#", run_copy_pages,
                                       BENCH_LISTED({"cache", "copy_pages/p1024"})};

const bench_family bench_merge_attention = {
    "merge_attention/n#/h#/t#", run_merge_attention,
    BENCH_LISTED({"cache", "merge_attention/n2/h16/t4096"})};
