// What only sm_90a has: wgmma, mbarriers and setmaxnreg, under their names in PTX.
#ifndef HK_TARGET_NVIDIA_HOPPER_H
#define HK_TARGET_NVIDIA_HOPPER_H

#include "target/target.h"

namespace hipkv::hopper {

constexpr int WARPGROUP_THREADS = 128;

// The shuffle tells the compiler that a branch on this keeps warps whole.
HK_DEVICE int warpgroup_index() {
    return (int)wave_shuffle_bits(threadIdx.x / WARPGROUP_THREADS, 0);
}

// A barrier among the first THREADS threads of a block. Unlike bar.sync, it may be reached at
// different places in the code.
template <int THREADS>
HK_DEVICE void named_barrier() {
    asm volatile("barrier.sync %0, %1;"
                 :
                 : "n"(THREADS / WARPGROUP_THREADS), "n"(THREADS)
                 : "memory");
}

template <int HAS, int WANTS>
HK_DEVICE void setmaxnreg() {
    if constexpr (WANTS > HAS)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(WANTS));
    else if constexpr (WANTS < HAS)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(WANTS));
}

// Lives in shared memory. A phase ends with so many arrivals.
struct mbarrier {
    uint64_t state;

    HK_DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                     :
                     : "r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    HK_DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                     :
                     : "r"(shared_address(this))
                     : "memory");
    }

    // One more arrival, once this thread's copy_async calls so far have landed. Without noinc it
    // would need no place in the count, but synccheck then reports a missing wait.
    HK_DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                     :
                     : "r"(shared_address(this))
                     : "memory");
    }

    // For the phase in progress, or the one before it. Phase -1 counts as ended.
    HK_DEVICE void wait(int phase) {
        asm volatile("{\n"
                     ".reg .pred ended;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                     "@!ended bra again;\n"
                     "}"
                     :
                     : "r"(shared_address(this)), "r"(phase & 1)
                     : "memory");
    }
};

// A thread's share of a 64 x 64 product.
constexpr int ACCUMULATORS = 32;
using accumulator = packet<float, ACCUMULATORS>;

HK_DEVICE int row_of(int index) {
    return (int)(threadIdx.x % WARPGROUP_THREADS / 32 * 16) + lane_index() / 4 + index / 2 % 2 * 8;
}

HK_DEVICE int column_of(int index) {
    return index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
}

// An operand in shared memory: rows of 128 bytes, swizzled as attention's tiles are.
struct descriptor {
    uint32_t position;

    HK_DEVICE explicit descriptor(const void *first_row)
        : position(shared_address(first_row) >> 4) {}

    HK_DEVICE uint64_t at(int bytes) const {
        constexpr uint64_t SWIZZLE_128 = 1ULL << 62, EIGHT_ROWS = 1024 >> 4;
        return SWIZZLE_128 | EIGHT_ROWS << 32 | (position + (bytes >> 4));
    }
};

// Between seeing that shared memory was written and an MMA that reads it.
HK_DEVICE void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// MMAs run between these two. Call fence_operand on their accumulators before the first and after
// the second.
HK_DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

HK_DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all committed groups but the newest PENDING.
template <int PENDING = 0>
HK_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the accumulators across this point.
HK_DEVICE void fence_operand(accumulator &total) {
    UNROLL
    for (float &sum : total.at)
        asm volatile("" : "+f"(sum)::"memory");
}

#define HK_ACCUMULATORS_4(i)                                                                       \
    "+f"(total.at[i]), "+f"(total.at[i + 1]), "+f"(total.at[i + 2]), "+f"(total.at[i + 3])
#define HK_ACCUMULATORS_16(i)                                                                      \
    HK_ACCUMULATORS_4(i), HK_ACCUMULATORS_4(i + 4), HK_ACCUMULATORS_4(i + 8),                      \
        HK_ACCUMULATORS_4(i + 12)
#define HK_WGMMA_ASM(shape_and_types, operands, ...)                                               \
    asm volatile(                                                                                  \
        "wgmma.mma_async.sync.aligned.m64n64" shape_and_types                                      \
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "            \
        "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands    \
        ";"                                                                                        \
        : HK_ACCUMULATORS_16(0), HK_ACCUMULATORS_16(16)                                            \
        : __VA_ARGS__)
#define HK_16BIT_WGMMA(...)                                                                        \
    if constexpr (DTYPE == HIPKV_BF16)                                                             \
        HK_WGMMA_ASM("k16.f32.bf16.bf16", __VA_ARGS__);                                            \
    else                                                                                           \
        HK_WGMMA_ASM("k16.f32.f16.f16", __VA_ARGS__)

// total (+)= left[64][16] * right[64][16]^T
template <hipkv_dtype DTYPE, bool ADDS = true>
HK_DEVICE void wgmma_ss(accumulator &total, uint64_t left, uint64_t right) {
    HK_16BIT_WGMMA("%32, %33, %34, 1, 1, 0, 0", "l"(left), "l"(right), "n"((int)ADDS));
}

// total += left[64][16] * right[16][64]. `left` is eight consecutive accumulators, packed in pairs.
template <hipkv_dtype DTYPE>
HK_DEVICE void wgmma_rs(accumulator &total, const bytes16 &left, uint64_t right) {
    HK_16BIT_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(left.at[0]), "r"(left.at[1]),
                   "r"(left.at[2]), "r"(left.at[3]), "l"(right));
}

// total (+)= left[64][32] * right[64][32]^T, in e4m3.
template <bool ADDS>
HK_DEVICE void wgmma_rs_fp8(accumulator &total, const bytes16 &left, uint64_t right) {
    HK_WGMMA_ASM("k32.f32.e4m3.e4m3", "{%32, %33, %34, %35}, %36, %37, 1, 1", "r"(left.at[0]),
                 "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right), "n"((int)ADDS));
}

} // namespace hipkv::hopper

#endif
