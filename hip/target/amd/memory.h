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

// The hint is for NVIDIA's caches.
HK_DEVICE bytes16 load_with_hint(const char *global, bool /* is_last_use */) {
    return load_anywhere<bytes16>(global, true);
}

// For a pointer whose origin the compiler cannot see. A generic load would count as an LDS access
// too, and each wait for LDS would wait for it.
template <typename Value>
HK_DEVICE Value load_global(const char *from) {
#ifdef __HIP_DEVICE_COMPILE__
    typedef uint32_t words __attribute__((vector_size(sizeof(Value))));
    typedef words loose_words __attribute__((aligned(1)));
    const words loaded = *(const __attribute__((address_space(1))) loose_words *)from;
    return bits_as<Value>(loaded);
#else
    return load_anywhere<Value>(from, false);
#endif
}

// In global memory. As a function's own constant, it needs no registration with the runtime.
HK_DEVICE const char *zero_bytes() {
    alignas(16) static const uint32_t ZEROS[ZERO_BYTES / 4] = {};
    return reinterpret_cast<const char *>(ZEROS);
}

HK_DEVICE bytes16 load_or_zero(const char *from, bool is_wanted) {
    return is_wanted ? load<bytes16>(from) : bytes16{};
}

// The loads of direct_loads.h cannot scatter or fill with zeros. So the portable loop prefetches
// into registers, and these three are never called.
constexpr bool HAS_ASYNC_COPY = false;
template <bool WHOLE_LINES = false>
__device__ void copy_async(char *shared, const char *global, bool is_wanted);
__device__ void commit_async_copies();
template <int PENDING>
__device__ void wait_for_async_copies();

// A hint that the cache line will be read soon.
HK_DEVICE void prefetch_line(const char * /* global */) {}

} // namespace hipkv

#endif
