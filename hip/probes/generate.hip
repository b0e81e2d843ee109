// Random inputs, made on the device because benchmark pools hold GiBs.
#include "probes/generate.h"

#include "device/entry.h"
#include "device/formats/16bit.h"
#include "device/indices.h"
#include "probes/random.h"

namespace hipkv {

static_assert(HK_GENERATE_RUN == PIECE_WIDTH);

// Rounds toward zero, and never gives NaN.
HK_DEVICE uint32_t byte_of(hipkv_dtype dtype, float value) {
    if (dtype == HIPKV_UINT8)
        return (uint32_t)float_min(float_max(value, 0), 255);
    if (dtype == HIPKV_FP8_E5M2)
        return pack_fp16(value, 0) >> 8;
    const uint32_t half = pack_fp16(value * (dtype == HIPKV_FP8_E4M3 ? 0x1p-8F : 0x1p-7F), 0);
    const uint32_t magnitude = lesser((half & 0x7FFF) >> 7, 0x7EU);
    return magnitude ? (half >> 8 & 0x80) | magnitude : 0;
}

HK_DEVICE void store_number(hipkv_dtype dtype, char *to, float value) {
    if (dtype == HIPKV_FP32)
        store(to, value);
    else if (hk_dtype_bytes(dtype) == 2)
        store(to, (uint16_t)pack_16bit(dtype, value, 0));
    else
        store(to, (uint8_t)byte_of(dtype, value));
}

__global__ void HK_LAUNCH_BOUNDS(HK_GENERATE_THREADS, 1)
    generate_normal(HK_KERNEL_ARGUMENT hk_generate_normal_params p, int64_t first_block) {
    const int64_t thread = begin_block(p, first_block) * HK_GENERATE_THREADS + thread_index();
    const int64_t pieces = (p.shape[2] + PIECE_WIDTH - 1) / PIECE_WIDTH;
    const int64_t row = thread / pieces, column = thread % pieces * PIECE_WIDTH;
    if (row >= p.shape[0] * p.shape[1])
        return;
    piece values;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++) {
        const uint64_t bits = random_at(p.seed, (thread * PIECE_WIDTH + i) / 2);
        values.at[i] = p.mean + p.deviation * normal_of((uint32_t)(bits >> i % 2 * 32));
    }
    char *to = element_at(p.out, row / p.shape[1], row % p.shape[1], column);
    if (p.out.is_packed && hk_dtype_bytes(p.out.dtype) == 2)
        return store(to, encode_16bit(p.out.dtype, values));
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++)
        if (column + i < p.shape[2])
            store_number(p.out.dtype, to + i * p.out.strides[2], values.at[i]);
}

__global__ void HK_LAUNCH_BOUNDS(HK_GENERATE_THREADS, 1)
    generate_distinct(HK_KERNEL_ARGUMENT hk_generate_distinct_params p, int64_t first_block) {
    const int64_t thread = begin_block(p, first_block) * HK_GENERATE_THREADS + thread_index();
    const int64_t row = thread / p.columns, column = thread % p.columns;
    if (row >= p.rows)
        return;
    int64_t index = -1;
    if (column < p.bound)
        index = row % p.runs * p.bound + permuted(random_at(p.seed, row), column, p.bound);
    store_index(p.out, row, column, index);
}

} // namespace hipkv

hk_kernel hk_generate_normal_kernel =
    HK_KERNEL("generate_normal", HK_GENERATE_THREADS, 0, hipkv::generate_normal);
hk_kernel hk_generate_distinct_kernel =
    HK_KERNEL("generate_distinct", HK_GENERATE_THREADS, 0, hipkv::generate_distinct);
