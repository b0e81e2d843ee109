// Heads are the left operand, so that a lane gets the sums of the key that it holds.
#ifndef HK_TARGET_AMD_DOTS_H
#define HK_TARGET_AMD_DOTS_H

#include "target/matrix.h"

#ifdef HK_EMULATOR
#include "runtime/emulator/fp8_matrix_builtins.h"
#endif

namespace hipkv::dots {

constexpr int TILE = 16, PARTS = WAVE_SIZE / TILE, PART_DISTANCE = TILE;
constexpr int SHARES = matrix::IS_RDNA3 ? 1 : PARTS;
constexpr int LANE_KEYS = WAVE_SIZE == 64 ? 2 : 1;
constexpr bool HAS_FP8 = NATIVE_FP8 != HIPKV_DTYPE_NONE;

using operand = matrix::left;
using sums = packet<matrix::accumulator, LANE_KEYS>;

HK_DEVICE int tile_row() {
    return lane_index() % TILE;
}

HK_DEVICE int part() {
    return lane_index() / TILE;
}

HK_DEVICE int head_of(int sum) {
    return matrix::row_of(sum);
}

HK_DEVICE void add_fp16(sums &total, const packet<operand, LANE_KEYS> &keys, const operand &heads) {
    UNROLL
    for (int i = 0; i < LANE_KEYS; i++)
        matrix::multiply_add<HIPKV_FP16>(total.at[i], heads, keys.at[i]);
}

#if HK_FP8 != HK_NO_FP8
HK_DEVICE void add_fp8(sums &total, const packet<operand, LANE_KEYS> &keys, const operand &heads) {
    for_each<2, LANE_KEYS>([&](int half, int i) {
        const bytes8 a = bits_as<packet<bytes8, 2>>(heads).at[half];
        const bytes8 b = bits_as<packet<bytes8, 2>>(keys.at[i]).at[half];
        const auto c = matrix::as_vector<float>(total.at[i]);
#if HK_MATRIX == HK_WMMA_GFX12
        const auto d = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(
            matrix::as_vector<int>(a), matrix::as_vector<int>(b), c);
#else
        const auto d = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bits_as<long>(a),
                                                                  bits_as<long>(b), c, 0, 0, 0);
#endif
        total.at[i] = bits_as<matrix::accumulator>(d);
    });
}
#else
__device__ void add_fp8(sums &total, const packet<operand, LANE_KEYS> &keys, const operand &heads);
#endif

// Hopper's.
__device__ void publish_panels();
template <typename Sums, typename Keys>
__device__ void multiply_panel(Sums &total, const Keys &keys, const char *panel);

} // namespace hipkv::dots

#endif
