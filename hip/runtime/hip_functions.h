/* Every HIP runtime function that hipkv, its command and its tests call, as
 * X(name, parameters, arguments). Each has had one ABI from ROCm 5.2 to ROCm 7. */
#ifndef HK_RUNTIME_HIP_FUNCTIONS_H
#define HK_RUNTIME_HIP_FUNCTIONS_H

// clang-format off
#define HK_HIP_FUNCTIONS(X)                                                                        \
    X(hipGetDeviceCount, (int *count), (count))                                                    \
    X(hipGetDevice, (int *device), (device))                                                       \
    X(hipSetDevice, (int device), (device))                                                        \
    X(hipDeviceGetAttribute, (int *value, hipDeviceAttribute_t attribute, int device),             \
      (value, attribute, device))                                                                  \
    X(hipRuntimeGetVersion, (int *version), (version))                                             \
    X(hipGetLastError, (void), ())                                                                 \
    X(hipLaunchKernel, (const void *function, dim3 grid, dim3 block, void **arguments,             \
                        size_t shared_bytes, hipStream_t stream),                                  \
      (function, grid, block, arguments, shared_bytes, stream))                                    \
    X(hipMalloc, (void **pointer, size_t bytes), (pointer, bytes))                                 \
    X(hipFree, (void *pointer), (pointer))                                                         \
    X(hipHostAlloc, (void **pointer, size_t bytes, unsigned flags), (pointer, bytes, flags))       \
    X(hipHostFree, (void *pointer), (pointer))                                                     \
    X(hipMemGetInfo, (size_t *available, size_t *total), (available, total))                       \
    X(hipMemcpy, (void *to, const void *from, size_t bytes, hipMemcpyKind kind),                   \
      (to, from, bytes, kind))                                                                     \
    X(hipMemcpyAsync, (void *to, const void *from, size_t bytes, hipMemcpyKind kind,               \
                       hipStream_t stream), (to, from, bytes, kind, stream))                       \
    X(hipMemsetAsync, (void *to, int value, size_t bytes, hipStream_t stream),                     \
      (to, value, bytes, stream))                                                                  \
    X(hipDeviceSynchronize, (void), ())                                                            \
    X(hipStreamCreate, (hipStream_t *stream), (stream))                                            \
    X(hipStreamDestroy, (hipStream_t stream), (stream))                                            \
    X(hipStreamSynchronize, (hipStream_t stream), (stream))                                        \
    X(hipStreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode), (stream, mode))      \
    X(hipStreamEndCapture, (hipStream_t stream, hipGraph_t *graph), (stream, graph))               \
    X(hipGraphInstantiateWithFlags, (hipGraphExec_t *replay, hipGraph_t graph,                     \
                                     unsigned long long flags), (replay, graph, flags))            \
    X(hipGraphLaunch, (hipGraphExec_t replay, hipStream_t stream), (replay, stream))               \
    X(hipGraphDestroy, (hipGraph_t graph), (graph))                                                \
    X(hipGraphExecDestroy, (hipGraphExec_t replay), (replay))                                      \
    X(hipEventCreate, (hipEvent_t *event), (event))                                                \
    X(hipEventDestroy, (hipEvent_t event), (event))                                                \
    X(hipEventRecord, (hipEvent_t event, hipStream_t stream), (event, stream))                     \
    X(hipEventSynchronize, (hipEvent_t event), (event))                                            \
    X(hipEventElapsedTime, (float *milliseconds, hipEvent_t start, hipEvent_t stop),               \
      (milliseconds, start, stop))
// clang-format on

#endif
