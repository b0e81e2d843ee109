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

// A barrier among THREADS threads. Unlike bar.sync, it may be reached at different places in the
// code. ID 0 is block_barrier's.
template <int ID, int THREADS>
struct named_barrier {
    static HK_DEVICE void sync() {
        asm volatile("barrier.sync %0, %1;" : : "n"(ID), "n"(THREADS) : "memory");
    }

    static HK_DEVICE void arrive() {
        asm volatile("barrier.arrive %0, %1;" : : "n"(ID), "n"(THREADS) : "memory");
    }

    static HK_DEVICE bool any(bool vote) {
        int result;
        asm volatile("{ .reg .pred vote; setp.ne.b32 vote, %1, 0;"
                     " barrier.red.or.pred vote, %2, %3, vote; selp.b32 %0, 1, 0, vote; }"
                     : "=r"(result)
                     : "r"((int)vote), "n"(ID), "n"(THREADS)
                     : "memory");
        return result;
    }
};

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

    // Two arrivals: one now, and one once this thread's copy_async calls so far have landed.
    // Without noinc that would need no place in the count, but synccheck then reports a missing
    // wait.
    HK_DEVICE void arrive_with_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                     :
                     : "r"(shared_address(this))
                     : "memory");
        arrive();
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

// A thread's share of a product of 64 rows.
constexpr int ACCUMULATORS = 32;
template <int COLUMNS = 64>
using accumulator = packet<float, COLUMNS / 2>;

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
template <int COUNT>
HK_DEVICE void fence_operand(packet<float, COUNT> &total) {
    UNROLL
    for (float &sum : total.at)
        asm volatile("" : "+f"(sum)::"memory");
}

#define HK_SUMS_4(i)                                                                               \
    "+f"(total.at[i]), "+f"(total.at[i + 1]), "+f"(total.at[i + 2]), "+f"(total.at[i + 3])
#define HK_SUMS_8(i) HK_SUMS_4(i), HK_SUMS_4(i + 4)
#define HK_SUMS_16(i) HK_SUMS_8(i), HK_SUMS_8(i + 8)
#define HK_SUMS_32(i) HK_SUMS_16(i), HK_SUMS_16(i + 16)
#define HK_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define HK_NAMES_16 HK_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HK_NAMES_32                                                                                \
    HK_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
// The inputs are numbered after the accumulators.
#define HK_SHARED_LEFT(a, b, c, ...) "%" #a ", %" #b ", %" #c
#define HK_HELD_LEFT(a, b, c, d, e, f) "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", %" #f
#define HK_WGMMA_OF(count, columns, types, operands, ...)                                          \
    if constexpr (COUNT == count)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns types " {" HK_NAMES_##count          \
                 "}, " operands ";"                                                                \
                 : HK_SUMS_##count(0)                                                              \
                 : __VA_ARGS__)
#define HK_WGMMA_ASM(types, LEFT, options, ...)                                                    \
    do {                                                                                           \
        HK_WGMMA_OF(8, 16, types, LEFT(8, 9, 10, 11, 12, 13) options, __VA_ARGS__);                \
        HK_WGMMA_OF(16, 32, types, LEFT(16, 17, 18, 19, 20, 21) options, __VA_ARGS__);             \
        HK_WGMMA_OF(32, 64, types, LEFT(32, 33, 34, 35, 36, 37) options, __VA_ARGS__);             \
    } while (0)
#define HK_ANY_WGMMA(LEFT, transposes, ...)                                                        \
    if constexpr (DTYPE == HIPKV_BF16)                                                             \
        HK_WGMMA_ASM("k16.f32.bf16.bf16", LEFT, ", 1, 1, " transposes, __VA_ARGS__);               \
    else if constexpr (DTYPE == HIPKV_FP16)                                                        \
        HK_WGMMA_ASM("k16.f32.f16.f16", LEFT, ", 1, 1, " transposes, __VA_ARGS__);                 \
    else if constexpr (DTYPE == HIPKV_FP8_E5M2)                                                    \
        HK_WGMMA_ASM("k32.f32.e5m2.e5m2", LEFT, ", 1, 1", __VA_ARGS__);                            \
    else                                                                                           \
        HK_WGMMA_ASM("k32.f32.e4m3.e4m3", LEFT, ", 1, 1", __VA_ARGS__)

// total (+)= left * right^T, over 32 bytes of each row. `adds` must be known after unrolling.
template <hipkv_dtype DTYPE, int COUNT>
HK_DEVICE void wgmma_ss(packet<float, COUNT> &total, uint64_t left, uint64_t right, bool adds) {
    if (adds) {
        HK_ANY_WGMMA(HK_SHARED_LEFT, "0, 0", "l"(left), "l"(right), "n"(1));
    } else {
        HK_ANY_WGMMA(HK_SHARED_LEFT, "0, 0", "l"(left), "l"(right), "n"(0));
    }
}

// The same with `left` in registers, as for mma.sync. A TRANSPOSED `right` has a row for each step
// along the depth.
constexpr bool TRANSPOSED = true;
#define HK_HELD "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right)
template <hipkv_dtype DTYPE, bool IS_TRANSPOSED = false, int COUNT>
HK_DEVICE void wgmma_rs(packet<float, COUNT> &total, const bytes16 &left, uint64_t right,
                        bool adds = true) {
    if constexpr (IS_TRANSPOSED) {
        HK_ANY_WGMMA(HK_HELD_LEFT, "1", HK_HELD, "n"(1));
    } else if (adds) {
        HK_ANY_WGMMA(HK_HELD_LEFT, "0", HK_HELD, "n"(1));
    } else {
        HK_ANY_WGMMA(HK_HELD_LEFT, "0", HK_HELD, "n"(0));
    }
}

// Four 8 x 8 matrices of 16 bits. Lanes 8 * i to 8 * i + 7 give the addresses of matrix i's rows.
HK_DEVICE bytes16 ldmatrix_trans(const void *row) {
    bytes16 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "r"(shared_address(row))
                 : "memory");
    return words;
}

// The greater magnitude in each half. Its sign means nothing.
HK_DEVICE uint32_t max_abs_bf16_pairs(uint32_t a, uint32_t b) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

} // namespace hipkv::hopper

#endif
