#include "mock_runtime.h"

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

mock_state mock = {.architecture = "gfx942:sramecc+:xnack-", .compute_units = 304};

void *__hipRegisterFatBinary(const void *image);
void __hipRegisterFunction(void *binary, const void *function, char *name);

#if HIP_VERSION >= 70100000
#define ATTRIBUTE_XCDS hipDeviceAttributeNumberOfXccs
#else
#define ATTRIBUTE_XCDS (hipDeviceAttributeAmdSpecificBegin + 18)
#endif

enum { MAX_KERNELS = 4096 };
static struct {
    const void *function;
    const char *name;
} registered[MAX_KERNELS];

void *__hipRegisterFatBinary(const void *image) {
    const struct {
        uint32_t magic, version;
        const char *bundle;
    } *wrapper = image;
    static const char bundle_magic[] = "__CLANG_OFFLOAD_BUNDLE__";
    if (mock.refuses_binaries || mock.binaries == MOCK_MAX_BINARIES ||
        wrapper->magic != 0x48495046 /* HIPF */ ||
        memcmp(wrapper->bundle, bundle_magic, strlen(bundle_magic)) != 0)
        return NULL;
    mock.bundles[mock.binaries++] = wrapper->bundle;
    return &mock;
}

void __hipRegisterFunction(void *binary, const void *function, char *name) {
    if (binary != &mock || mock.kernels == MAX_KERNELS)
        return;
    registered[mock.kernels].function = function;
    registered[mock.kernels++].name = name;
}

hipError_t hipLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                           size_t shared_bytes, hipStream_t stream) {
    memcpy(mock.argument, arguments[0], (size_t)mock.keeps_argument_bytes);
    (void)shared_bytes;
    for (int i = 0; i < mock.kernels; i++)
        if (registered[i].function == function) {
            mock.launches++;
            mock.launched_kernel = registered[i].name;
            mock.blocks = grid.x * grid.y * grid.z;
            mock.threads = block.x * block.y * block.z;
            mock.stream = stream;
            return (hipError_t)mock.launch_error;
        }
    return hipErrorInvalidDeviceFunction;
}

hipError_t hipGetDeviceCount(int *count) {
    *count = mock.second_architecture ? 2 : 1;
    return hipSuccess;
}

hipError_t hipGetDevice(int *device) {
    *device = 0;
    return hipSuccess;
}

/* From ROCm 6 on, the header renames this function and its struct. */
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    memset(properties, 0x55, sizeof *properties);
    snprintf(properties->name, sizeof properties->name, "Mock Instinct");
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s",
             device ? mock.second_architecture : mock.architecture);
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    (void)device;
    if (attribute == ATTRIBUTE_XCDS && mock.xcds) {
        *value = mock.xcds;
        return hipSuccess;
    }
    switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount: *value = mock.compute_units; break;
    case hipDeviceAttributeWarpSize: *value = 64; break;
    case hipDeviceAttributeMaxGridDimX: *value = INT32_MAX; break;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = 65536; break;
    default: return (hipError_t)(mock.pending_error = hipErrorInvalidValue);
    }
    return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute attribute, void *pointer) {
    (void)pointer;
    const bool is_pinned = mock.memory_device == -1;
    if (mock.memory_device >= -1 && attribute == HIP_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)value = is_pinned ? hipMemoryTypeHost : hipMemoryTypeDevice;
    else if (mock.memory_device >= -1 && attribute == HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = is_pinned ? 1 : mock.memory_device;
    else
        return (hipError_t)(mock.pending_error = hipErrorInvalidValue);
    return hipSuccess;
}

hipError_t hipRuntimeGetVersion(int *version) {
    *version = 12345;
    return hipSuccess;
}

hipError_t hipGetLastError(void) {
    const hipError_t error = (hipError_t)mock.pending_error;
    mock.pending_error = hipSuccess;
    return error;
}

const char *hipGetErrorString(hipError_t error) {
    (void)error;
    return "the mock refuses";
}
