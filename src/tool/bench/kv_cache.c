/* Keys and values of 8 heads of 128, in bf16, to and from n distinct random slots of an ordinary
 * cache, or runs of slots that fill random pages. The cache is bf16, or e4m3 with one scale, or
 * with a scale for each token and head. */
#include "reference/kv_cache.h"
#include "harness/probe.h"
#include "probes/scatter_floor.h"
#include "tool/bench/bench.h"

enum {
    HEADS = HK_SCATTER_HEADS,
    HEAD_DIM = HK_SCATTER_WIDTH,
    PAGE_SIZE = HK_SCATTER_PAGE,
    SAMPLES = 3
};
enum { RANDOM_SLOTS, RUNS, OFFSET_RUNS, RUN_OFFSET = 5 };

#define PATTERN "/mha-(nhd|hnd|paged|shuffled|combined)(|-fp8|-fp8-token)/n#(|/runs|/offset-runs)"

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

static hipkv_tensor new_slots(bench_case *bench, int64_t count, int64_t num_pages) {
    const hipkv_tensor slots = BENCH_TENSOR(bench, HIPKV_INT64, count);
    if (bench->values[3] == RANDOM_SLOTS)
        return generate_distinct(slots, num_pages * PAGE_SIZE, 1);
    const hipkv_tensor pages = bench_download(
        generate_distinct(BENCH_TENSOR(bench, HIPKV_INT64, num_pages), num_pages, 1));
    for (int64_t row = 0, at = bench->values[3] == OFFSET_RUNS ? RUN_OFFSET : 0; row < count;
         row++, at++)
        set_index(&slots, row, 0,
                  get_index(&pages, at / PAGE_SIZE % num_pages, 0) * PAGE_SIZE + at % PAGE_SIZE);
    return bench_upload(slots);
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
    w.slots = new_slots(bench, total, w.cache.num_pages);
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

static hipkv_status launch_scatter_floor(const bench_case *bench, const workload *w,
                                         bool is_gather) {
    if (bench->launch.plan)
        return HIPKV_SUCCESS;
    const int64_t first = bench->call * w->rows;
    const int32_t size = (int32_t)hipkv_dtype_size(w->cache.dtype);
    const int adjacent_rows = w->cache.layout == HIPKV_KV_SHUFFLED ? 16 / size : PAGE_SIZE;
    const hk_scatter_floor_params params = {
        .cached_keys = w->cache.keys,
        .cached_values = w->cache.values,
        .keys = device_element(&w->halves[KV_KEYS], first, 0, 0),
        .values = device_element(&w->halves[KV_VALUES], first, 0, 0),
        .slots = (const int64_t *)w->slots.data + first,
        .element_bytes = size,
        .log2_adjacent_rows = __builtin_ctz((unsigned)adjacent_rows),
        .is_gather = is_gather};
    HIP_MUST(probe_launch(&hk_scatter_floor_kernel, w->rows, &params,
                          &HIPKV_MAKE(hipkv_launch, .stream = bench->launch.stream)));
    return HIPKV_SUCCESS;
}

/* The layouts with an x scatter a lone token over many cache lines, which no copy has to do. */
static void time_floor(bench_case *bench, const workload *w, bool is_gather) {
    const bool has_x =
        w->cache.layout == HIPKV_KV_ROCM_PAGED || w->cache.layout == HIPKV_KV_SHUFFLED;
    if (!has_x || bench->values[3] != RANDOM_SLOTS) {
        bench_copy_floor(bench, w->bytes);
    } else if (!bench->options->no_floor) {
        bench_case floor = *bench;
        BENCH_TIME(&floor, launch_scatter_floor(&floor, w, is_gather));
        bench->result.floor_us = floor.result.us;
    }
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
    time_floor(bench, &w, false);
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
    time_floor(bench, &w, true);
}

const bench_family bench_kv_write = {
    "write" PATTERN, run_write,
    BENCH_LISTED({"cache", "write/mha-nhd/n16384"}, {"cache", "write/mha-paged/n8192/runs"},
                 {"cache", "write/mha-shuffled/n8192/runs"}, {"kv", "write/mha-shuffled/n16384"})};

const bench_family bench_kv_gather = {
    "gather" PATTERN, run_gather,
    BENCH_LISTED({"kv", "gather/mha-nhd/n16384"}, {"kv", "gather/mha-paged/n8192/runs"})};
