#include "harness/graph.h"

#include <stdlib.h>

void begin_capture(hipStream_t stream) {
    HIP_MUST(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
}

hipGraphExec_t end_capture(hipStream_t stream) {
    hipGraph_t graph = NULL;
    hipGraphExec_t replay = NULL;
    HIP_MUST(hipStreamEndCapture(stream, &graph));
    HIP_MUST(hipGraphInstantiateWithFlags(&replay, graph, 0));
    HIP_MUST(hipGraphDestroy(graph));
    return replay;
}

static int compare_floats(const void *left, const void *right) {
    const float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

double time_replays(hipGraphExec_t replay, hipStream_t stream, int count) {
    hipEvent_t *marks = (hipEvent_t *)must_calloc((size_t)count + 1, sizeof(hipEvent_t));
    float *milliseconds = must_calloc((size_t)count, sizeof *milliseconds);
    for (int i = 0; i <= count; i++)
        HIP_MUST(hipEventCreate(&marks[i]));
    HIP_MUST(hipEventRecord(marks[0], stream));
    for (int i = 1; i <= count; i++) {
        HIP_MUST(hipGraphLaunch(replay, stream));
        HIP_MUST(hipEventRecord(marks[i], stream));
    }
    HIP_MUST(hipEventSynchronize(marks[count]));
    for (int i = 0; i < count; i++)
        HIP_MUST(hipEventElapsedTime(&milliseconds[i], marks[i], marks[i + 1]));
    for (int i = 0; i <= count; i++)
        HIP_MUST(hipEventDestroy(marks[i]));
    qsort(milliseconds, (size_t)count, sizeof *milliseconds, compare_floats);
    const double median = 1e3 * milliseconds[count / 2];
    free(milliseconds);
    free((void *)marks);
    return median;
}
