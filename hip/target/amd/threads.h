#ifndef HK_TARGET_AMD_THREADS_H
#define HK_TARGET_AMD_THREADS_H

#include "target/common.h"

namespace hipkv {

HK_DEVICE int thread_index() {
    return (int)__builtin_amdgcn_workitem_id_x();
}

HK_DEVICE int lane_index() {
    return (int)(__builtin_amdgcn_workitem_id_x() % WAVE_SIZE);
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

// Bit i is lane i's vote.
HK_DEVICE uint64_t wave_ballot(bool vote) {
#if HK_WAVE_SIZE == 32
    return __builtin_amdgcn_ballot_w32(vote);
#else
    return __builtin_amdgcn_ballot_w64(vote);
#endif
}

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
    __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#endif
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

constexpr bool HAS_CLUSTERS = false;
HK_DEVICE void cluster_barrier() {}
HK_DEVICE void relaxed_cluster_barrier() {}
HK_DEVICE bytes16 load_from_cluster(const void * /* shared */, int /* rank */) {
    return {};
}

// PDL. No global memory may be touched before the wait.
HK_DEVICE void wait_for_previous_kernel() {}
HK_DEVICE void let_next_kernel_start() {}
HK_DEVICE void settle(uint64_t /* value */) {} // keeps work ahead of the wait

} // namespace hipkv

#endif
