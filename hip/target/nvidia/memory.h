#ifndef HK_TARGET_NVIDIA_MEMORY_H
#define HK_TARGET_NVIDIA_MEMORY_H

#include "target/common.h"

namespace hipkv {

constexpr bool LOADS_NEED_ALIGNMENT = true;

template <typename Value>
HK_DEVICE Value load_anywhere(const char *from, bool is_aligned) {
    if (is_aligned)
        return load<Value>(from);
    packet<uint32_t, sizeof(Value) / 4> words = {};
    UNROLL
    for (unsigned i = 0; i < sizeof(Value); i++)
        words.at[i / 4] |= (uint32_t)load<uint8_t>(from + i) << i % 4 * 8;
    return bits_as<Value>(words);
}

// Predicated: a branch here would make the compiler wait for the loads before it.
HK_DEVICE bytes16 load_or_zero(const char *from, bool is_wanted) {
    bytes16 words = {};
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
                 " @wanted ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words.at[0]), "+r"(words.at[1]), "+r"(words.at[2]), "+r"(words.at[3])
                 : "l"(from), "r"((int)is_wanted)
                 : "memory");
    return words;
}

// After their last use, the caches evict these 16 aligned bytes first, and keep what else they
// have.
HK_DEVICE bytes16 load_with_hint(const char *global, bool is_last_use) {
    bytes16 words;
    asm volatile("{ .reg .pred last; setp.ne.b32 last, %5, 0;"
                 " @last ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                 " @!last ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(global), "r"((int)is_last_use));
    return words;
}

// For a pointer whose origin the compiler cannot see. It is aligned if LOADS_NEED_ALIGNMENT.
template <typename Value>
HK_DEVICE Value load_global(const char *from) {
    __builtin_assume(__isGlobal(from));
    return load<Value>(from);
}

// In global memory.
HK_DEVICE const char *zero_bytes() {
    static __device__ bytes16 zeros[ZERO_BYTES / 16];
    return reinterpret_cast<const char *>(zeros);
}

HK_DEVICE uint32_t shared_address(const void *shared) {
    return (uint32_t)__cvta_generic_to_shared(shared);
}

constexpr bool HAS_ASYNC_COPY = true;

// Copies 16 aligned bytes; unless they are wanted, writes zeros and reads nothing. With
// WHOLE_LINES, L2 fetches all 128 bytes around them.
template <bool WHOLE_LINES = false>
HK_DEVICE void copy_async(char *shared, const char *global, bool is_wanted) {
    const int read = is_wanted ? 16 : 0;
    if constexpr (WHOLE_LINES)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :
                     : "r"(shared_address(shared)), "l"(global), "r"(read)
                     : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(shared_address(shared)), "l"(global), "r"(read)
                     : "memory");
}

// Closes a group of this thread's copies.
HK_DEVICE void commit_async_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING>
HK_DEVICE void wait_for_async_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

HK_DEVICE void prefetch_line(const char *global) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

} // namespace hipkv

#endif
