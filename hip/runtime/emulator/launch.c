/* The limits of the emulated devices, and launching on them. */
#include <string.h>

#include "machine.h"
#include "state.h"

hipError_t hipRuntimeGetVersion(int *version) {
    *version = 0;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    (void)device;
    switch (attribute) {
    case hipDeviceAttributeMaxGridDimX: *value = hk_emulator_max_blocks(); break;
    case hipDeviceAttributeMultiprocessorCount: *value = EMULATED_COMPUTE_UNITS; break;
    case hipDeviceAttributeWarpSize: *value = EMULATED_WAVE_SIZE; break;
    }
    return hipSuccess;
}

typedef struct launch {
    const emulated_kernel *kernel;
    int64_t first_block;
    uint32_t blocks, threads;
    size_t shared_bytes;
    _Alignas(16) char parameters[4096];
} launch;

static hipError_t run_launch(const void *payload) {
    const launch *l = payload;
    const char *error = hk_emulate_grid(l->kernel, l->parameters, l->first_block, l->blocks,
                                        l->threads, l->shared_bytes);
    return error ? hk_emulator_fail(hipErrorLaunchFailure, error) : hipSuccess;
}

hipError_t hipLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                           size_t shared_bytes, hipStream_t stream) {
    launch l = {function, *(const int64_t *)arguments[1], grid.x, block.x, shared_bytes, {0}};
    const char *refusal = NULL;
    if (grid.x == 0 || grid.x > (uint32_t)hk_emulator_max_blocks() ||
        (uint64_t)grid.x * block.x > UINT32_MAX)
        refusal = "the grid is empty or past the limit";
    else if (block.x == 0 || block.x > EMULATED_MAX_THREADS || block.x % EMULATED_WAVE_SIZE)
        refusal = "the block is empty, past the limit, or not whole waves";
    else if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1)
        refusal = "only one dimension is emulated";
    else if (shared_bytes > EMULATED_SHARED_BYTES)
        refusal = "more LDS than the target has";
    else if (l.kernel->parameter_bytes > sizeof l.parameters)
        refusal = "too many bytes of kernel arguments";
    if (refusal)
        return hk_emulator_fail(hipErrorInvalidConfiguration, refusal);
    memcpy(l.parameters, arguments[0], l.kernel->parameter_bytes);
    return hk_emulator_submit(stream, run_launch, &l, sizeof l);
}
