/* How host code names a kernel. */
#ifndef HK_RUNTIME_KERNEL_H
#define HK_RUNTIME_KERNEL_H

#include <stdint.h>

#ifdef __cplusplus
#define HK_EXTERN extern "C"
#else
#define HK_EXTERN extern
#endif

/* What device code is compiled for. They are bits, so that a kernel can serve a set of them. */
enum {
    HK_GFX90A = 1 << 0,
    HK_GFX942 = 1 << 1,
    HK_GFX950 = 1 << 2,
    HK_GFX1100 = 1 << 3,
    HK_GFX1201 = 1 << 4,
    HK_SM80 = 1 << 5,
    HK_SM90 = 1 << 6, /* portable PTX, for chips after Hopper */
    HK_SM90A = 1 << 7,
    HK_CDNA = HK_GFX90A | HK_GFX942 | HK_GFX950,
    HK_RDNA = HK_GFX1100 | HK_GFX1201,
    HK_NVIDIA = HK_SM80 | HK_SM90 | HK_SM90A,
    HK_EVERY_TARGET = HK_CDNA | HK_RDNA | HK_NVIDIA
};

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
