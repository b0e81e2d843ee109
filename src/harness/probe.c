#include "harness/probe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/platform.h"

hipkv_device_info current_device(void) {
    hipkv_device_info info = HIPKV_INIT(hipkv_device_info);
    if (hipkv_get_device_info(&info) != HIPKV_SUCCESS) {
        fprintf(stderr, "%s\n", hipkv_last_error());
        exit(EXIT_FAILURE);
    }
    return info;
}

bool runs_on_cpu(void) {
    return strncmp(current_device().name, "CPU ", strlen("CPU ")) == 0;
}

static const hk_device *identify_device(void) {
    static _Thread_local hk_device device = {.index = -1};
    const int index = current_device().index;
    if (device.index != index) {
        device.index = index;
        HIP_MUST(hk_platform_identify(&device));
        HIP_MUST(hipDeviceGetAttribute(&device.max_blocks, hipDeviceAttributeMaxGridDimX, index));
    }
    return &device;
}

hk_traits current_traits(void) {
    return hk_traits_of(identify_device()->target);
}

bool sums_mixed_signs_exactly(void) {
    return current_traits().matrix != HK_WMMA_GFX11;
}

hipError_t probe_launch(hk_kernel *kernel, int64_t blocks, const void *params,
                        const hipkv_launch *launch) {
    const hk_device *device = identify_device();
    const int64_t within_32_bits = UINT32_MAX / (uint32_t)kernel->threads;
    const int64_t most = device->max_blocks < within_32_bits ? device->max_blocks : within_32_bits;
    hipError_t error = hipSuccess;
    for (int64_t first = 0; first < blocks && error == hipSuccess; first += most) {
        void *arguments[] = {(void *)params, &first};
        const int64_t count = blocks - first < most ? blocks - first : most;
        error = hk_platform_launch(device, kernel, (hk_grid){(uint32_t)count, 0}, arguments,
                                   launch ? launch->stream : NULL,
                                   launch && (launch->flags & HIPKV_LAUNCH_PDL));
    }
    return error;
}
