/* MLA rows to and from n distinct random slots. mla_set and mla_get keep the rows' type; write and
 * gather have bf16 outside the cache; rope also rotates the key and h query heads. */
#include "tool/bench/bench.h"

enum { NOPE_DIM = 512, ROPE_DIM = 64, PAGE_SIZE = 64, SAMPLES = 32 };

/* The tensors hold the rows of all calls. */
typedef struct workload {
    hipkv_cache cache;
    hipkv_tensor slots, nope, rope, query, query_out;
    hipkv_rotation rotation;
    int64_t rows, bytes; /* in one call; the mean of those read and those written */
} workload;

static workload new_workload(bench_case *bench, hipkv_cache cache, hipkv_dtype dtype,
                             int64_t heads) {
    workload w = {.cache = cache, .rows = bench_shrink(bench, bench->values[1], 64)};
    const int64_t size = (int64_t)hipkv_dtype_size(dtype);
    const int64_t outside = (cache.nope_dim + cache.rope_dim) * size;
    w.bytes =
        w.rows * ((outside + (int64_t)cache_row_bytes(&cache)) / 2 + heads * cache.rope_dim * size);
    const int64_t total = w.rows * bench_choose_calls(bench, 2 * w.bytes);
    w.cache.num_pages =
        ((total > bench_pool_rows() ? total : bench_pool_rows()) + PAGE_SIZE - 1) / PAGE_SIZE;
    bench_fill_cache(bench, &w.cache);
    if (w.cache.scale)
        mirror_download(w.cache.scale, sizeof *w.cache.scale);
    w.slots = generate_distinct(BENCH_TENSOR(bench, HIPKV_INT64, total), cache_slots(&w.cache), 1);
    w.nope = generate_normal(BENCH_TENSOR(bench, dtype, total, cache.nope_dim), 0, 1);
    if (cache.rope_dim)
        w.rope = generate_normal(BENCH_TENSOR(bench, dtype, total, cache.rope_dim), 0, 1);
    return w;
}

static workload new_copy(bench_case *bench) {
    const hipkv_dtype dtype =
        (hipkv_dtype[]){HIPKV_BF16, HIPKV_FP16, HIPKV_FP8_E4M3}[bench->values[0]];
    return new_workload(bench,
                        HIPKV_MAKE(hipkv_cache, .dtype = dtype, .page_size = PAGE_SIZE,
                                   .nope_dim = NOPE_DIM, .rope_dim = ROPE_DIM),
                        dtype, 0);
}

static workload new_conversion(bench_case *bench, int64_t heads) {
    return new_workload(bench, bench_describe_cache(bench->values[0], 0), HIPKV_BF16, heads);
}

/* An absent tensor stays so. */
static hipkv_tensor rows_of(hipkv_tensor tensor, int64_t first, int64_t count) {
    return tensor.data ? bench_rows(tensor, first, count) : tensor;
}

#define ARGS_FOR_ROWS(type, w, first, count)                                                       \
    HIPKV_MAKE(type, .cache = &(w)->cache, .slots = rows_of((w)->slots, first, count),             \
               .nope = rows_of((w)->nope, first, count), .rope = rows_of((w)->rope, first, count))

typedef struct set_call {
    hipkv_mla_set_args args;
    hipkv_rotation rotation;
} set_call;

static const hipkv_mla_set_args *set_args(set_call *call, const workload *w, int64_t first,
                                          int64_t count) {
    *call = (set_call){ARGS_FOR_ROWS(hipkv_mla_set_args, w, first, count), w->rotation};
    call->rotation.positions = rows_of(w->rotation.positions, first, count);
    call->args.query = rows_of(w->query, first, count);
    call->args.query_out = rows_of(w->query_out, first, count);
    call->args.rotation = w->rotation.pairing ? &call->rotation : NULL;
    return &call->args;
}

static void time_set(bench_case *bench, const workload *w) {
    set_call call;
    BENCH_TIME(bench,
               hipkv_mla_set(set_args(&call, w, bench->call * w->rows, w->rows), &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w->slots.shape[0], SAMPLES) {
        const hipkv_mla_set_args *args = set_args(&call, w, row, 1);
        bench_download(args->slots);
        bench_download(args->nope);
        if (args->rope.data)
            bench_download(args->rope);
        if (args->rotation) {
            bench_download(call.rotation.positions);
            bench_download(
                bench_rows(call.rotation.cos_sin, get_index(&call.rotation.positions, 0, 0), 1));
            bench_download(args->query);
        }
        reference_mla_set(args, NULL);
        bench_compare_cache_row(bench, &w->cache, get_index(&args->slots, 0, 0));
        if (args->rotation)
            bench_compare(bench, args->query_out);
    }
    bench_copy_floor(bench, w->bytes);
}

static void time_get(bench_case *bench, const workload *w) {
    BENCH_TIME(bench,
               hipkv_mla_get(&ARGS_FOR_ROWS(hipkv_mla_get_args, w, bench->call * w->rows, w->rows),
                             &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w->slots.shape[0], SAMPLES) {
        const hipkv_mla_get_args args = ARGS_FOR_ROWS(hipkv_mla_get_args, w, row, 1);
        bench_download(args.slots);
        bench_download_cache_row(&w->cache, get_index(&args.slots, 0, 0));
        reference_mla_get(&args, NULL);
        bench_compare(bench, args.nope);
        if (args.rope.data)
            bench_compare(bench, args.rope);
    }
    bench_copy_floor(bench, w->bytes);
}

static void run_set(bench_case *bench) {
    const workload w = new_copy(bench);
    time_set(bench, &w);
}

static void run_get(bench_case *bench) {
    const workload w = new_copy(bench);
    time_get(bench, &w);
}

static void run_write(bench_case *bench) {
    const workload w = new_conversion(bench, 0);
    time_set(bench, &w);
}

static void run_gather(bench_case *bench) {
    const workload w = new_conversion(bench, 0);
    time_get(bench, &w);
}

static void run_rotate(bench_case *bench) {
    const int64_t heads = bench->values[2];
    workload w = new_conversion(bench, heads);
    const int64_t total = w.slots.shape[0], num_positions = bench_pool_rows() / 32;
    const hipkv_tensor positions = BENCH_TENSOR(bench, HIPKV_INT64, total);
    for (int64_t row = 0; row < total; row++)
        set_index(&positions, row, 0, random_below(num_positions));
    w.rotation = HIPKV_MAKE(
        hipkv_rotation, .pairing = HIPKV_PAIRING_ADJACENT, .positions = bench_upload(positions),
        .cos_sin = generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, num_positions, ROPE_DIM), 0, 1));
    w.query = generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, total, heads, ROPE_DIM), 0, 1);
    w.query_out = BENCH_TENSOR(bench, HIPKV_BF16, total, heads, ROPE_DIM);
    time_set(bench, &w);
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

const bench_family bench_mla_write = {
    "write/" BENCH_FORMATS "/n#", run_write,
    BENCH_LISTED({"cache", "write/fp8-656/n64"}, {"cache", "write/fp8-656/n65536"},
                 {"cache", "write/dsv4-584/n65536"}, {"cache", "write/glm-528/n65536"},
                 {"cache", "write/dsv41-528/n65536"}, {"cache", "write/dsv41-288/n65536"})};

const bench_family bench_mla_rotate = {"write/" BENCH_FORMATS "/n#/rope/h#", run_rotate,
                                       BENCH_LISTED({"rope", "write/fp8-656/n64/rope/h16"},
                                                    {"rope", "write/fp8-656/n16384/rope/h16"})};

const bench_family bench_mla_gather = {"gather/" BENCH_FORMATS "/n#", run_gather,
                                       BENCH_LISTED({"cache", "gather/fp8-656/n65536"},
                                                    {"cache", "gather/dsv41-528/n65536"},
                                                    {"cache", "gather/dsv41-288/n65536"})};
