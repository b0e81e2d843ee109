#include <hipkv/device.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core/call.h"

#define TEXT(number) #number
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *hipkv_version(void) {
    return VERSION_TEXT(HIPKV_VERSION_MAJOR, HIPKV_VERSION_MINOR, HIPKV_VERSION_PATCH);
}

const char *hipkv_platform(void) {
    return HK_PLATFORM;
}

const char *hipkv_architectures(void) {
    return HK_ARCHITECTURES;
}

/* Lets a large chip stand in for a small one in tests. */
static void lower_shared_memory(hk_device *device) {
    const char *text = secure_getenv("HIPKV_TEST_SHARED_KIB");
    const long kib = text ? strtol(text, NULL, 10) : 0;
    if (kib > 0 && kib < device->shared_bytes / 1024)
        device->shared_bytes = (int)kib * 1024;
}

static hipError_t describe(hk_device *device) {
    const int index = device->index;
    hipError_t error = hk_platform_identify(device);
    lower_shared_memory(device);
    if (!error)
        error = hipDeviceGetAttribute(&device->compute_units, hipDeviceAttributeMultiprocessorCount,
                                      index);
    if (!error)
        error = hipDeviceGetAttribute(&device->wave_size, hipDeviceAttributeWarpSize, index);
    if (!error)
        error = hipDeviceGetAttribute(&device->max_blocks, hipDeviceAttributeMaxGridDimX, index);
    return error;
}

static int current_index(hk_call *call) {
    int index = 0;
    hipError_t error = hipGetDevice(&index);
    /* Some runtimes tell that there is no device only when asked to count. */
    if (error) {
        int count = 0;
        const hipError_t counting = hipGetDeviceCount(&count);
        error = counting ? counting : count == 0 ? hipErrorNoDevice : error;
    }
    hk_fail_if_runtime_error(call, error, "finding the current device");
    hk_check_size(call, "the current device", index, 0, HK_MAX_DEVICES - 1);
    return index;
}

const hk_device *hk_current_device(hk_call *call) {
    static hk_device devices[HK_MAX_DEVICES];
    static const void *_Atomic described_by[HK_MAX_DEVICES];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

    const int index = call->status ? 0 : current_index(call);
    if (call->status)
        return NULL;
    hk_device *device = &devices[index];
    const void *runtime = hk_platform_runtime();
    if (described_by[index] != runtime) {
        pthread_mutex_lock(&lock);
        if (described_by[index] != runtime) {
            device->index = index;
            hk_fail_if_runtime_error(call, describe(device), "reading the device's properties");
            described_by[index] = call->status ? NULL : runtime;
        }
        pthread_mutex_unlock(&lock);
    }
    if (!call->status && !device->target)
        hk_fail(call, HIPKV_ERROR_NO_CODE_FOR_DEVICE, "device %d, %s, is %s; this build has %s",
                index, device->name, device->architecture, HK_ARCHITECTURES);
    return call->status ? NULL : device;
}

hipkv_status hipkv_get_device_info(hipkv_device_info *info) {
    hk_call call = {.operation = __func__};
    const hk_device *device = hk_current_device(&call);
    if (!device)
        return call.status;
    const hipkv_dtype native_fp8 = hk_traits_of(device->target).native_fp8;
    hipkv_device_info ours = {.index = device->index,
                              .name = device->name,
                              .architecture = device->architecture,
                              .compute_units = device->compute_units,
                              .wave_size = device->wave_size,
                              .shared_memory_bytes = device->shared_bytes,
                              .fp8_dtype = native_fp8 ? native_fp8 : HIPKV_FP8_E4M3};
    hk_fail_if_runtime_error(&call, hipRuntimeGetVersion(&ours.runtime_version),
                             "reading the runtime's version");
    hk_write_struct(&call, "info", info, &ours, sizeof ours);
    return call.status;
}
