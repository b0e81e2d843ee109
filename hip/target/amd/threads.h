#ifndef HK_TARGET_AMD_THREADS_H
#define HK_TARGET_AMD_THREADS_H

#include "target/common.h"

namespace hipkv {

// The thread's index, as if it had not been read before. What follows from it is then worked out
// where it is used. The compiler would otherwise do that ahead of every loop, and keep a register
// for each.
HK_DEVICE int thread_index_anew() {
    uint32_t index = __builtin_amdgcn_workitem_id_x();
#if defined(__HIP_DEVICE_COMPILE__) && !defined(HK_EMULATOR)
    asm("" : "+v"(index));
    __builtin_assume(index < 1024);
#endif
    return (int)index;
}

// A file whose kernels are short of registers defines HK_REREAD_THREAD_INDEX.
HK_DEVICE int thread_index() {
#ifdef HK_REREAD_THREAD_INDEX
    return thread_index_anew();
#else
    return (int)__builtin_amdgcn_workitem_id_x();
#endif
}

HK_DEVICE int lane_index() {
    return (int)((uint32_t)thread_index() % WAVE_SIZE);
}

HK_DEVICE uint32_t block_index_in_launch() {
    return __builtin_amdgcn_workgroup_id_x();
}

// Where the compiler allows it, fences name LDS alone, so that loads stay in flight across them.
#if __clang_major__ >= 19
#define HK_SHARED_FENCE(order, scope) __builtin_amdgcn_fence(order, scope, "local")
#else
#define HK_SHARED_FENCE(order, scope) __builtin_amdgcn_fence(order, scope)
#endif

// Barriers order shared memory only.
HK_DEVICE void block_barrier() {
    HK_SHARED_FENCE(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    HK_SHARED_FENCE(__ATOMIC_ACQUIRE, "workgroup");
}

HK_DEVICE void wave_barrier() {
    HK_SHARED_FENCE(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    HK_SHARED_FENCE(__ATOMIC_ACQUIRE, "wavefront");
}

// The value that `lane` of this aligned group of LANES lanes holds.
template <int LANES = WAVE_SIZE>
HK_DEVICE uint32_t wave_shuffle_bits(uint32_t value, int lane) {
    return (uint32_t)__builtin_amdgcn_ds_bpermute(((lane_index() & -LANES) + lane) * 4, (int)value);
}

// The same where all lanes name one lane of the wave.
HK_DEVICE uint32_t wave_broadcast_bits(uint32_t value, int lane) {
    return (uint32_t)__builtin_amdgcn_readlane((int)value, lane);
}

// With DPP, a vector instruction reads another lane of its row of 16, with no trip through LDS.
constexpr bool HAS_DPP = true;
enum {
    DPP_SWAP_LANES = 0xB1,
    DPP_SWAP_PAIRS = 0x4E,
    DPP_SHIFT_UP = 0x110, // plus the distance, as is the next
    DPP_ROTATE = 0x120,
    DPP_MIRROR_EIGHT = 0x141,
    DPP_FROM_ROW_BELOW = 0x142, // its last lane; RDNA lacks this and the next
    DPP_FROM_LANE_31 = 0x143
};

// 0 in a lane that has no source, or whose row is not in the mask.
template <int PATTERN, int ROW_MASK = 0xF>
HK_DEVICE uint32_t move_by_dpp(uint32_t value) {
    return (uint32_t)__builtin_amdgcn_update_dpp(0, (int)value, PATTERN, ROW_MASK, 0xF, true);
}

// A step of a reduction: see wave_neighbour in device/wave.h.
HK_DEVICE uint32_t dpp_neighbour(uint32_t value, int distance) {
    switch (distance) {
    case 1: return move_by_dpp<DPP_SWAP_LANES>(value);
    case 2: return move_by_dpp<DPP_SWAP_PAIRS>(value);
    case 4: return move_by_dpp<DPP_MIRROR_EIGHT>(value);
    case 8: return move_by_dpp<DPP_ROTATE + 8>(value);
    default: return wave_shuffle_bits(value, lane_index() ^ distance);
    }
}

// A step of a scan: what a lane adds, once it has done so for each lesser power of two. It is a
// lower lane's value, or 0. The last lane gets that of the one `distance` below it.
HK_DEVICE uint32_t dpp_carry(uint32_t value, int distance) {
    switch (distance) {
    case 1: return move_by_dpp<DPP_SHIFT_UP + 1>(value);
    case 2: return move_by_dpp<DPP_SHIFT_UP + 2>(value);
    case 4: return move_by_dpp<DPP_SHIFT_UP + 4>(value);
    case 8: return move_by_dpp<DPP_SHIFT_UP + 8>(value);
#if HK_WAVE_SIZE == 64
    case 16: return move_by_dpp<DPP_FROM_ROW_BELOW, 0b1010>(value);
    default: return move_by_dpp<DPP_FROM_LANE_31, 0b1100>(value);
#else
    default: return either(lane_index() >= 16, wave_broadcast_bits(value, 15), 0U);
#endif
    }
}

// Whether kernels may call the next. If only a branch uses the result, clang 20 moves the swap into
// it, where the other lane may be off.
#if defined(HK_EMULATOR) || __clang_major__ >= 22
constexpr bool SWAPS_LANES = HK_HAS(HK_SWAPS_LANES);
#else
constexpr bool SWAPS_LANES = false;
#endif

// Of two lanes that lie 16 or 32 apart, the lower gets the `first` of both, and the upper their
// `second`. The lower lane's value comes first.
#if HK_HAS(HK_SWAPS_LANES)
HK_DEVICE bytes8 wave_swap_bits(uint32_t first, uint32_t second, int distance) {
    const auto both = distance == 16
                          ? __builtin_amdgcn_permlane16_swap(first, second, false, false)
                          : __builtin_amdgcn_permlane32_swap(first, second, false, false);
    return {{both[0], both[1]}};
}
#else
__device__ bytes8 wave_swap_bits(uint32_t first, uint32_t second, int distance);
#endif

// Bit i is lane i's vote.
HK_DEVICE uint64_t wave_ballot(bool vote) {
#if HK_WAVE_SIZE == 32
    return __builtin_amdgcn_ballot_w32(vote);
#else
    return __builtin_amdgcn_ballot_w64(vote);
#endif
}

// These two are NVIDIA's, and never called.
constexpr bool REDUCES_WORDS = false;
__device__ uint32_t reduce_by_sum(uint32_t value);
__device__ uint32_t reduce_by_max(uint32_t value);

// Tells the compiler that all lanes hold the same value, so that it takes a scalar register.
HK_DEVICE int wave_uniform(int value) {
    return __builtin_amdgcn_readfirstlane(value);
}

// The compiler moves no instruction across this. It would otherwise put each read just before its
// use, to save registers.
HK_DEVICE void keep_instruction_order() {
    __builtin_amdgcn_sched_barrier(0);
}

// Has the words worked out here, and not where they are first used.
template <typename Word>
HK_DEVICE void keep_in_place([[maybe_unused]] packet<Word, 4> &words) {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(HK_EMULATOR)
    asm volatile("" : "+v"(words.at[0]), "+v"(words.at[1]), "+v"(words.at[2]), "+v"(words.at[3]));
#endif
}

template <typename Scalar>
HK_DEVICE void keep_in_place([[maybe_unused]] Scalar &value) {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(HK_EMULATOR)
    asm volatile("" : "+v"(value));
#endif
}

// For values that a loop should not work out anew. This compiler needs no telling.
HK_DEVICE uint32_t keep(uint32_t value) {
    return value;
}

template <typename Layout>
HK_DEVICE Layout &kept_shared_memory() {
    return shared_memory<Layout>();
}

HK_DEVICE void atomic_max(uint64_t *at, uint64_t value) {
#ifdef HK_EMULATOR
    uint64_t seen = __atomic_load_n(at, __ATOMIC_RELAXED);
    while (seen < value &&
           !__atomic_compare_exchange_n(at, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        ;
#else
    // clang 23 would hold a constant low word in a pair of registers, all through a loop.
    auto low = (uint32_t)value;
    keep_in_place(low);
    __hip_atomic_fetch_max(at, value >> 32 << 32 | low, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#endif
}

// Of a counter in global memory. Returns it as it was.
HK_DEVICE uint32_t atomic_increment(uint32_t *at) {
#ifdef HK_EMULATOR
    return __atomic_fetch_add(at, 1, __ATOMIC_RELAXED);
#else
    return __hip_atomic_fetch_add(at, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#endif
}

// Only blocks that are already running may be waited for.
HK_DEVICE void wait_for_count(const uint32_t *at, uint32_t count) {
    while (__atomic_load_n(at, __ATOMIC_RELAXED) < count)
        __builtin_amdgcn_s_sleep(2);
}

// Before a counter tells other blocks of this thread's accesses to global memory, and after it has.
HK_DEVICE void release_to_device() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
}

HK_DEVICE void acquire_from_device() {
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

// The kernel's first argument, as if it had not been read before. Ahead of a loop around most of a
// kernel, the compiler would otherwise load every field, and spill them.
template <typename Params>
HK_DEVICE const Params &read_anew(const Params &params) {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(HK_EMULATOR)
    (void)params;
    auto *arguments = __builtin_amdgcn_kernarg_segment_ptr();
    asm volatile("" : "+s"(arguments));
    return *(const Params *)__builtin_assume_aligned((const void *)arguments, 16);
#else
    return params; // NOLINT(bugprone-return-const-ref-from-parameter)
#endif
}

// False, as AMD's compiler cannot tell.
HK_DEVICE bool hidden_false() {
    int zero = 0;
#if defined(__HIP_DEVICE_COMPILE__) && !defined(HK_EMULATOR)
    asm volatile("" : "+s"(zero));
#endif
    return zero;
}

// Whether lanes that add 1 to the same word of shared memory take no longer than one does.
constexpr bool MERGES_SHARED_INCREMENTS = false;

// Each returns the word as it was. A block's threads take turns in the emulator.
#ifdef HK_EMULATOR
#define HK_SHARED_ATOMIC(operation, at, operand, result)                                           \
    __atomic_exchange_n(at, result, __ATOMIC_RELAXED)
#else
#define HK_SHARED_ATOMIC(operation, at, operand, result)                                           \
    __hip_atomic_fetch_##operation(at, operand, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP)
#endif

HK_DEVICE uint32_t add_to_shared(uint32_t *at, uint32_t amount) {
    return HK_SHARED_ATOMIC(add, at, amount, *at + amount);
}

HK_DEVICE uint32_t max_in_shared(uint32_t *at, uint32_t value) {
    return HK_SHARED_ATOMIC(max, at, value, greater(*at, value));
}

HK_DEVICE uint32_t or_in_shared(uint32_t *at, uint32_t bits) {
    return HK_SHARED_ATOMIC(or, at, bits, *at | bits);
}

HK_DEVICE uint32_t swap_if_zero_in_shared(uint32_t *at, uint32_t value) {
    uint32_t found = 0;
#ifdef HK_EMULATOR
    __atomic_compare_exchange_n(at, &found, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
#else
    __hip_atomic_compare_exchange_strong(at, &found, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_WORKGROUP);
#endif
    return found;
}

// These are NVIDIA's, and never called.
constexpr bool HAS_CLUSTERS = false;
__device__ void cluster_barrier();
__device__ void cluster_barrier_for_own_stores();
__device__ void cluster_arrive();
__device__ void cluster_wait();
__device__ uint32_t load_word_from_cluster(const void *shared, int rank);
__device__ bytes16 load_from_cluster(const void *shared, int rank);
__device__ void store_to_cluster(const void *shared, int rank, const bytes8 &words);

// PDL. Nothing that an unfinished kernel may use is touched before the wait.
HK_DEVICE void wait_for_previous_kernel() {}
HK_DEVICE void let_next_kernel_start() {}
HK_DEVICE void settle(uint64_t /* value */) {} // keeps work ahead of the wait

} // namespace hipkv

#endif
