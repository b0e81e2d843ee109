#include "runtime/platform.h"

#include <stdio.h>

#include "machine.h"

const void *hk_platform_runtime(void) {
    return HK_PLATFORM;
}

hipError_t hk_platform_identify(hk_device *device) {
    device->target = HK_TARGET;
    device->xcds = EMULATED_XCDS;
    device->shared_bytes = EMULATED_SHARED_BYTES;
    snprintf(device->name, sizeof device->name, "CPU emulating %s", HK_ARCHITECTURES);
    snprintf(device->architecture, sizeof device->architecture, "%s", HK_ARCHITECTURES);
    return hipSuccess;
}

hipError_t hk_platform_launch(const hk_device *device, hk_kernel *kernel, hk_grid grid,
                              void **arguments, hipStream_t stream, bool pdl) {
    (void)device;
    (void)pdl;
    return hipLaunchKernel(kernel->function, (dim3){grid.blocks, 1, 1},
                           (dim3){(uint32_t)kernel->threads, 1, 1}, arguments,
                           (size_t)kernel->shared_bytes, stream);
}
