/* The metadata of a step. Each call has inputs and outputs of its own. */
#include "tool/bench/bench.h"

enum { TOPK = 2048, PAGE_SIZE = 64, CONTEXT = 32768, COLUMNS = CONTEXT / PAGE_SIZE };
enum { PAGES = 1 << 16, SAMPLES = 4 };

/* One call's share of the first dimension. */
static hipkv_tensor share(const bench_case *bench, hipkv_tensor tensor, int64_t call) {
    const int64_t rows = tensor.shape[0] / bench->calls;
    return bench_rows(tensor, call * rows, rows);
}

static hipkv_tensor new_vector(bench_case *bench, hipkv_dtype dtype, int64_t length) {
    return BENCH_TENSOR(bench, dtype, bench->calls * length);
}

/* Each row is drawn from [0, bound). */
static hipkv_tensor new_matrix(bench_case *bench, int64_t rows, int64_t columns, int64_t bound) {
    return generate_distinct(BENCH_TENSOR(bench, HIPKV_INT32, bench->calls * rows, columns), bound,
                             1);
}

/* From `least` to half the context more. The mirror keeps them. */
static hipkv_tensor new_lengths(bench_case *bench, int64_t requests, int64_t least) {
    const hipkv_tensor lengths = new_vector(bench, HIPKV_INT32, requests);
    for (int64_t i = 0; i < lengths.shape[0]; i++)
        set_index(&lengths, i, 0, least + random_below(CONTEXT / 2));
    return bench_upload(lengths);
}

#define TABLE_OF(rows) (&HIPKV_MAKE(hipkv_block_table, .pages = (rows), .page_size = PAGE_SIZE))

static void run_kpool_fit(bench_case *bench) {
    enum { WIDTH = 2176, VALID = 2051 };
    const int64_t rows = bench_shrink(bench, bench->values[0], 16);
    bench_choose_calls(bench, rows * (WIDTH + TOPK) * 4);
    const hipkv_tensor indices = new_matrix(bench, rows, WIDTH, VALID);
    const hipkv_tensor out = BENCH_TENSOR(bench, HIPKV_INT32, indices.shape[0], TOPK);
    hipkv_kpool_fit_args args = HIPKV_MAKE(hipkv_kpool_fit_args, .topk_tokens = TOPK);
    BENCH_TIME(bench,
               (args.indices = share(bench, indices, bench->call),
                args.out = share(bench, out, bench->call), hipkv_kpool_fit(&args, &bench->launch)));
    BENCH_FOR_SAMPLES (bench, row, out.shape[0], 32) {
        args.indices = bench_download(bench_rows(indices, row, 1));
        args.out = bench_rows(out, row, 1);
        reference_kpool_fit(&args, NULL);
        bench_compare(bench, args.out);
    }
    bench_copy_floor(bench, rows * (WIDTH + TOPK) * 2);
}

static void run_advance_step(bench_case *bench) {
    const int64_t requests = bench_shrink(bench, bench->values[0], 64);
    bench_choose_calls(bench, requests * 64);
    const hipkv_tensor pages = new_matrix(bench, requests, COLUMNS, PAGES);
    const hipkv_tensor sampled = new_matrix(bench, requests, 1, PAGES);
    const hipkv_tensor seq_lens = new_lengths(bench, requests, 1);
    const hipkv_tensor tokens = new_vector(bench, HIPKV_INT64, requests);
    const hipkv_tensor positions = new_vector(bench, HIPKV_INT64, requests);
    const hipkv_tensor slots = new_vector(bench, HIPKV_INT64, requests);
#define ADVANCE(call)                                                                              \
    HIPKV_MAKE(hipkv_advance_step_args, .table = TABLE_OF(share(bench, pages, call)),              \
               .sampled = share(bench, sampled, call), .seq_lens = share(bench, seq_lens, call),   \
               .tokens = share(bench, tokens, call), .positions = share(bench, positions, call),   \
               .slots = share(bench, slots, call))
    BENCH_TIME(bench, hipkv_advance_step(&ADVANCE(bench->call), &bench->launch));
    /* Every replay has advanced every request, and the first tells how often. */
    const int64_t before = get_index(&seq_lens, 0, 0);
    bench_download(bench_rows(seq_lens, 0, 1));
    const int64_t steps = get_index(&seq_lens, 0, 0) - before;
    set_index(&seq_lens, 0, 0, before);
    for (int64_t i = 0; i < seq_lens.shape[0]; i++)
        set_index(&seq_lens, i, 0, get_index(&seq_lens, i, 0) + steps - 1);
    for (int call = 0; call < bench->calls && !bench->options->no_check; call++) {
        const hipkv_advance_step_args args = ADVANCE(call);
        bench_download(args.table->pages);
        bench_download(args.sampled);
        reference_advance_step(&args, NULL);
        bench_compare(bench, args.seq_lens);
        bench_compare(bench, args.tokens);
        bench_compare(bench, args.positions);
        bench_compare(bench, args.slots);
    }
}

static void run_transform(bench_case *bench) {
    const int64_t tiles = bench_shrink(bench, bench->values[0], 40), columns = bench->values[1];
    const int64_t padded = (tiles + 127) / 128 * 128;
    int64_t entries = columns;
    while (entries % 128)
        entries *= 2;
    bench_choose_calls(bench, (tiles * columns + padded * entries) * 4);
    const hipkv_tensor pages = new_matrix(bench, tiles, columns, PAGES);
    const hipkv_tensor out =
        BENCH_TENSOR(bench, HIPKV_INT32, bench->calls * entries / 128, 128, padded);
#define TRANSFORM(call)                                                                            \
    HIPKV_MAKE(hipkv_block_table_transform_args, .pages = share(bench, pages, call),               \
               .out = share(bench, out, call), .num_heads = 3, .head = 1)
    BENCH_TIME(bench, hipkv_block_table_transform(&TRANSFORM(bench->call), &bench->launch));
    BENCH_FOR_SAMPLES (bench, call, bench->calls, SAMPLES) {
        const hipkv_block_table_transform_args args = TRANSFORM(call);
        bench_download(args.pages);
        reference_block_table_transform(&args, NULL);
        bench_compare(bench, args.out);
    }
}

static void run_index_to_slot(bench_case *bench) {
    const int64_t rows = bench_shrink(bench, bench->values[1], 8);
    bench_choose_calls(bench, rows * (2 * TOPK + COLUMNS) * 4);
    const hipkv_tensor pages = new_matrix(bench, rows, COLUMNS, PAGES);
    const hipkv_tensor indices = new_matrix(bench, rows, TOPK, CONTEXT);
    const hipkv_tensor slots = BENCH_TENSOR(bench, HIPKV_INT32, indices.shape[0], TOPK);
#define MAP(first, count)                                                                          \
    HIPKV_MAKE(hipkv_index_to_slot_args, .flags = bench->values[0] ? HIPKV_SLOTS_COMPACT : 0,      \
               .table = TABLE_OF(bench_rows(pages, first, count)),                                 \
               .indices = bench_rows(indices, first, count),                                       \
               .slots = bench_rows(slots, first, count))
    BENCH_TIME(bench, hipkv_index_to_slot(&MAP(bench->call * rows, rows), &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, slots.shape[0], 32) {
        const hipkv_index_to_slot_args args = MAP(row, 1);
        bench_download(args.table->pages);
        bench_download(args.indices);
        reference_index_to_slot(&args, NULL);
        bench_compare(bench, args.slots);
    }
    bench_copy_floor(bench, rows * TOPK * 4);
}

static void run_slot_mapping(bench_case *bench) {
    const int64_t requests = bench_shrink(bench, bench->values[0], 16);
    const int64_t tokens = bench_shrink(bench, bench->values[1], 256);
    bench_choose_calls(bench, tokens * 8);
    const hipkv_tensor pages = new_matrix(bench, requests, COLUMNS, PAGES);
    const hipkv_tensor seq_lens = new_lengths(bench, requests, CONTEXT / 2);
    const hipkv_tensor indptr = BENCH_TENSOR(bench, HIPKV_INT32, requests + 1);
    const hipkv_tensor slots = new_vector(bench, HIPKV_INT64, tokens);
    for (int64_t r = 0; r <= requests; r++)
        set_index(&indptr, r, 0, r * tokens / requests);
    bench_upload(indptr);
#define MAP_STEP(call)                                                                             \
    HIPKV_MAKE(hipkv_slot_mapping_args, .table = TABLE_OF(share(bench, pages, call)),              \
               .seq_lens = share(bench, seq_lens, call), .query_indptr = indptr,                   \
               .slots = share(bench, slots, call))
    BENCH_TIME(bench, hipkv_slot_mapping(&MAP_STEP(bench->call), &bench->launch));
    BENCH_FOR_SAMPLES (bench, call, bench->calls, SAMPLES) {
        const hipkv_slot_mapping_args args = MAP_STEP(call);
        bench_download(args.table->pages);
        reference_slot_mapping(&args, NULL);
        bench_compare(bench, args.slots);
    }
}

/* A prefill: whole pages, in any order. */
static void run_slice_table(bench_case *bench) {
    const int64_t tokens = bench_shrink(bench, bench->values[0], 256);
    bench_choose_calls(bench, tokens * 8);
    const hipkv_tensor slots = new_vector(bench, HIPKV_INT64, tokens);
    const hipkv_tensor count = new_vector(bench, HIPKV_INT32, 1);
    const hipkv_tensor slices =
        BENCH_TENSOR(bench, HIPKV_INT32, INT64_C(3) * bench->calls, tokens / PAGE_SIZE + 2);
    for (int64_t i = 0, page = 0; i < slots.shape[0]; i++) {
        page = i % PAGE_SIZE ? page : random_below(PAGES);
        set_index(&slots, i, 0, page * PAGE_SIZE + i % PAGE_SIZE);
    }
    bench_upload(slots);
#define SLICE(call)                                                                                \
    HIPKV_MAKE(hipkv_slice_table_args, .slots = share(bench, slots, call),                         \
               .slices = share(bench, slices, call), .count = share(bench, count, call),           \
               .page_size = PAGE_SIZE)
    BENCH_TIME(bench, hipkv_slice_table(&SLICE(bench->call), &bench->launch));
    BENCH_FOR_SAMPLES (bench, call, bench->calls, SAMPLES) {
        const hipkv_slice_table_args args = SLICE(call);
        reference_slice_table(&args, NULL);
        bench_compare(bench, args.slices);
        bench_compare(bench, args.count);
    }
}

const bench_family bench_kpool_fit = {
    "kpool_fit/t#", run_kpool_fit,
    BENCH_LISTED({"core", "kpool_fit/t1"}, {"core", "kpool_fit/t4096"})};

const bench_family bench_advance_step = {"advance_step/b#", run_advance_step,
                                         BENCH_LISTED({"core", "advance_step/b256"})};

const bench_family bench_block_table_transform = {
    "block_table_transform/t#x#", run_transform,
    BENCH_LISTED({"core", "block_table_transform/t280x256"})};

const bench_family bench_index_to_slot = {
    "index_to_slot/(dense|compact)/t#", run_index_to_slot,
    BENCH_LISTED({"metadata", "index_to_slot/dense/t1"}, {"metadata", "index_to_slot/dense/t64"},
                 {"metadata", "index_to_slot/dense/t4096"},
                 {"metadata", "index_to_slot/compact/t4096"})};

const bench_family bench_slot_mapping = {
    "slot_mapping/b#/t#", run_slot_mapping,
    BENCH_LISTED({"metadata", "slot_mapping/b256/t256"}, {"metadata", "slot_mapping/b16/t8192"})};

const bench_family bench_slice_table = {
    "slice_table/t#", run_slice_table,
    BENCH_LISTED({"metadata", "slice_table/t256"}, {"metadata", "slice_table/t8192"})};
