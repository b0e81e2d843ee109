#include "runtime/platform.h"

#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "bind.h"
#include "registry.h"

/* ROCm 6 gave hipDeviceProp_t a new layout under a new symbol, and renumbered hipMemoryType. */
enum { PROPERTIES_BYTES = 1472, ARCHITECTURE_AT = 1160, OLD_ARCHITECTURE_AT = 396 };
enum { MEMORY_TYPE_HOST = 1, MEMORY_TYPE_DEVICE = 2 };
_Static_assert(sizeof(hipDeviceProp_t) <= PROPERTIES_BYTES && offsetof(hipDeviceProp_t, name) == 0,
               "hipDeviceProp_t has changed");
_Static_assert(offsetof(hipDeviceProp_t, gcnArchName) == ARCHITECTURE_AT ||
                   offsetof(hipDeviceProp_t, gcnArchName) == OLD_ARCHITECTURE_AT,
               "hipDeviceProp_t has changed");

static hipError_t (*get_properties)(void *properties, int device);
static __typeof__(hipPointerGetAttribute) *get_pointer_attribute;
static bool before_rocm6;

static void bind_versioned_functions(void) {
    *(void **)&get_properties = hk_hip_symbol("hipGetDevicePropertiesR0600");
    before_rocm6 = !get_properties;
    if (before_rocm6)
        *(void **)&get_properties = hk_hip_symbol("hipGetDeviceProperties");
    *(void **)&get_pointer_attribute = hk_hip_symbol("hipPointerGetAttribute");
}

static uint32_t target_of(const char *architecture) {
    static const struct {
        const char *name;
        uint32_t target;
    } targets[] = {{"gfx90a", HK_GFX90A},
                   {"gfx942", HK_GFX942},
                   {"gfx950", HK_GFX950},
                   {"gfx1100", HK_GFX1100},
                   {"gfx1201", HK_GFX1201}};
    for (size_t i = 0; i < sizeof targets / sizeof *targets; i++)
        if (strcmp(architecture, targets[i].name) == 0 && strstr(HK_ARCHITECTURES, architecture))
            return targets[i].target;
    return 0;
}

hipError_t hk_platform_identify(hk_device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_versioned_functions);
    if (!get_properties || !get_pointer_attribute)
        return hipErrorInsufficientDriver;

    _Alignas(max_align_t) char properties[PROPERTIES_BYTES] = {0};
    const hipError_t error = get_properties(properties, device->index);
    if (error != hipSuccess)
        return error;
    /* Such as "gfx942:sramecc+:xnack-". Our code objects run under any setting of the features. */
    const char *architecture = properties + (before_rocm6 ? OLD_ARCHITECTURE_AT : ARCHITECTURE_AT);
    snprintf(device->name, sizeof device->name, "%.255s", properties);
    snprintf(device->architecture, sizeof device->architecture, "%.*s",
             (int)strcspn(architecture, ":"), architecture);
    device->target = target_of(device->architecture);
    return hipDeviceGetAttribute(&device->shared_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock,
                                 device->index);
}

hk_memory hk_platform_locate(const void *pointer) {
    hk_memory memory = {HK_MEMORY_PAGEABLE, 0};
    unsigned type = 0;
    if (get_pointer_attribute(&type, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, (void *)pointer) ||
        get_pointer_attribute(&memory.device, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                              (void *)pointer)) {
        (void)hipGetLastError();
        return memory;
    }
    type += before_rocm6;
    /* Managed memory is like pinned memory here: every device reaches it. */
    if (type >= MEMORY_TYPE_HOST)
        memory.kind = type == MEMORY_TYPE_DEVICE ? HK_MEMORY_DEVICE : HK_MEMORY_PINNED;
    return memory;
}

hipError_t hk_platform_launch(const hk_device *device, hk_kernel *kernel, uint32_t blocks,
                              void **arguments, hipStream_t stream, bool pdl) {
    (void)device;
    (void)pdl;
    if (!hk_register_kernels())
        return hipErrorSharedObjectInitFailed;
    return hipLaunchKernel(kernel->function, (dim3){blocks, 1, 1},
                           (dim3){(uint32_t)kernel->threads, 1, 1}, arguments,
                           (size_t)kernel->shared_bytes, stream);
}
