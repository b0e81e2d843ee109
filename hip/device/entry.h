// How every kernel is declared, and how it begins.
#ifndef HK_DEVICE_ENTRY_H
#define HK_DEVICE_ENTRY_H

#include "target/target.h"

// The hk_kernel for a __global__ function of (parameters, first_block).
#define HK_KERNEL(name, threads, shared_bytes, ...)                                                \
    {name, HK_KERNEL_ADDRESS(__VA_ARGS__), threads, (int32_t)(shared_bytes), 0}

namespace hipkv {

constexpr int COLD_BLOCKS = 512;

// Call this before touching global memory. Returns the block's index in the whole call.
// The next kernel is let go before the wait, so that in a chain of short kernels no launch shows.
template <typename Params>
HK_DEVICE int64_t begin_block(const Params &params, int64_t first_block) {
    let_next_kernel_start();
    // A launch's first blocks find its parameters cold. They load them while the previous kernel
    // still runs.
    if (block_index_in_launch() < COLD_BLOCKS) {
        uint32_t mixed = 0;
        UNROLL
        for (unsigned word = 0; word < sizeof params / 4; word += 16)
            mixed ^= reinterpret_cast<const uint32_t *>(&params)[word];
        settle(mixed);
    }
    wait_for_previous_kernel();
    return first_block + block_index_in_launch();
}

} // namespace hipkv

#endif
