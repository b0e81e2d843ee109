// Keys are the left operand, so that a lane gets the sums of the two keys that it holds.
#ifndef HK_TARGET_NVIDIA_DOTS_H
#define HK_TARGET_NVIDIA_DOTS_H

#include "target/matrix.h"
#include "target/nvidia/hopper.h"

namespace hipkv::dots {

constexpr int TILE = 8, PARTS = 4, PART_DISTANCE = 1, SHARES = PARTS, LANE_KEYS = 2;
constexpr bool HAS_FP8 = false;

using operand = bytes16;
using sums = packet<packet<float, TILE / PARTS>, LANE_KEYS>;

HK_DEVICE int tile_row() {
    return lane_index() / PARTS;
}

HK_DEVICE int part() {
    return lane_index() % PARTS;
}

HK_DEVICE int head_of(int sum) {
    return matrix::column_of(sum);
}

HK_DEVICE void add_fp16(sums &total, const packet<operand, LANE_KEYS> &keys, const operand &heads) {
    const uint32_t *a = keys.at[0].at, *b = keys.at[1].at;
    matrix::accumulator d = bits_as<matrix::accumulator>(total);
    UNROLL
    for (int i = 0; i < 4; i += 2)
        matrix::multiply_add<HIPKV_FP16>(d, {{a[i], b[i], a[i + 1], b[i + 1]}},
                                         {{heads.at[i], heads.at[i + 1]}});
    total = bits_as<sums>(d);
}

__device__ void add_fp8(sums &total, const packet<operand, LANE_KEYS> &keys, const operand &heads);

// Between storing panels and the barrier that comes before their use.
HK_DEVICE void publish_panels() {
    hopper::fence_proxy_async();
}

// wgmma on rows of 128 e4m3. A panel is eight tiles of heads in shared memory, each as
// words[word of a lane's share][lane], which is the unswizzled layout.
HK_DEVICE void multiply_panel(packet<sums, 8> &total,
                              const packet<packet<uint32_t, LANE_KEYS>, 8> &keys,
                              const char *panel) {
    constexpr uint64_t WORD_STRIDE = 128, TILE_STRIDE = 1024;
    const uint64_t descriptor =
        shared_address(panel) / 16 | WORD_STRIDE / 16 << 16 | TILE_STRIDE / 16 << 32;
#define HK_TILE(use, t)                                                                            \
    use(total.at[t].at[0].at[0]), use(total.at[t].at[0].at[1]), use(total.at[t].at[1].at[0]),      \
        use(total.at[t].at[1].at[1])
#define HK_PANEL(use)                                                                              \
    HK_TILE(use, 0), HK_TILE(use, 1), HK_TILE(use, 2), HK_TILE(use, 3), HK_TILE(use, 4),           \
        HK_TILE(use, 5), HK_TILE(use, 6), HK_TILE(use, 7)
#define HK_STEP(use, word, adds)                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "                           \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "    \
                 "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "    \
                 "{%32, %33, %34, %35}, %36, " #adds ", 1, 1;"                                     \
                 : HK_PANEL(use)                                                                   \
                 : "r"(keys.at[word].at[0]), "r"(keys.at[word].at[1]),                             \
                   "r"(keys.at[(word) + 1].at[0]), "r"(keys.at[(word) + 1].at[1]),                 \
                   "l"(descriptor + WORD_STRIDE / 16 * (word)))
    hopper::wgmma_fence();
    HK_STEP("=f", 0, 0);
    HK_STEP("+f", 2, 1);
    HK_STEP("+f", 4, 1);
    HK_STEP("+f", 6, 1);
    hopper::wgmma_commit();
    asm volatile("wgmma.wait_group.sync.aligned 0;" : HK_PANEL("+f")::"memory");
#undef HK_STEP
#undef HK_PANEL
#undef HK_TILE
}

} // namespace hipkv::dots

#endif
