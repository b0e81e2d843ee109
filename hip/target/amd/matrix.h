// MFMA on CDNA, WMMA on RDNA. A lane holds a run of one operand row, row lane % 16.
#ifndef HK_TARGET_AMD_MATRIX_H
#define HK_TARGET_AMD_MATRIX_H

#include "target/target.h"

namespace hipkv::matrix {

constexpr int ROWS = 16, COLUMNS = 16;
// Before gfx950 this is two instructions, so that a lane's share is one 16-byte read.
constexpr int DEPTH = WAVE_SIZE == 64 ? 32 : 16;
constexpr int ACCUMULATORS = ROWS * COLUMNS / WAVE_SIZE;
// On RDNA 3 both halves of the wave hold the whole operand, and take the accumulator's rows in
// turn.
constexpr bool IS_RDNA3 = HK_MATRIX == HK_WMMA_GFX11;
constexpr int LANE_CHUNKS = IS_RDNA3 ? 2 : 1;
constexpr int TRANSPOSED_TILES = WAVE_SIZE == 64 ? 8 : 4;

using left = packet<uint32_t, 4 * LANE_CHUNKS>;
using right = left;
using accumulator = packet<float, ACCUMULATORS>;

constexpr int PART_DISTANCE = 16;

// RDNA 3's operands take twice the registers, which leaves none for their addresses.
HK_DEVICE int own_lane() {
    return IS_RDNA3 ? (int)((unsigned)thread_index_anew() % WAVE_SIZE) : lane_index();
}

HK_DEVICE int operand_row() {
    return own_lane() % 16;
}

HK_DEVICE int operand_part() {
    return own_lane() / 16;
}

HK_DEVICE int row_of(int index) {
    const int group = own_lane() / 16;
    return IS_RDNA3 ? 2 * index + group : ACCUMULATORS * group + index;
}

HK_DEVICE int column_of(int /* index */) {
    return own_lane() % 16;
}

HK_DEVICE void store_transposed(const accumulator &total, int stride, float *to) {
    to += column_of(0) * stride;
    if (!IS_RDNA3)
        return store(to + row_of(0), total);
    UNROLL
    for (int i = 0; i < ACCUMULATORS; i++)
        to[row_of(i)] = total.at[i];
}

HK_DEVICE int first_chunk() {
    return LANE_CHUNKS == 1 ? own_lane() / 16 : 0;
}

template <typename At>
HK_DEVICE left load_left(At at) {
    packet<bytes16, LANE_CHUNKS> chunks;
    UNROLL
    for (int i = 0; i < LANE_CHUNKS; i++)
        chunks.at[i] = load<bytes16>(at(own_lane() % 16, first_chunk() + i));
    return bits_as<left>(chunks);
}

template <typename At>
HK_DEVICE right load_right(At at) {
    return load_left(at);
}

template <int TILES>
HK_DEVICE int transposed_column(int tile, int row) {
    return row * TILES + tile;
}

// A lane reads the same few columns of each of its rows, and transposes them in registers.
template <int TILES, typename At>
HK_DEVICE void load_left_transposed(left (&tiles)[TILES], At at) {
    using columns = packet<uint32_t, TILES / 2>;
    const int column = transposed_column<TILES>(0, own_lane() % 16);
    // 64 banks span two rows of 64 columns, so lanes past those take the odd row first.
    constexpr bool HAS_64_BANKS = hk_traits_of(TARGET).lds_banks == 64;
    const bool is_swapped = HAS_64_BANKS && column >= 64;
    const uint32_t low_halves = is_swapped ? 0x01000504 : 0x05040100;
    const uint32_t high_halves = low_halves + 0x02020202;
    UNROLL
    for (int word = 0; word < 4 * LANE_CHUNKS; word++) {
        const int row = 8 * first_chunk() + 2 * word;
        const columns first = load<columns>(at(row + is_swapped, column / 8) + column % 8 * 2);
        const columns second = load<columns>(at(row + !is_swapped, column / 8) + column % 8 * 2);
        UNROLL
        for (int i = 0; i < TILES / 2; i++) {
            tiles[2 * i].at[word] = __builtin_amdgcn_perm(second.at[i], first.at[i], low_halves);
            tiles[2 * i + 1].at[word] =
                __builtin_amdgcn_perm(second.at[i], first.at[i], high_halves);
        }
    }
}

template <typename Element, typename Packet>
HK_DEVICE auto as_vector(const Packet &packed) {
    typedef Element vector __attribute__((vector_size(sizeof(Packet))));
    vector elements;
    __builtin_memcpy(&elements, &packed, sizeof elements);
    return elements;
}

// For a kernel that uses both of CDNA's register files, before a rare change to an accumulator.
// Clang 20's MFMAs write only the second file. It would copy the sums for the vector instructions
// in every pass of the loop, and so fill the first. With clang 15 or 22 this would cause spills.
HK_DEVICE void keep_in_accumulator_file([[maybe_unused]] accumulator &total) {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(HK_EMULATOR) && HK_WAVE_SIZE == 64 &&              \
    __clang_major__ == 20
    auto sums = as_vector<float>(total);
    asm volatile("" : "+a"(sums));
    total = bits_as<accumulator>(sums);
#endif
}

HK_DEVICE bytes8 half_of(const left &operand, int half) {
    return {{operand.at[2 * half], operand.at[2 * half + 1]}};
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_add_16bit(accumulator &total, const left &a, const right &b) {
    auto d = as_vector<float>(total);
    constexpr bool IS_BF16 = DTYPE == HIPKV_BF16;
#if HK_MATRIX == HK_WMMA_GFX11
    d = IS_BF16 ? __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_vector<short>(a),
                                                              as_vector<short>(b), d)
                : __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_vector<_Float16>(a),
                                                             as_vector<_Float16>(b), d);
#elif HK_MATRIX == HK_WMMA_GFX12
    d = IS_BF16 ? __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as_vector<short>(a),
                                                                    as_vector<short>(b), d)
                : __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_vector<_Float16>(a),
                                                                   as_vector<_Float16>(b), d);
#elif HK_MATRIX == HK_MFMA_K32
    d = IS_BF16 ? __builtin_amdgcn_mfma_f32_16x16x32_bf16(as_vector<hk_bf16>(a),
                                                          as_vector<hk_bf16>(b), d, 0, 0, 0)
                : __builtin_amdgcn_mfma_f32_16x16x32_f16(as_vector<_Float16>(a),
                                                         as_vector<_Float16>(b), d, 0, 0, 0);
#elif HK_MATRIX == HK_MFMA_K16
    UNROLL
    for (int half = 0; half < 2; half++) {
        const bytes8 x = half_of(a, half), y = half_of(b, half);
        d = IS_BF16 ? __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_vector<short>(x),
                                                                as_vector<short>(y), d, 0, 0, 0)
                    : __builtin_amdgcn_mfma_f32_16x16x16f16(as_vector<_Float16>(x),
                                                            as_vector<_Float16>(y), d, 0, 0, 0);
    }
#else
#error "this matrix instruction has no code here"
#endif
    total = bits_as<accumulator>(d);
}

#if HK_FP8 != HK_NO_FP8
// One instruction, on 8 bytes of a lane's share.
HK_DEVICE void multiply_add_codes(accumulator &total, const bytes8 &x, const bytes8 &y) {
    auto d = as_vector<float>(total);
#if HK_MATRIX == HK_WMMA_GFX12
    d = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(as_vector<int>(x), as_vector<int>(y),
                                                             d);
#else
    d = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bits_as<long>(x), bits_as<long>(y), d, 0, 0, 0);
#endif
    total = bits_as<accumulator>(d);
}
#else
__device__ void multiply_add_codes(accumulator &total, const bytes8 &x, const bytes8 &y);
#endif

HK_DEVICE void multiply_add_fp8(accumulator &total, const left &a, const right &b) {
    for_each<2>([&](int half) { multiply_add_codes(total, half_of(a, half), half_of(b, half)); });
}

#if HK_MATRIX == HK_MFMA_K32
// The zeros ask for e4m3 and no scales, for which the compiler has a shorter instruction.
HK_DEVICE void multiply_add_deep_fp8(accumulator &total, const packet<left, 2> &a,
                                     const packet<right, 2> &b) {
    total = bits_as<accumulator>(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        as_vector<int>(a), as_vector<int>(b), as_vector<float>(total), 0, 0, 0, 0, 0, 0));
}
#endif

} // namespace hipkv::matrix

#endif
