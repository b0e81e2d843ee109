/* What differs between the three platforms on the host, beyond the names in hip_api.h. */
#ifndef HK_RUNTIME_PLATFORM_H
#define HK_RUNTIME_PLATFORM_H

#include <stdbool.h>

#include "hip_api.h"
#include "runtime/kernel.h"

enum { HK_MAX_DEVICES = 64 };

typedef struct hk_device {
    int index;
    uint32_t target; /* one bit of target/targets.h; 0 if this build has no code for it */
    int compute_units;
    int xcds; /* that have an L2 each and take blocks in turn; 0 counts as 1 */
    int wave_size;
    int shared_bytes; /* for one block */
    int max_blocks;   /* in one launch */
    /* By the log2 of a cluster's blocks: the compute units that such clusters can fill. */
    int clustered_units[HK_LOG2_WIDE_CLUSTER + 1];
    char name[256];
    char architecture[32];
} hk_device;

typedef enum { HK_MEMORY_PAGEABLE, HK_MEMORY_PINNED, HK_MEMORY_DEVICE } hk_memory_kind;

typedef struct hk_memory {
    hk_memory_kind kind;
    int device;           /* of HK_MEMORY_DEVICE */
    const char *conflict; /* null, or the story of another copy of the runtime that owns it */
} hk_memory;

/* Fills in target, xcds, shared_bytes, clustered_units, name and architecture for device->index,
 * the current device.
 */
HK_EXTERN hipError_t hk_platform_identify(hk_device *device);

/* Stands for the runtime in use. On AMD that can change until the first launch or allocation. */
HK_EXTERN const void *hk_platform_runtime(void);

/* Memory that the runtime does not know is pageable. Leaves no error pending. */
HK_EXTERN hk_memory hk_platform_locate(const void *pointer);

typedef struct hk_grid {
    uint32_t blocks;
    int log2_cluster; /* 0, or one for which the device has clustered_units */
} hk_grid;

HK_EXTERN hipError_t hk_platform_launch(const hk_device *device, hk_kernel *kernel, hk_grid grid,
                                        void **arguments, hipStream_t stream, bool pdl);

#endif
