// How every kernel is declared, and how it begins.
#ifndef HK_DEVICE_ENTRY_H
#define HK_DEVICE_ENTRY_H

#include "target/target.h"

// The hk_kernel for a __global__ function of (parameters, first_block).
#define HK_KERNEL(name, threads, shared_bytes, ...)                                                \
    {name, HK_KERNEL_ADDRESS(__VA_ARGS__), threads, (int32_t)(shared_bytes), 0}

namespace hipkv {

// Call this before touching global memory. Returns the block's index in the whole call.
// The next kernel is let go only after the wait, so it may rely on all kernels before this one.
HK_DEVICE int64_t begin_block(int64_t first_block) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    return first_block + block_index_in_launch();
}

} // namespace hipkv

#endif
