/* Cases share a few large allocations, since making GiBs anew takes longer than timing them. */
#include "tool/bench/bench.h"

enum { MAX_CHUNKS = 64, ALIGNMENT = 1024 };
static const size_t CHUNK_BYTES = (size_t)6 << 30;

static struct {
    char *start;
    size_t bytes, used;
} chunks[MAX_CHUNKS];

void bench_release_all(void) {
    for (int i = 0; i < MAX_CHUNKS; i++)
        chunks[i].used = 0;
}

static void add_chunk(bench_case *bench, int index, size_t least) {
    size_t available = 0, total = 0;
    HIP_MUST(hipMemGetInfo(&available, &total));
    if (index == MAX_CHUNKS || least > available / 16 * 15)
        bench_fail(bench, "it needs %zu MiB more, and the device has %zu free", least >> 20,
                   available >> 20);
    const size_t roomy = CHUNK_BYTES < available / 2 ? CHUNK_BYTES : available / 2;
    chunks[index].bytes = least > roomy ? least : roomy;
    /* A mirror starts just past its guard, and an engine's tensors start on more than that. */
    char *start = mirror_alloc_unwatched(chunks[index].bytes + ALIGNMENT);
    chunks[index].start = start + -(uintptr_t)start % ALIGNMENT;
}

void *bench_alloc(bench_case *bench, size_t bytes) {
    bytes += -bytes % ALIGNMENT;
    int i = 0;
    while (i < MAX_CHUNKS && chunks[i].start && bytes > chunks[i].bytes - chunks[i].used)
        i++;
    if (i == MAX_CHUNKS || !chunks[i].start)
        add_chunk(bench, i, bytes);
    chunks[i].used += bytes;
    return chunks[i].start + chunks[i].used - bytes;
}

hipkv_tensor bench_tensor(bench_case *bench, hipkv_dtype dtype, int rank, const int64_t *shape) {
    hipkv_tensor tensor = {.dtype = dtype, .rank = rank};
    int64_t elements = 1;
    for (int i = rank - 1; i >= 0; i--) {
        tensor.shape[i] = shape[i];
        tensor.strides[i] = elements;
        if (__builtin_mul_overflow(elements, shape[i], &elements) || elements >> 56)
            bench_fail(bench, "a tensor is too large");
    }
    tensor.data = bench_alloc(bench, (size_t)elements * hipkv_dtype_size(dtype));
    return tensor;
}

hipkv_tensor bench_rows(hipkv_tensor tensor, int64_t first, int64_t count) {
    tensor.data = device_element(&tensor, first, 0, 0);
    tensor.shape[0] = count;
    return tensor;
}

static size_t span_of(const hipkv_tensor *tensor) {
    int64_t elements = 1;
    for (int i = 0; i < tensor->rank; i++) {
        if (tensor->shape[i] == 0)
            return 0;
        elements += (tensor->shape[i] - 1) * stride_of(tensor, i);
    }
    return (size_t)elements * hipkv_dtype_size(tensor->dtype);
}

hipkv_tensor bench_upload(hipkv_tensor tensor) {
    HIP_MUST(hipMemcpy(tensor.data, mirror_host(tensor.data), span_of(&tensor), hipMemcpyDefault));
    return tensor;
}

hipkv_tensor bench_download(hipkv_tensor tensor) {
    if (span_of(&tensor))
        mirror_download(tensor.data, span_of(&tensor));
    return tensor;
}

void bench_download_cache_row(const hipkv_cache *cache, int64_t slot) {
    mirror_download(cache_row(cache, slot), cache_row_bytes(cache));
    if (cache_bytes_apart(cache))
        mirror_download(cache_row_scales(cache, slot), cache_bytes_apart(cache));
    if (cache->scale)
        mirror_download(cache->scale, sizeof *cache->scale);
}

/* In the order of BENCH_FORMATS. */
static const struct {
    hipkv_format format;
    hipkv_dtype dtype;
    int nope_dim, rope_dim;
} formats[] = {{HIPKV_FORMAT_PLAIN, HIPKV_BF16, 512, 0},
               {HIPKV_FORMAT_PLAIN, HIPKV_BF16, 512, 64},
               {HIPKV_FORMAT_PLAIN, HIPKV_FP16, 512, 0},
               {HIPKV_FORMAT_PLAIN, HIPKV_FP16, 512, 64},
               {HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3, 512, 0},
               {HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3, 512, 64},
               {HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 512, 64},
               {HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FP8_E4M3, 448, 64},
               {HIPKV_FORMAT_PLAIN, HIPKV_BF16, 256, 0},
               {HIPKV_FORMAT_PLAIN, HIPKV_BF16, 256, 64},
               {HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3, 256, 0},
               {HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3, 256, 64},
               {HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3_FNUZ, 512, 64},
               {HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE, HIPKV_FP8_E4M3, 512, 0},
               {HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE, HIPKV_FP8_E4M3, 512, 0},
               {HIPKV_FORMAT_DEEPSEEK_V41, HIPKV_FP8_E4M3, 448, 64},
               {HIPKV_FORMAT_DEEPSEEK_V41_FP4, HIPKV_UINT8, 448, 64},
               {HIPKV_FORMAT_DEEPSEEK_V41_SPLIT, HIPKV_FP8_E4M3, 448, 64},
               {HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT, HIPKV_UINT8, 448, 64}};

hipkv_cache bench_describe_cache(int64_t format, int64_t rows) {
    enum { PAGE_SIZE = 64 };
    return HIPKV_MAKE(hipkv_cache, .format = formats[format].format, .dtype = formats[format].dtype,
                      .page_size = PAGE_SIZE, .num_pages = (rows + PAGE_SIZE - 1) / PAGE_SIZE,
                      .nope_dim = formats[format].nope_dim, .rope_dim = formats[format].rope_dim);
}

void bench_fill_cache(bench_case *bench, hipkv_cache *cache) {
    cache->data = bench_alloc(bench, cache_bytes(cache));
    generate_cache(cache);
    if (cache->format == HIPKV_FORMAT_PLAIN && hipkv_dtype_size(cache->dtype) == 1)
        cache->scale = generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, 1), 0.9F, 0).data;
}
