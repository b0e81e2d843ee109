#include "runtime/platform.h"

#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "bind.h"
#include "bundle.h"
#include "registry.h"

/* As ROCm 6 and later have them, and the place of the architecture before that. */
enum { PROPERTIES_BYTES = 1472, ARCHITECTURE_AT = 1160, OLD_ARCHITECTURE_AT = 396 };
enum { MEMORY_TYPE_HOST = 1, MEMORY_TYPE_DEVICE = 2 };
_Static_assert(sizeof(hipDeviceProp_t) <= PROPERTIES_BYTES && offsetof(hipDeviceProp_t, name) == 0,
               "hipDeviceProp_t has changed");
_Static_assert(offsetof(hipDeviceProp_t, gcnArchName) == ARCHITECTURE_AT ||
                   offsetof(hipDeviceProp_t, gcnArchName) == OLD_ARCHITECTURE_AT,
               "hipDeviceProp_t has changed");

/* hipDeviceAttributeNumberOfXccs, which older headers lack. */
enum { ATTRIBUTE_XCDS = 10018 };

const void *hk_platform_runtime(void) {
    return hk_hip_current();
}

static int count_xcds(const hk_device *device) {
    int xcds = 0, units = 0;
    if (!device->target || !hk_traits_of(device->target).has_xcds)
        return 1;
    if (hipDeviceGetAttribute(&xcds, (hipDeviceAttribute_t)ATTRIBUTE_XCDS, device->index) ==
        hipSuccess)
        return xcds;
    (void)hipGetLastError();
    (void)hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, device->index);
    return units / hk_traits_of(device->target).xcd_units;
}

hipError_t hk_platform_identify(hk_device *device) {
    const hk_hip_runtime *hip = hk_hip_current();
    if (!hip || !hip->get_properties || !hip->hipPointerGetAttribute)
        return hipErrorInsufficientDriver;

    _Alignas(max_align_t) char properties[PROPERTIES_BYTES] = {0};
    const hipError_t error = hip->get_properties(properties, device->index);
    if (error != hipSuccess)
        return error;
    /* Such as "gfx942:sramecc+:xnack-". Our code objects run under any setting of the features. */
    const char *architecture =
        properties + (hip->is_before_rocm6 ? OLD_ARCHITECTURE_AT : ARCHITECTURE_AT);
    snprintf(device->name, sizeof device->name, "%.255s", properties);
    snprintf(device->architecture, sizeof device->architecture, "%.*s",
             (int)strcspn(architecture, ":"), architecture);
    device->target = hk_chip_named(device->architecture).target;
    device->xcds = count_xcds(device);
    return hipDeviceGetAttribute(&device->shared_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock,
                                 device->index);
}

static hk_memory locate_in(const hk_hip_runtime *hip, const void *pointer) {
    hk_memory memory = {.kind = HK_MEMORY_PAGEABLE};
    unsigned type = 0;
    if (!hip->hipPointerGetAttribute || !hip->hipGetLastError)
        return memory;
    if (hip->hipPointerGetAttribute(&type, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, (void *)pointer) ||
        hip->hipPointerGetAttribute(&memory.device, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                    (void *)pointer)) {
        (void)hip->hipGetLastError();
        return memory;
    }
    type += hip->is_before_rocm6;
    /* Managed memory is like pinned memory here: every device reaches it. */
    if (type >= MEMORY_TYPE_HOST)
        memory.kind = type == MEMORY_TYPE_DEVICE ? HK_MEMORY_DEVICE : HK_MEMORY_PINNED;
    return memory;
}

/* Memory of another copy comes with that copy's streams, so a launch here would not be in order
 * with the caller's work. A framework's own copy that knows the memory ends the search. */
hk_memory hk_platform_locate(const void *pointer) {
    static _Thread_local char conflict[768];
    const hk_hip_runtime *hip = hk_hip_current();
    hk_memory memory = hip ? locate_in(hip, pointer) : (hk_memory){.kind = HK_MEMORY_PAGEABLE};
    if (!hip || (memory.kind != HK_MEMORY_PAGEABLE && !hip->is_opened_by_hipkv))
        return memory;
    for (const hk_hip_runtime *other = hk_hip_copies(); other; other = other->earlier)
        if (other != hip && locate_in(other, pointer).kind != HK_MEMORY_PAGEABLE) {
            snprintf(conflict, sizeof conflict,
                     "belongs to a second HIP runtime, %.280s, and hipkv uses %.280s; load the "
                     "second before any other, and before hipkv's first launch or allocation",
                     other->path, hip->path);
            memory.conflict = conflict;
        }
    return memory;
}

/* Many runtimes look for code for every visible device, and may fail on them all if one
 * has none. An integrated GPU beside a Radeon is the usual case. */
static hipError_t blame_device_without_code(hipError_t error) {
    int count = 0;
    (void)hipGetDeviceCount(&count);
    for (int index = 0; index < count; index++) {
        hk_device device = {.index = index};
        if (hk_platform_identify(&device) == hipSuccess && !device.target)
            return hk_hip_explain(
                error,
                "the runtime has not loaded the kernels. Device %d, %s, is %s, for "
                "which this build has no code; hide it with HIP_VISIBLE_DEVICES",
                index, device.name, device.architecture);
    }
    return error;
}

hipError_t hk_platform_launch(const hk_device *device, hk_kernel *kernel, hk_grid grid,
                              void **arguments, hipStream_t stream, bool pdl) {
    (void)device;
    (void)pdl;
    const hipError_t error = !hk_register_kernels()
                                 ? hipErrorSharedObjectInitFailed
                                 : hipLaunchKernel(kernel->function, (dim3){grid.blocks, 1, 1},
                                                   (dim3){(uint32_t)kernel->threads, 1, 1},
                                                   arguments, (size_t)kernel->shared_bytes, stream);
    const bool lacks_code = error == hipErrorSharedObjectInitFailed ||
                            error == hipErrorInvalidDeviceFunction ||
                            error == hipErrorNoBinaryForGpu;
    return lacks_code ? blame_device_without_code(error) : error;
}
