/* Streams, graphs, events and copies. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "hip_api.h"
#include "state.h"

typedef struct graph_node {
    struct graph_node *next;
    hk_emulator_work *work;
    _Alignas(16) char payload[];
} graph_node;

/* A graph cannot be edited, so its instances share it. */
struct emulated_graph {
    graph_node *first, **end;
    int references;
    bool spoiled;
};

struct emulated_stream {
    int device;
    hipGraph_t capture;
};

struct emulated_event {
    struct timespec time;
};

static _Thread_local hipGraph_t thread_capture;

static hipError_t allocated(const void *pointer) {
    return pointer ? hipSuccess : hk_emulator_fail(hipErrorOutOfMemory, "out of host memory");
}

hipError_t hk_emulator_forbid_capture(void) {
    if (!thread_capture)
        return hipSuccess;
    thread_capture->spoiled = true;
    return hk_emulator_fail(hipErrorStreamCaptureUnsupported, "not permitted during capture");
}

hipError_t hk_emulator_submit(hipStream_t stream, hk_emulator_work *work, const void *payload,
                              size_t payload_bytes) {
    if (!stream) {
        const hipError_t error = hk_emulator_forbid_capture();
        return error != hipSuccess ? error : work(payload);
    }
    if (stream->device != hk_emulator_current_device())
        return hk_emulator_fail(hipErrorInvalidHandle, "the stream is another device's");
    if (!stream->capture)
        return work(payload);
    graph_node *node = malloc(sizeof *node + payload_bytes);
    if (node) {
        node->next = NULL;
        node->work = work;
        memcpy(node->payload, payload, payload_bytes);
        *stream->capture->end = node;
        stream->capture->end = &node->next;
    }
    return allocated(node);
}

hipError_t hipStreamCreate(hipStream_t *stream) {
    *stream = calloc(1, sizeof **stream);
    if (*stream)
        (*stream)->device = hk_emulator_current_device();
    return allocated(*stream);
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    free(stream);
    return hipSuccess;
}

hipError_t hipDeviceSynchronize(void) {
    return hk_emulator_forbid_capture();
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    (void)stream;
    return hk_emulator_forbid_capture();
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    (void)mode;
    if (!stream || stream->capture || thread_capture)
        return hk_emulator_fail(hipErrorIllegalState, "this stream cannot begin a capture");
    hipGraph_t graph = malloc(sizeof *graph);
    if (graph)
        *graph = (struct emulated_graph){.end = &graph->first, .references = 1};
    thread_capture = stream->capture = graph;
    return allocated(graph);
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    if (!stream || !stream->capture || stream->capture != thread_capture)
        return hk_emulator_fail(hipErrorIllegalState, "this thread is not capturing the stream");
    *graph = stream->capture;
    thread_capture = stream->capture = NULL;
    if (!(*graph)->spoiled)
        return hipSuccess;
    hipGraphDestroy(*graph);
    *graph = NULL;
    return hk_emulator_fail(hipErrorStreamCaptureInvalidated, "a call spoiled the capture");
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *replay, hipGraph_t graph,
                                        unsigned long long flags) {
    (void)flags;
    graph->references++;
    *replay = graph;
    return hipSuccess;
}

static hipError_t run_graph(const void *payload) {
    hipError_t error = hipSuccess;
    for (const graph_node *node = *(graph_node *const *)payload; node && !error; node = node->next)
        error = node->work(node->payload);
    return error;
}

hipError_t hipGraphLaunch(hipGraphExec_t replay, hipStream_t stream) {
    return hk_emulator_submit(stream, run_graph, (const void *)&replay->first, sizeof(void *));
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    if (--graph->references > 0)
        return hipSuccess;
    for (graph_node *node = graph->first, *next = NULL; node; node = next) {
        next = node->next;
        free(node);
    }
    free(graph);
    return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t replay) {
    return hipGraphDestroy(replay);
}

hipError_t hipEventCreate(hipEvent_t *event) {
    *event = calloc(1, sizeof **event);
    return allocated(*event);
}

hipError_t hipEventDestroy(hipEvent_t event) {
    free(event);
    return hipSuccess;
}

static hipError_t stamp_event(const void *payload) {
    clock_gettime(CLOCK_MONOTONIC, &(*(const hipEvent_t *)payload)->time);
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    return hk_emulator_submit(stream, stamp_event, (const void *)&event, sizeof(void *));
}

hipError_t hipEventSynchronize(hipEvent_t event) {
    (void)event;
    return hk_emulator_forbid_capture();
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
    *milliseconds = (float)((double)(stop->time.tv_sec - start->time.tv_sec) * 1e3 +
                            (double)(stop->time.tv_nsec - start->time.tv_nsec) * 1e-6);
    return hipSuccess;
}

typedef struct transfer {
    void *to;
    const void *from; /* null fills with `value` */
    int value;
    size_t bytes;
} transfer;

static hipError_t run_transfer(const void *payload) {
    const transfer *t = payload;
    const uintptr_t to = (uintptr_t)t->to, from = (uintptr_t)t->from;
    /* The sanitiser's memmove goes a byte at a time. */
    if (t->from && (to > from ? to - from : from - to) >= t->bytes)
        memcpy(t->to, t->from, t->bytes);
    else if (t->from)
        memmove(t->to, t->from, t->bytes);
    else if (t->bytes)
        memset(t->to, t->value, t->bytes);
    return hipSuccess;
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
    (void)kind;
    return hk_emulator_submit(stream, run_transfer, &(transfer){to, from, 0, bytes},
                              sizeof(transfer));
}

hipError_t hipMemsetAsync(void *to, int value, size_t bytes, hipStream_t stream) {
    return hk_emulator_submit(stream, run_transfer, &(transfer){to, NULL, value, bytes},
                              sizeof(transfer));
}

hipError_t hipMemcpy(void *to, const void *from, size_t bytes, hipMemcpyKind kind) {
    return hipMemcpyAsync(to, from, bytes, kind, NULL);
}
