/* How host code names a kernel. */
#ifndef HK_RUNTIME_KERNEL_H
#define HK_RUNTIME_KERNEL_H

#include <stdint.h>

#include "target/targets.h"

#ifdef __cplusplus
#define HK_EXTERN extern "C"
#else
#define HK_EXTERN extern
#endif

enum { HK_LOG2_MAX_CLUSTER = 3, HK_MAX_CLUSTER = 1 << HK_LOG2_MAX_CLUSTER };
/* Only some devices have room for a cluster of this size. */
enum { HK_LOG2_WIDE_CLUSTER = 4, HK_WIDE_CLUSTER = 1 << HK_LOG2_WIDE_CLUSTER };

/* A __global__ function of (parameter struct, int64_t first_block). Blocks are counted in 64 bits:
 * a launch past the grid limit becomes several, each told where it starts. */
typedef struct hk_kernel {
    const char *name;
    const void *function;
    int32_t threads;
    int32_t shared_bytes;
    uint64_t prepared_devices; /* the platform's own, one bit a device */
} hk_kernel;

#endif
