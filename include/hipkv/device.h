/* The build, the current device, and its memory. */
#ifndef HIPKV_DEVICE_H
#define HIPKV_DEVICE_H

#include "status.h"
#include "tensor.h"

/* "amd", "nvidia" or "emulator". */
HIPKV_API const char *hipkv_platform(void);

/* The architectures that this build holds code for, separated by spaces. */
HIPKV_API const char *hipkv_architectures(void);

typedef struct hipkv_device_info {
    uint32_t struct_size;
    int32_t index;
    const char *name;         /* static */
    const char *architecture; /* static, such as "gfx942" or "sm_90" */
    int32_t compute_units;
    int32_t wave_size;
    int32_t shared_memory_bytes; /* the most that one block can have */
    int32_t runtime_version;     /* as the runtime reports it */
    /* The e4m3 encoding to give a new cache: that of the chip's fp8 matrix instructions, or OCP if
     * it has none. The other works too, but the indexer then multiplies in fp16. */
    hipkv_dtype fp8_dtype;
    uint32_t flags; /* none yet */
} hipkv_device_info;

/* Describes the current device. The caller sets info->struct_size. */
HIPKV_API hipkv_status hipkv_get_device_info(hipkv_device_info *info);

/* Device memory for programs that have no GPU runtime of their own; operations take any device
 * memory. Unlike operations, these three synchronise and cannot be captured. hipkv_memcpy copies in
 * any direction, after the work that is queued on the default stream. */
HIPKV_API hipkv_status hipkv_malloc(void **pointer, size_t bytes);
HIPKV_API hipkv_status hipkv_free(void *pointer);
HIPKV_API hipkv_status hipkv_memcpy(void *to, const void *from, size_t bytes);

#endif
