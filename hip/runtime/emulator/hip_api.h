/* The HIP host API on the CPU. Its symbols carry a prefix, so that a real HIP runtime can live in
 * the same process. Work runs at once, on the calling thread, unless its stream is capturing. */
#ifndef HK_RUNTIME_HIP_API_H
#define HK_RUNTIME_HIP_API_H

#include <stddef.h>
#include <stdint.h>

#include "runtime/hip_functions.h"
#include "runtime/kernel.h"

typedef enum {
    hipSuccess = 0,
    hipErrorInvalidValue = 1,
    hipErrorOutOfMemory = 2,
    hipErrorInvalidConfiguration = 9,
    hipErrorInsufficientDriver = 35,
    hipErrorNoDevice = 100,
    hipErrorInvalidDevice = 101,
    hipErrorInvalidHandle = 400,
    hipErrorIllegalState = 401,
    hipErrorLaunchFailure = 719,
    hipErrorStreamCaptureUnsupported = 900,
    hipErrorStreamCaptureInvalidated = 901
} hipError_t;

typedef enum {
    hipDeviceAttributeMaxGridDimX,
    hipDeviceAttributeMultiprocessorCount,
    hipDeviceAttributeWarpSize
} hipDeviceAttribute_t;

typedef enum { hipMemcpyDefault = 4 } hipMemcpyKind;
typedef enum { hipStreamCaptureModeGlobal } hipStreamCaptureMode;
typedef struct emulated_stream *hipStream_t;
typedef struct emulated_event *hipEvent_t;
typedef struct emulated_graph *hipGraph_t, *hipGraphExec_t;
typedef struct dim3 {
    uint32_t x, y, z;
} dim3;

enum { EMULATED_DEVICES = 2 };

#define HK_EMULATOR_API HK_EXTERN __attribute__((visibility("default")))

#ifndef HK_EMULATOR_PREFIX /* the simulator, which stands in for the real runtime, has none */
#define HK_EMULATOR_PREFIX "hipkv_emulator_"
#endif

#define HK_DECLARE(name, parameters, arguments)                                                    \
    HK_EMULATOR_API hipError_t name parameters __asm__(HK_EMULATOR_PREFIX #name);
HK_HIP_FUNCTIONS(HK_DECLARE)
#undef HK_DECLARE
HK_EMULATOR_API const char *hipGetErrorString(hipError_t error) __asm__(HK_EMULATOR_PREFIX
                                                                        "hipGetErrorString");

/* The environment steers the emulator:
 *   HIPKV_EMULATOR_SEED        not 0: blocks, waves and lanes run in an order drawn from it
 *   HIPKV_EMULATOR_MAX_BLOCKS  lowers the grid limit; read at the first call */

#endif
