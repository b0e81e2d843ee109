// mma.sync m16n8k16, or m16n8k32 for fp8, fed by ldmatrix.
#ifndef HK_TARGET_NVIDIA_MATRIX_H
#define HK_TARGET_NVIDIA_MATRIX_H

#include "target/target.h"

namespace hipkv::matrix {

constexpr int ROWS = 16, COLUMNS = 8, DEPTH = 16;
constexpr int ACCUMULATORS = ROWS * COLUMNS / WAVE_SIZE;
constexpr int TRANSPOSED_TILES = 4;

using left = packet<uint32_t, 4>;
using right = packet<uint32_t, 2>;
using accumulator = packet<float, ACCUMULATORS>;

constexpr int PART_DISTANCE = 1;

HK_DEVICE int operand_row() {
    return lane_index() / 4;
}

HK_DEVICE int operand_part() {
    return lane_index() % 4;
}

HK_DEVICE int row_of(int index) {
    return lane_index() / 4 + index / 2 * 8;
}

HK_DEVICE int column_of(int index) {
    return lane_index() % 4 * 2 + index % 2;
}

// This is AMD's, and never called.
__device__ void keep_in_accumulator_file(accumulator &total);

HK_DEVICE void store_transposed(const accumulator &total, int stride, float *to) {
    UNROLL
    for (int i = 0; i < ACCUMULATORS; i++)
        to[column_of(i) * stride + row_of(i)] = total.at[i];
}

template <typename At>
HK_DEVICE left load_left(At at) {
    left a;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.at[0]), "=r"(a.at[1]), "=r"(a.at[2]), "=r"(a.at[3])
                 : "r"(shared_address(at(lane_index() % 16, lane_index() / 16)))
                 : "memory");
    return a;
}

template <typename At>
HK_DEVICE right load_right(At at) {
    right b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(b.at[0]), "=r"(b.at[1])
                 : "r"(shared_address(at(lane_index() % 8, lane_index() / 8 % 2)))
                 : "memory");
    return b;
}

template <int TILES>
HK_DEVICE int transposed_column(int tile, int row) {
    return tile * ROWS + row;
}

template <int TILES, typename At>
HK_DEVICE void load_left_transposed(left (&tiles)[TILES], At at) {
    const int row = lane_index() % 8 + lane_index() / 16 * 8;
    UNROLL
    for (int t = 0; t < TILES; t++)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(tiles[t].at[0]), "=r"(tiles[t].at[1]), "=r"(tiles[t].at[2]),
                       "=r"(tiles[t].at[3])
                     : "r"(shared_address(at(row, 2 * t + lane_index() / 8 % 2)))
                     : "memory");
}

#define HK_MMA(depth, type)                                                                        \
    asm("mma.sync.aligned.m16n8k" #depth ".row.col.f32." type "." type ".f32 "                     \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(total.at[0]), "+f"(total.at[1]), "+f"(total.at[2]), "+f"(total.at[3])               \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]))

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_add_16bit(accumulator &total, const left &a, const right &b) {
    if constexpr (DTYPE == HIPKV_BF16)
        HK_MMA(16, "bf16");
    else
        HK_MMA(16, "f16");
}

HK_DEVICE void multiply_add_fp8(accumulator &total, const left &a, const right &b) {
    HK_MMA(32, "e4m3");
}
#undef HK_MMA

} // namespace hipkv::matrix

#endif
