/* CUDA's own names appear here for what HIP has no portable word for. */
#include "runtime/platform.h"

#include <stdio.h>

const void *hk_target_probe(void);

const void *hk_platform_runtime(void) {
    return HK_PLATFORM;
}

static cudaLaunchAttribute cluster_of(int log2_blocks) {
    return (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                 .val.clusterDim = {1U << log2_blocks, 1, 1}};
}

/* To the most, since two kernels may have one function. */
static hipError_t set_limits(const hk_device *device, const void *function) {
    const hipError_t error = cudaFuncSetAttribute(
        function, cudaFuncAttributeMaxDynamicSharedMemorySize, device->shared_bytes);
    if (error || !(hk_traits_of(device->target).features & HK_CLUSTERS))
        return error;
    return cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

/* A cluster stays within one GPC, and chips differ in how many units each GPC has. With all of a
 * unit's shared memory, each block of the probe needs a unit of its own. */
static hipError_t count_clustered_units(hk_device *device) {
    hipError_t error = set_limits(device, hk_target_probe());
    for (int log2_blocks = 1; log2_blocks <= HK_LOG2_WIDE_CLUSTER && !error; log2_blocks++) {
        cudaLaunchAttribute cluster = cluster_of(log2_blocks);
        const cudaLaunchConfig_t config = {.gridDim = {HK_WIDE_CLUSTER, 1, 1},
                                           .blockDim = {1, 1, 1},
                                           .dynamicSmemBytes = (size_t)device->shared_bytes,
                                           .attrs = &cluster,
                                           .numAttrs = 1};
        int clusters = 0;
        error = cudaOccupancyMaxActiveClusters(&clusters, hk_target_probe(), &config);
        device->clustered_units[log2_blocks] = clusters << log2_blocks;
        if (error == cudaErrorInvalidClusterSize) {
            (void)hipGetLastError();
            return hipSuccess;
        }
    }
    return error;
}

hipError_t hk_platform_identify(hk_device *device) {
    struct cudaDeviceProp properties;
    hipError_t error = cudaGetDeviceProperties(&properties, device->index);
    if (error != hipSuccess)
        return error;
    snprintf(device->name, sizeof device->name, "%s", properties.name);
    snprintf(device->architecture, sizeof device->architecture, "sm_%d%d", properties.major,
             properties.minor);
    device->shared_bytes = (int)properties.sharedMemPerBlockOptin;

    struct cudaFuncAttributes probe;
    error = cudaFuncGetAttributes(&probe, hk_target_probe());
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
        (void)hipGetLastError();
        device->target = 0;
        return hipSuccess;
    }
    if (error != hipSuccess)
        return error;
    device->target = 1U << (probe.maxThreadsPerBlock / properties.warpSize - 1);
    return hk_traits_of(device->target).features & HK_CLUSTERS ? count_clustered_units(device)
                                                               : hipSuccess;
}

hk_memory hk_platform_locate(const void *pointer) {
    struct cudaPointerAttributes attributes;
    if (cudaPointerGetAttributes(&attributes, pointer) != hipSuccess) {
        (void)hipGetLastError();
        return (hk_memory){.kind = HK_MEMORY_PAGEABLE};
    }
    if (attributes.type == cudaMemoryTypeDevice)
        return (hk_memory){.kind = HK_MEMORY_DEVICE, .device = attributes.device};
    const bool known = attributes.type != cudaMemoryTypeUnregistered;
    return (hk_memory){.kind = known ? HK_MEMORY_PINNED : HK_MEMORY_PAGEABLE};
}

/* More than 48 KiB of shared memory, or a wide cluster, must be asked for once on each device. */
static hipError_t prepare(const hk_device *device, hk_kernel *kernel, hk_grid grid) {
    const uint64_t bit = UINT64_C(1) << device->index;
    if ((kernel->shared_bytes <= 48 * 1024 && grid.log2_cluster <= HK_LOG2_MAX_CLUSTER) ||
        (__atomic_load_n(&kernel->prepared_devices, __ATOMIC_ACQUIRE) & bit))
        return hipSuccess;
    const hipError_t error = set_limits(device, kernel->function);
    if (error == hipSuccess)
        __atomic_fetch_or(&kernel->prepared_devices, bit, __ATOMIC_RELEASE);
    return error;
}

hipError_t hk_platform_launch(const hk_device *device, hk_kernel *kernel, hk_grid grid,
                              void **arguments, hipStream_t stream, bool pdl) {
    const hipError_t error = prepare(device, kernel, grid);
    if (error != hipSuccess)
        return error;
    cudaLaunchAttribute attributes[2];
    unsigned count = 0;
    /* The target is that of the code: sm_80 code has no wait, even where it runs on a later chip.
     */
    if (pdl && (hk_traits_of(device->target).features & HK_PDL))
        attributes[count++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                  .val.programmaticStreamSerializationAllowed = 1};
    if (grid.log2_cluster)
        attributes[count++] = cluster_of(grid.log2_cluster);
    const cudaLaunchConfig_t config = {.gridDim = {grid.blocks, 1, 1},
                                       .blockDim = {(unsigned)kernel->threads, 1, 1},
                                       .dynamicSmemBytes = (size_t)kernel->shared_bytes,
                                       .stream = stream,
                                       .attrs = attributes,
                                       .numAttrs = count};
    return cudaLaunchKernelExC(&config, kernel->function, arguments);
}
