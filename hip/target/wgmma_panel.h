// Hopper converts the operands of one wave's fp8 instruction to fp16. Its fast one is wgmma, in
// which four waves each multiply a left operand of their own by the same right operands:
//
//   total.at[tile] = the sum over steps of left.at[step] * (right operand of tile and step)^T
//
// Only targets with HK_WGMMA define the functions.
#ifndef HK_TARGET_WGMMA_PANEL_H
#define HK_TARGET_WGMMA_PANEL_H

#include "target/matrix.h"

#if HK_HAS(HK_WGMMA)
#include "target/nvidia/hopper.h"
#endif

namespace hipkv::wgmma_panel {

constexpr int TILES = 8, FP8_STEPS = 4; // for a depth of 128

// The right operands in shared memory, as words[tile][step][word][lane]: the unswizzled layout.
template <int STEPS>
using panel = uint32_t[TILES][STEPS][2][32];

#if HK_HAS(HK_WGMMA)
// Between storing panels and the barrier that comes before their use.
HK_DEVICE void publish_panels() {
    hopper::fence_proxy_async();
}

template <hipkv_dtype DTYPE, int STEPS>
HK_DEVICE void multiply(packet<matrix::accumulator, TILES> &total,
                        const packet<matrix::left, STEPS> &left, const void *right) {
    constexpr uint64_t WORD_STRIDE = 128, STEP_STRIDE = 256, TILE_STRIDE = STEPS * STEP_STRIDE;
    const uint64_t descriptor =
        shared_address(right) / 16 | WORD_STRIDE / 16 << 16 | TILE_STRIDE / 16 << 32;
    hopper::accumulator<> sums;
    hopper::wgmma_fence();
    UNROLL
    for (int step = 0; step < STEPS; step++)
        hopper::wgmma_rs<DTYPE>(sums, bits_as<bytes16>(left.at[step]),
                                descriptor + STEP_STRIDE / 16 * step, step > 0);
    hopper::wgmma_commit();
    hopper::wgmma_wait();
    hopper::fence_operand(sums);
    total = bits_as<packet<matrix::accumulator, TILES>>(sums);
}
#else
__device__ void publish_panels();
template <hipkv_dtype DTYPE, int STEPS>
__device__ void multiply(packet<matrix::accumulator, TILES> &total,
                         const packet<matrix::left, STEPS> &left, const void *right);
#endif

} // namespace hipkv::wgmma_panel

#endif
