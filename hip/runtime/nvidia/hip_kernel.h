/* The HIP kernel language under nvcc, which already knows its keywords. */
#ifndef HK_RUNTIME_HIP_KERNEL_H
#define HK_RUNTIME_HIP_KERNEL_H

#include "target/compiled.h"

/* Lets a kernel index and point into its parameters without a private copy. */
#define HK_KERNEL_ARGUMENT const __grid_constant__
#define HK_KERNEL_ADDRESS(...) reinterpret_cast<const void *>(&__VA_ARGS__)

/* ptxas warns of more resident threads than the chip has room for. */
#define HK_THREADS_IF_CHIP(unused, chip, build, number, threads)                                   \
    HK_CUDA_ARCH == (number) ? (threads):
static constexpr __host__ __device__ int hk_resident_blocks(int threads, int wanted) {
    const int room = HK_NVIDIA_TABLE(HK_SKIP_ROW, HK_THREADS_IF_CHIP, ) 1024 /* in the host pass */;
    return threads * wanted > room ? room / threads : wanted;
}
#define HK_LAUNCH_BOUNDS(threads, blocks)                                                          \
    __launch_bounds__(threads, hk_resident_blocks(threads, blocks))
#define HK_STRICT_LAUNCH_BOUNDS(threads, blocks) HK_LAUNCH_BOUNDS(threads, blocks)
#define HK_LARGE_LAUNCH_BOUNDS(threads, blocks, is_large) HK_LAUNCH_BOUNDS(threads, blocks)

static inline __device__ char *hk_dynamic_shared() {
    extern __shared__ __align__(1024) char hk_shared[];
    return hk_shared;
}

#endif
