#include <stdarg.h>
#include <stdio.h>

#include "core/call.h"

static _Thread_local char last_error[1024];

const char *hipkv_last_error(void) {
    return last_error;
}

const char *hipkv_status_name(hipkv_status status) {
#define NAME(constant)                                                                             \
    case constant: return #constant
    switch (status) {
        NAME(HIPKV_SUCCESS);
        NAME(HIPKV_ERROR_ARGUMENT);
        NAME(HIPKV_ERROR_DTYPE);
        NAME(HIPKV_ERROR_UNSUPPORTED);
        NAME(HIPKV_ERROR_WORKSPACE);
        NAME(HIPKV_ERROR_NO_DEVICE);
        NAME(HIPKV_ERROR_NO_CODE_FOR_DEVICE);
        NAME(HIPKV_ERROR_WRONG_DEVICE);
        NAME(HIPKV_ERROR_RUNTIME);
    default: return "unknown status";
    }
}

void hk_fail(hk_call *call, hipkv_status status, const char *format, ...) {
    if (call->status)
        return;
    call->status = status;
    const int prefix = snprintf(last_error, sizeof last_error, "%s: ", call->operation);
    va_list values;
    va_start(values, format);
    vsnprintf(last_error + prefix, sizeof last_error - (size_t)prefix, format, values);
    va_end(values);
}

void hk_fail_if_runtime_error(hk_call *call, hipError_t error, const char *doing) {
    if (error == hipSuccess)
        return;
    const bool no_device = error == hipErrorNoDevice || error == hipErrorInsufficientDriver;
    hk_fail(call, no_device ? HIPKV_ERROR_NO_DEVICE : HIPKV_ERROR_RUNTIME, "%s: %s (error %d)",
            no_device ? "no device" : doing, hipGetErrorString(error), (int)error);
    /* We have reported it. Left pending, it would fail the caller's next check too. */
    (void)hipGetLastError();
}

hipkv_fault_info hipkv_decode_fault(hipkv_fault fault) {
    if (!fault)
        return (hipkv_fault_info){HIPKV_FAULT_NONE, 0, 0};
    const uint64_t position = ~fault >> HK_FAULT_KIND_BITS;
    return (hipkv_fault_info){.kind = (int32_t)(fault & ((1U << HK_FAULT_KIND_BITS) - 1)),
                              .row = (int32_t)(position >> HK_FAULT_COLUMN_BITS),
                              .column = (int32_t)(position & ((1U << HK_FAULT_COLUMN_BITS) - 1))};
}
