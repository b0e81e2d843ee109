// How every kernel is declared, and how it begins.
#ifndef HK_DEVICE_ENTRY_H
#define HK_DEVICE_ENTRY_H

#include "target/target.h"

// The hk_kernel for a __global__ function of (parameters, first_block).
#define HK_KERNEL(name, threads, shared_bytes, ...)                                                \
    {name, HK_KERNEL_ADDRESS(__VA_ARGS__), threads, (int32_t)(shared_bytes), 0}

namespace hipkv {

// Each launch finds its parameters cold. This loads them while the previous kernel still runs.
template <size_t BYTES>
HK_DEVICE void warm_parameters(const void *params) {
    if constexpr (BYTES > 0) {
        uint32_t mixed = 0;
        UNROLL
        for (unsigned word = 0; word < BYTES / 4; word += 16)
            mixed ^= static_cast<const uint32_t *>(params)[word];
        settle(mixed);
    }
}

// Call this before touching global memory. Returns the block's index in the whole call.
template <typename Params>
HK_DEVICE int64_t begin_block(const Params &params, int64_t first_block) {
    // Larger ones are tables, of which a block reads little.
    warm_parameters<(sizeof params <= 1280 ? sizeof params : 0)>(&params);
    wait_for_previous_kernel();
    let_next_kernel_start();
    return first_block + block_index_in_launch();
}

// The same for a kernel that does what it can before it calls wait_for_previous_kernel itself. The
// next kernel may start at once, so a whole chain of launches piles up. That hides the launch of a
// kernel with little to do, such as attention's combine, and slows most others.
template <size_t PARAMETER_BYTES>
HK_DEVICE int64_t begin_block_early(const void *params, int64_t first_block) {
    let_next_kernel_start();
    warm_parameters<PARAMETER_BYTES>(params);
    return first_block + block_index_in_launch();
}

} // namespace hipkv

#endif
