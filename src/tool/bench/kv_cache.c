/* Keys and values of 8 heads of 128, in bf16, to and from n distinct random slots of an ordinary
 * cache. The cache is bf16, or e4m3 with one scale, or with a scale for each token and head. */
#include "reference/kv_cache.h"
#include "tool/bench/bench.h"

enum { HEADS = 8, HEAD_DIM = 128, PAGE_SIZE = 32, SAMPLES = 3 };

#define PATTERN "/mha-(nhd|hnd|paged|shuffled|combined)(|-fp8|-fp8-token)/n#"

/* The tensors hold the rows of all calls. */
typedef struct workload {
    hipkv_kv_cache cache;
    hipkv_tensor slots, halves[KV_HALVES];
    int64_t rows, bytes; /* in one call; the mean of those read and those written */
} workload;

static void *new_half(bench_case *bench, const hipkv_kv_cache *cache) {
    const int64_t page =
        (int64_t)(kv_bytes(cache, KV_KEYS) / hipkv_dtype_size(cache->dtype)) / cache->num_pages;
    return generate_normal(BENCH_TENSOR(bench, cache->dtype, cache->num_pages, page), 0, 1).data;
}

static hipkv_tensor new_scales(bench_case *bench, const hipkv_kv_cache *cache) {
    return generate_normal(
        bench->values[1] == 1 ? BENCH_TENSOR(bench, HIPKV_FP32, 1)
                              : BENCH_TENSOR(bench, HIPKV_FP32, cache->num_pages, HEADS, PAGE_SIZE),
        0.9F, 0.01F);
}

static workload new_workload(bench_case *bench) {
    const bool is_fp8 = bench->values[1] > 0;
    workload w = {.rows = bench_shrink(bench, bench->values[2], 16)};
    w.bytes = w.rows * HEADS * HEAD_DIM * (is_fp8 ? 3 : 4);
    const int64_t total = w.rows * bench_choose_calls(bench, 2 * w.bytes);
    w.cache = HIPKV_MAKE(
        hipkv_kv_cache, .layout = HIPKV_KV_NHD + (int32_t)bench->values[0],
        .dtype = is_fp8 ? HIPKV_FP8_E4M3 : HIPKV_BF16, .page_size = PAGE_SIZE,
        .num_pages =
            ((total > bench_pool_rows() ? total : bench_pool_rows()) + PAGE_SIZE - 1) / PAGE_SIZE,
        .num_heads = HEADS, .key_dim = HEAD_DIM);
    w.cache.keys = new_half(bench, &w.cache);
    if (w.cache.layout != HIPKV_KV_COMBINED)
        w.cache.values = new_half(bench, &w.cache);
    if (is_fp8) {
        w.cache.key_scales = new_scales(bench, &w.cache);
        w.cache.value_scales = new_scales(bench, &w.cache);
    }
    w.slots = generate_distinct(BENCH_TENSOR(bench, HIPKV_INT64, total),
                                w.cache.num_pages * PAGE_SIZE, 1);
    for (kv_half half = 0; half < KV_HALVES; half++)
        w.halves[half] =
            generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, total, HEADS, HEAD_DIM), 0, 1);
    return w;
}

#define ARGS_FOR_ROWS(type, w, first, count)                                                       \
    HIPKV_MAKE(type, .cache = &(w).cache, .slots = bench_rows((w).slots, first, count),            \
               .keys = bench_rows((w).halves[KV_KEYS], first, count),                              \
               .values = bench_rows((w).halves[KV_VALUES], first, count))

/* Fetches what the slot holds, and its scales. */
static void download_slot(const hipkv_kv_cache *cache, int64_t slot) {
    for (kv_half half = 0; half < KV_HALVES; half++) {
        const char *first = kv_element(cache, half, slot, 0, 0);
        const char *last = kv_element(cache, half, slot, HEADS - 1, HEAD_DIM - 1);
        mirror_download(first, (size_t)(last - first) + hipkv_dtype_size(cache->dtype));
        for (int head = 0; head < HEADS && cache->key_scales.data; head++)
            mirror_download(kv_scale(cache, half, slot, head), sizeof(float));
    }
}

static double stored_value(const hipkv_kv_cache *cache, int64_t slot, int i) {
    const kv_half half = (kv_half)(i / HEAD_DIM / HEADS);
    const int head = i / HEAD_DIM % HEADS;
    return read_number(cache->dtype,
                       mirror_host(kv_element(cache, half, slot, head, i % HEAD_DIM))) *
           get_scale((const float *)kv_scale(cache, half, slot, head));
}

static void run_write(bench_case *bench) {
    const workload w = new_workload(bench);
    BENCH_TIME(bench,
               hipkv_kv_set(&ARGS_FOR_ROWS(hipkv_kv_set_args, w, bench->call * w.rows, w.rows),
                            &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w.slots.shape[0], SAMPLES) {
        const hipkv_kv_set_args args = ARGS_FOR_ROWS(hipkv_kv_set_args, w, row, 1);
        bench_download(args.slots);
        bench_download(args.keys);
        bench_download(args.values);
        const int64_t slot = get_index(&args.slots, 0, 0);
        double found[KV_HALVES * HEADS * HEAD_DIM];
        download_slot(&w.cache, slot);
        for (int i = 0; i < COUNT_OF(found); i++)
            found[i] = stored_value(&w.cache, slot, i);
        reference_kv_set(&args, NULL);
        for (int i = 0; i < COUNT_OF(found); i++)
            bench_compare_value(bench, found[i], stored_value(&w.cache, slot, i));
    }
    bench_copy_floor(bench, w.bytes);
}

static void run_gather(bench_case *bench) {
    const workload w = new_workload(bench);
    BENCH_TIME(bench,
               hipkv_kv_get(&ARGS_FOR_ROWS(hipkv_kv_get_args, w, bench->call * w.rows, w.rows),
                            &bench->launch));
    BENCH_FOR_SAMPLES (bench, row, w.slots.shape[0], SAMPLES) {
        const hipkv_kv_get_args args = ARGS_FOR_ROWS(hipkv_kv_get_args, w, row, 1);
        bench_download(args.slots);
        download_slot(&w.cache, get_index(&args.slots, 0, 0));
        reference_kv_get(&args, NULL);
        bench_compare(bench, args.keys);
        bench_compare(bench, args.values);
    }
    bench_copy_floor(bench, w.bytes);
}

const bench_family bench_kv_write = {"write" PATTERN, run_write,
                                     BENCH_LISTED({"cache", "write/mha-nhd/n16384"})};

const bench_family bench_kv_gather = {"gather" PATTERN, run_gather,
                                      BENCH_LISTED({"kv", "gather/mha-nhd/n16384"})};
