// Hopper converts the operands of one wave's fp8 instruction to fp16. Its fast one is wgmma, in
// which four waves each multiply a left operand of their own by the same right operands:
//
//   total.at[tile] = the sum over steps of left.at[step] * (right operand of tile and step)^T
//
// Only targets with HK_WGMMA define the functions.
#ifndef HK_TARGET_WGMMA_FP8_H
#define HK_TARGET_WGMMA_FP8_H

#include "target/matrix.h"

#if HK_HAS(HK_WGMMA)
#include "target/nvidia/hopper.h"
#endif

namespace hipkv::wgmma_fp8 {

constexpr int TILES = 8, STEPS = 4;

// The right operands in shared memory, as words[tile][step][word][lane]: the unswizzled layout.
using panel = uint32_t[TILES][STEPS][2][32];

#if HK_HAS(HK_WGMMA)
// Between storing panels and the barrier that comes before their use.
HK_DEVICE void publish_panels() {
    hopper::fence_proxy_async();
}

HK_DEVICE void multiply(packet<matrix::accumulator, TILES> &total,
                        const packet<matrix::left, STEPS> &left, const void *right) {
    constexpr uint64_t WORD_STRIDE = 128, STEP_STRIDE = 256, TILE_STRIDE = 1024;
    const uint64_t descriptor =
        shared_address(right) / 16 | WORD_STRIDE / 16 << 16 | TILE_STRIDE / 16 << 32;
#define HK_FOUR(use, four)                                                                         \
    use((four).at[0]), use((four).at[1]), use((four).at[2]), use((four).at[3])
#define HK_TOTAL(use)                                                                              \
    HK_FOUR(use, total.at[0]), HK_FOUR(use, total.at[1]), HK_FOUR(use, total.at[2]),               \
        HK_FOUR(use, total.at[3]), HK_FOUR(use, total.at[4]), HK_FOUR(use, total.at[5]),           \
        HK_FOUR(use, total.at[6]), HK_FOUR(use, total.at[7])
#define HK_STEP(use, step, adds)                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "                           \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "    \
                 "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "    \
                 "{%32, %33, %34, %35}, %36, " #adds ", 1, 1;"                                     \
                 : HK_TOTAL(use)                                                                   \
                 : HK_FOUR("r", left.at[step]), "l"(descriptor + STEP_STRIDE / 16 * (step)))
    hopper::wgmma_fence();
    HK_STEP("=f", 0, 0);
    HK_STEP("+f", 1, 1);
    HK_STEP("+f", 2, 1);
    HK_STEP("+f", 3, 1);
    hopper::wgmma_commit();
    asm volatile("wgmma.wait_group.sync.aligned 0;" : HK_TOTAL("+f")::"memory");
#undef HK_STEP
#undef HK_TOTAL
#undef HK_FOUR
}
#else
__device__ void publish_panels();
__device__ void multiply(packet<matrix::accumulator, TILES> &total,
                         const packet<matrix::left, STEPS> &left, const void *right);
#endif

} // namespace hipkv::wgmma_fp8

#endif
