#include "harness/samples.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local uint64_t random_state;

void random_seed(uint64_t seed) {
    random_state = seed;
}

/* SplitMix64, by Steele, Lea and Flood. */
uint64_t random_bits(void) {
    uint64_t bits = random_state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31;
}

int64_t random_below(int64_t bound) {
    return (int64_t)(random_bits() % (uint64_t)bound);
}

double random_normal(void) {
    const uint64_t bits = random_bits();
    const double radius = sqrt(-2 * log(((double)(bits >> 32) + 1) * 0x1p-32));
    return radius * cos(2 * M_PI * (uint32_t)bits * 0x1p-32);
}

void random_bytes(void *host, size_t bytes) {
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        const uint64_t bits = random_bits();
        if (bytes - at >= sizeof bits)
            memcpy((char *)host + at, &bits, sizeof bits);
        else
            memcpy((char *)host + at, &bits, bytes - at);
    }
}

void random_distinct(int64_t *numbers, int64_t count, int64_t bound) {
    uint8_t *taken = must_calloc((size_t)bound / 8 + 1, 1);
    for (int64_t i = 0; i < count && i < bound;) {
        const int64_t number = random_below(bound);
        if (!(taken[number / 8] >> number % 8 & 1))
            numbers[i++] = number;
        taken[number / 8] |= 1U << number % 8;
    }
    free(taken);
}

hipkv_tensor new_tensor(hipkv_dtype dtype, tensor_layout layout, int rank, const int64_t *shape) {
    hipkv_tensor tensor = {.dtype = dtype, .rank = rank};
    int64_t stride = layout == LAYOUT_STRIDED ? 2 : 1;
    for (int i = rank - 1; i >= 0; i--) {
        tensor.shape[i] = shape[i];
        tensor.strides[i] = stride;
        stride *= shape[i];
        if (layout == LAYOUT_PADDED)
            stride = stride / 16 * 16 + 32;
        if (layout == LAYOUT_MISALIGNED)
            stride = (stride + 2) | 1;
    }
    const size_t size = hipkv_dtype_size(dtype);
    char *start = mirror_alloc((size_t)stride * size);
    tensor.data = layout == LAYOUT_MISALIGNED ? start + size : start;
    return tensor;
}

hipkv_tensor allocate_unwatched(hipkv_tensor tensor) {
    tensor.data = mirror_alloc_unwatched((size_t)(tensor.shape[0] * tensor.strides[0]) *
                                         hipkv_dtype_size(tensor.dtype));
    return tensor;
}

hipkv_tensor new_indices(hipkv_dtype dtype, int64_t count, const int64_t *values) {
    const hipkv_tensor tensor = NEW_TENSOR(dtype, LAYOUT_DENSE, count);
    for (int64_t i = 0; i < count; i++)
        set_index(&tensor, i, 0, values[i]);
    return tensor;
}

typedef void element_filler(hipkv_dtype dtype, void *at, double parameter);

static hipkv_tensor fill(hipkv_tensor tensor, element_filler *fill_element, double parameter) {
    const int last = tensor.rank - 1;
    const int64_t step = stride_of(&tensor, last) * (int64_t)hipkv_dtype_size(tensor.dtype);
    for (int64_t i = 0; i < (last > 0 ? tensor.shape[0] : 1); i++)
        for (int64_t j = 0; j < (last > 1 ? tensor.shape[1] : 1); j++) {
            char *row = host_element(&tensor, i, j, 0);
            for (int64_t k = 0; k < tensor.shape[last]; k++)
                fill_element(tensor.dtype, row + k * step, parameter);
        }
    return tensor;
}

static void write_bits(hipkv_dtype dtype, void *at, double unused) {
    (void)unused;
    random_bytes(at, hipkv_dtype_size(dtype));
}

static void write_normal(hipkv_dtype dtype, void *at, double deviation) {
    write_number(dtype, at, deviation * random_normal());
}

hipkv_tensor fill_bits(hipkv_tensor tensor) {
    return fill(tensor, write_bits, 0);
}

hipkv_tensor fill_normal(hipkv_tensor tensor, double deviation) {
    return fill(tensor, write_normal, deviation);
}

hipkv_tensor fill_value(hipkv_tensor tensor, double value) {
    return fill(tensor, write_number, value);
}

hipkv_tensor fill_distinct(hipkv_tensor indices, int64_t bound) {
    const bool is_vector = indices.rank == 1;
    const int64_t count = indices.shape[indices.rank - 1];
    int64_t *numbers = must_calloc((size_t)count, sizeof *numbers);
    for (int64_t row = 0; row < (is_vector ? 1 : indices.shape[0]); row++) {
        random_distinct(numbers, count, bound);
        for (int64_t i = 0; i < count; i++)
            set_index(&indices, is_vector ? i : row, i, numbers[i]);
    }
    free(numbers);
    return indices;
}

static void *new_copy(const void *value, size_t bytes) {
    void *device = mirror_alloc(bytes);
    memcpy(mirror_host(device), value, bytes);
    return device;
}

int32_t *new_count(int32_t count) {
    return new_copy(&count, sizeof count);
}

float *new_scale(float scale) {
    return new_copy(&scale, sizeof scale);
}

hipkv_fault *new_fault(void) {
    return new_copy(&(hipkv_fault){0}, sizeof(hipkv_fault));
}

hipkv_launch new_launch(size_t workspace_bytes) {
    void *workspace = mirror_alloc_unwatched(workspace_bytes);
    if (workspace_bytes)
        HIP_MUST(hipMemsetAsync(workspace, MIRROR_SENTINEL, workspace_bytes, NULL));
    return HIPKV_MAKE(hipkv_launch, .workspace = workspace, .workspace_bytes = workspace_bytes,
                      .fault = new_fault());
}

hipkv_cache describe_cache(hipkv_format format, hipkv_dtype dtype, int32_t page_size,
                           int64_t num_pages) {
    hipkv_format_info info = HIPKV_INIT(hipkv_format_info);
    if (format == HIPKV_FORMAT_PLAIN || hipkv_get_format_info(format, 0, &info))
        info = (hipkv_format_info){.nope_dim = 512, .rope_dim = 64};
    return HIPKV_MAKE(hipkv_cache, .format = format,
                      .dtype = layout_of(format).has_e2m1 ? HIPKV_UINT8 : dtype,
                      .page_size = page_size, .num_pages = num_pages, .nope_dim = info.nope_dim,
                      .rope_dim = info.rope_dim);
}

void allocate_cache(hipkv_cache *cache, int misalignment) {
    const size_t offset = (size_t)misalignment * hipkv_dtype_size(cache->dtype);
    cache->data = (char *)mirror_alloc(offset + cache_bytes(cache)) + offset;
}

void watch_cache_row(const hipkv_cache *cache, int64_t slot) {
    enum { MARGIN = 64 };
    mirror_watch(cache_row(cache, slot) - MARGIN, MARGIN + cache_row_bytes(cache) + MARGIN);
    if (cache_bytes_apart(cache))
        mirror_watch(cache_row_scales(cache, slot) - MARGIN,
                     MARGIN + cache_bytes_apart(cache) + MARGIN);
}
