/* The HIP kernel language under nvcc, which already knows its keywords. */
#ifndef HK_RUNTIME_HIP_KERNEL_H
#define HK_RUNTIME_HIP_KERNEL_H

/* Lets a kernel index and point into its parameters without a private copy. */
#define HK_KERNEL_ARGUMENT const __grid_constant__
#define HK_KERNEL_ADDRESS(...) reinterpret_cast<const void *>(&__VA_ARGS__)
#define HK_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

static inline __device__ char *hk_dynamic_shared() {
    extern __shared__ __align__(1024) char hk_shared[];
    return hk_shared;
}

#endif
