#include <hipkv/device.h>

#include "core/call.h"

hipkv_status hipkv_malloc(void **pointer, size_t bytes) {
    hk_call call = {.operation = __func__};
    HK_REQUIRE(&call, pointer, "pointer is null");
    if (hk_current_device(&call))
        hk_fail_if_runtime_error(&call, hipMalloc(pointer, bytes), "allocating");
    return call.status;
}

hipkv_status hipkv_free(void *pointer) {
    hk_call call = {.operation = __func__};
    if (pointer)
        hk_fail_if_runtime_error(&call, hipFree(pointer), "freeing");
    return call.status;
}

hipkv_status hipkv_memcpy(void *to, const void *from, size_t bytes) {
    hk_call call = {.operation = __func__};
    if (bytes == 0)
        return HIPKV_SUCCESS;
    HK_REQUIRE(&call, to && from, "%s is null", to ? "from" : "to");
    if (hk_current_device(&call))
        hk_fail_if_runtime_error(&call, hipMemcpy(to, from, bytes, hipMemcpyDefault), "copying");
    return call.status;
}
