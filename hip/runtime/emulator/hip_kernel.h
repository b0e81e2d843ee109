// The HIP kernel language for a host C++ compiler.
#ifndef HK_RUNTIME_HIP_KERNEL_H
#define HK_RUNTIME_HIP_KERNEL_H

#include "builtins.h"
#include "machine.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline

using hk_bf16 = short;

#define HK_KERNEL_ARGUMENT const
#define HK_KERNEL_ADDRESS(...) (&emulator::kernel<__VA_ARGS__>::entry)
#define HK_STRICT_LAUNCH_BOUNDS(threads, blocks) HK_LAUNCH_BOUNDS(threads, blocks)
#define HK_LARGE_LAUNCH_BOUNDS(threads, blocks, is_large) HK_LAUNCH_BOUNDS(threads, blocks)
#define HK_LAUNCH_BOUNDS(threads, blocks)

static inline char *hk_dynamic_shared() {
    return hipkv_emulator_thread()->shared;
}

namespace emulator {

template <auto FUNCTION>
struct kernel;

template <typename Parameters, void (*FUNCTION)(Parameters, int64_t)>
struct kernel<FUNCTION> {
    static void run(const void *parameters, int64_t first_block) {
        FUNCTION(*static_cast<const Parameters *>(parameters), first_block);
    }
    static constexpr emulated_kernel entry = {run, sizeof(Parameters)};
};

} // namespace emulator

#endif
