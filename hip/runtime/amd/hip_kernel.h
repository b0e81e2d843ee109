/* The HIP kernel language on AMD. hip/target uses builtins alone, so no device library is needed,
 * and leaving out hip_runtime.h saves seconds on each file and target. */
#ifndef HK_RUNTIME_HIP_KERNEL_H
#define HK_RUNTIME_HIP_KERNEL_H

#include <hip/hip_runtime_api.h>

#include "target/compiled.h"

/* Debian's hipcc is clang 15. */
#if __clang_major__ < 17
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_ballot_w64(vote) __builtin_amdgcn_uicmp(vote, 0, 33 /* not equal */)
#endif

#if HK_MATRIX == HK_MFMA_K32
using hk_bf16 = __bf16;
#endif

#define HK_KERNEL_ARGUMENT const
#define HK_KERNEL_ADDRESS(...) reinterpret_cast<const void *>(&__VA_ARGS__)

/* Two waves a SIMD cap a kernel at 256 registers, which keeps accumulators out of CDNA's second
 * register file, where vector instructions cannot reach them. */
#define HK_LAUNCH_BOUNDS(threads, blocks) HK_LARGE_LAUNCH_BOUNDS(threads, blocks, false)
/* For a kernel that needs both files, if `is_large`. */
#define HK_LARGE_LAUNCH_BOUNDS(threads, blocks, is_large)                                          \
    __attribute__((amdgpu_flat_work_group_size(1, threads),                                        \
                   amdgpu_waves_per_eu((is_large) ? 1 : 2)))
/* For one that must leave room for `blocks`, on CDNA's four SIMDs of 64 lanes. */
#define HK_STRICT_LAUNCH_BOUNDS(threads, blocks)                                                   \
    __attribute__((amdgpu_flat_work_group_size(1, threads),                                        \
                   amdgpu_waves_per_eu((threads) * (blocks) / 256)))

static inline __device__ char *hk_dynamic_shared() {
    extern __shared__ __attribute__((aligned(16))) char hk_shared[];
    return hk_shared;
}

#endif
