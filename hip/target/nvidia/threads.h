#ifndef HK_TARGET_NVIDIA_THREADS_H
#define HK_TARGET_NVIDIA_THREADS_H

#include "target/common.h"

namespace hipkv {

constexpr uint32_t ALL_LANES = 0xFFFFFFFF;

// A file whose kernels are short of registers defines HK_REREAD_THREAD_INDEX. The compiler then
// keeps nothing that follows from the index from one part of a kernel to the next.
HK_DEVICE int thread_index() {
#ifdef HK_REREAD_THREAD_INDEX
    int index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index >= 0 && index < 1024);
    return index;
#else
    return (int)threadIdx.x;
#endif
}

HK_DEVICE int thread_index_anew() {
    return thread_index();
}

HK_DEVICE int lane_index() {
    return (int)(threadIdx.x % WAVE_SIZE);
}

HK_DEVICE uint32_t block_index_in_launch() {
    return blockIdx.x;
}

HK_DEVICE void block_barrier() {
    __syncthreads();
}

HK_DEVICE void wave_barrier() {
    __syncwarp();
}

template <int LANES = WAVE_SIZE>
HK_DEVICE uint32_t wave_shuffle_bits(uint32_t value, int lane) {
    return __shfl_sync(ALL_LANES, value, lane, LANES);
}

HK_DEVICE uint32_t wave_broadcast_bits(uint32_t value, int lane) {
    return wave_shuffle_bits(value, lane);
}

// These three are AMD's, and never called.
constexpr bool HAS_DPP = false, SWAPS_LANES = false;
__device__ uint32_t dpp_neighbour(uint32_t value, int distance);
__device__ uint32_t dpp_carry(uint32_t value, int distance);
__device__ bytes8 wave_swap_bits(uint32_t first, uint32_t second, int distance);

HK_DEVICE uint64_t wave_ballot(bool vote) {
    return __ballot_sync(ALL_LANES, vote);
}

// One instruction each. AMD has neither.
constexpr bool REDUCES_WORDS = true;

HK_DEVICE uint32_t reduce_by_sum(uint32_t value) {
    return __reduce_add_sync(ALL_LANES, value);
}

HK_DEVICE uint32_t reduce_by_max(uint32_t value) {
    return __reduce_max_sync(ALL_LANES, value);
}

HK_DEVICE int wave_uniform(int value) {
    return value;
}

HK_DEVICE void keep_instruction_order() {}

// Keeps a value in a register, where the compiler would work it out anew at each use in a loop.
HK_DEVICE uint32_t keep(uint32_t value) {
    return wave_shuffle_bits(value, lane_index());
}

template <typename Layout>
HK_DEVICE Layout &kept_shared_memory() {
    const auto address = (uint32_t)__cvta_generic_to_shared(hk_dynamic_shared());
    return *static_cast<Layout *>(__cvta_shared_to_generic(keep(address)));
}

template <typename Params>
HK_DEVICE const Params &read_anew(const Params &params) {
    return params;
}

// False, as only the assembler can tell.
HK_DEVICE bool hidden_false() {
    int zero;
    asm volatile("mov.u32 %0, 0;" : "=r"(zero));
    return zero;
}

HK_DEVICE void atomic_max(uint64_t *at, uint64_t value) {
    atomicMax(reinterpret_cast<unsigned long long *>(at), value);
}

HK_DEVICE uint32_t atomic_increment(uint32_t *at) {
    return atomicAdd(at, 1);
}

HK_DEVICE void wait_for_count(const uint32_t *at, uint32_t count) {
    while (*static_cast<const volatile uint32_t *>(at) < count)
        __nanosleep(100);
}

HK_DEVICE void release_to_device() {
    __threadfence();
}

HK_DEVICE void acquire_from_device() {
    __threadfence();
}

constexpr bool MERGES_SHARED_INCREMENTS = true; // ATOMS.POPC.INC

// Each returns the word as it was.
HK_DEVICE uint32_t add_to_shared(uint32_t *at, uint32_t amount) {
    return atomicAdd(at, amount);
}

HK_DEVICE uint32_t max_in_shared(uint32_t *at, uint32_t value) {
    return atomicMax(at, value);
}

HK_DEVICE uint32_t or_in_shared(uint32_t *at, uint32_t bits) {
    return atomicOr(at, bits);
}

HK_DEVICE uint32_t swap_if_zero_in_shared(uint32_t *at, uint32_t value) {
    return atomicCAS(at, 0, value);
}

constexpr bool HAS_CLUSTERS = HK_HAS(HK_CLUSTERS);

HK_DEVICE void cluster_barrier() {
#if HK_HAS(HK_CLUSTERS)
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// The same, but it orders only stores to the block's own shared memory, in a tenth of the time.
HK_DEVICE void cluster_barrier_for_own_stores() {
#if HK_HAS(HK_CLUSTERS) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;"
                 " barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.acquire.aligned;" ::
                     : "memory");
#else
    cluster_barrier();
#endif
}

// A barrier in two halves that orders nothing. It keeps a block from ending while others read it.
HK_DEVICE void cluster_arrive() {
#if HK_HAS(HK_CLUSTERS)
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

HK_DEVICE void cluster_wait() {
#if HK_HAS(HK_CLUSTERS)
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// From the same place in the shared memory of the cluster's block of this rank.
HK_DEVICE uint32_t load_word_from_cluster([[maybe_unused]] const void *shared,
                                          [[maybe_unused]] int rank) {
    uint32_t word = 0;
#if HK_HAS(HK_CLUSTERS)
    asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %1, %2;"
                 " ld.shared::cluster.u32 %0, [at]; }"
                 : "=r"(word)
                 : "r"((uint32_t)__cvta_generic_to_shared(shared)), "r"(rank)
                 : "memory");
#endif
    return word;
}

HK_DEVICE bytes16 load_from_cluster([[maybe_unused]] const void *shared,
                                    [[maybe_unused]] int rank) {
    bytes16 words = {};
#if HK_HAS(HK_CLUSTERS)
    asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %4, %5;"
                 " ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [at]; }"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "r"((uint32_t)__cvta_generic_to_shared(shared)), "r"(rank)
                 : "memory");
#endif
    return words;
}

// And to it.
HK_DEVICE void store_to_cluster([[maybe_unused]] const void *shared, [[maybe_unused]] int rank,
                                [[maybe_unused]] const bytes8 &words) {
#if HK_HAS(HK_CLUSTERS)
    asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %0, %1;"
                 " st.shared::cluster.v2.u32 [at], {%2, %3}; }"
                 :
                 : "r"((uint32_t)__cvta_generic_to_shared(shared)), "r"(rank), "r"(words.at[0]),
                   "r"(words.at[1])
                 : "memory");
#endif
}

// The clobber keeps loads below the wait. So does the absence of __restrict__ in every kernel.
HK_DEVICE void wait_for_previous_kernel() {
#if HK_HAS(HK_PDL)
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Has the value worked out here, and not where it is first used. The assembler sees through
// anything less than an effect, so this has one that does no harm.
HK_DEVICE void settle(uint64_t value) {
    asm volatile("{ .reg .pred rare; setp.eq.u64 rare, %0, 0x5EED; @rare nanosleep.u32 0; }"
                 :
                 : "l"(value)
                 : "memory");
}

HK_DEVICE void let_next_kernel_start() {
#if HK_HAS(HK_PDL)
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

} // namespace hipkv

#endif
