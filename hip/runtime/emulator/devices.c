/* The current device, its grid limit, and the pending error. */
#include <stdlib.h>

#include "hip_api.h"
#include "state.h"

static _Thread_local int current_device;
static _Thread_local hipError_t pending_error;
static _Thread_local const char *error_text = "no error";

hipError_t hk_emulator_fail(hipError_t error, const char *why) {
    error_text = why;
    return pending_error = error;
}

hipError_t hipGetLastError(void) {
    const hipError_t error = pending_error;
    pending_error = hipSuccess;
    return error;
}

const char *hipGetErrorString(hipError_t error) {
    return error == hipSuccess ? "no error" : error_text;
}

int hk_emulator_current_device(void) {
    return current_device;
}

hipError_t hipGetDeviceCount(int *count) {
    *count = EMULATED_DEVICES;
    return hipSuccess;
}

hipError_t hipGetDevice(int *device) {
    *device = current_device;
    return hipSuccess;
}

hipError_t hipSetDevice(int device) {
    if (device < 0 || device >= EMULATED_DEVICES)
        return hk_emulator_fail(hipErrorInvalidDevice, "no such device");
    current_device = device;
    return hipSuccess;
}

int hk_emulator_max_blocks(void) {
    const char *text = getenv("HIPKV_EMULATOR_MAX_BLOCKS");
    const long lowered = text ? strtol(text, NULL, 0) : 0;
    return lowered > 0 && lowered < INT32_MAX ? (int)lowered : INT32_MAX;
}
