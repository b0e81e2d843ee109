#ifndef HK_TARGET_AMD_MEMORY_H
#define HK_TARGET_AMD_MEMORY_H

#include "target/common.h"

namespace hipkv {

constexpr bool LOADS_NEED_ALIGNMENT = false;

// From global memory, at any alignment.
template <typename Value>
HK_DEVICE Value load_anywhere(const char *from, bool /* is_aligned */) {
    Value value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

// Direct-to-LDS loads cannot fill with zeros, and move 4 bytes a lane before gfx950. So rows are
// prefetched into registers, and these three are never called.
constexpr bool HAS_ASYNC_COPY = false;
__device__ void copy_async(char *shared, const char *global, bool is_wanted);
__device__ void commit_async_copies();
template <int PENDING>
__device__ void wait_for_async_copies();

// A hint that the cache line will be read soon.
HK_DEVICE void prefetch_line(const char * /* global */) {}

} // namespace hipkv

#endif
