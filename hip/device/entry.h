// How every kernel is declared, and how it begins.
#ifndef HK_DEVICE_ENTRY_H
#define HK_DEVICE_ENTRY_H

#include "target/target.h"

// The hk_kernel for a __global__ function of (parameters, first_block).
#define HK_KERNEL(name, threads, shared_bytes, ...)                                                \
    {name, HK_KERNEL_ADDRESS(__VA_ARGS__), threads, (int32_t)(shared_bytes), 0}

namespace hipkv {

// Each launch finds its parameters cold. This loads them while the previous kernel still runs.
// Larger ones are tables, of which a block reads little.
template <typename Params>
HK_DEVICE void warm_parameters(const Params &params) {
    if constexpr (sizeof params <= 1280) {
        uint32_t mixed = 0;
        UNROLL
        for (unsigned word = 0; word < sizeof params / 4; word += 16)
            mixed ^= reinterpret_cast<const uint32_t *>(&params)[word];
        settle(mixed);
    }
}

// When the next kernel may start. Before the wait, a whole chain of launches piles up. That hides
// the launch of a very short kernel, such as attention's combine, and slows most others.
enum next_start { AFTER_WAIT, BEFORE_WAIT };

// Call this before touching global memory. Returns the block's index in the whole call.
template <next_start NEXT = AFTER_WAIT, typename Params>
HK_DEVICE int64_t begin_block(const Params &params, int64_t first_block) {
    if (NEXT == BEFORE_WAIT)
        let_next_kernel_start();
    warm_parameters(params);
    wait_for_previous_kernel();
    if (NEXT == AFTER_WAIT)
        let_next_kernel_start();
    return first_block + block_index_in_launch();
}

} // namespace hipkv

#endif
