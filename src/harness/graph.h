/* Capturing a stream's work, and timing its replays. */
#ifndef HK_HARNESS_GRAPH_H
#define HK_HARNESS_GRAPH_H

#include "harness/mirror.h"

void begin_capture(hipStream_t stream);
hipGraphExec_t end_capture(hipStream_t stream);

/* Queues `count` replays back to back, and returns the median time of one in microseconds. */
double time_replays(hipGraphExec_t replay, hipStream_t stream, int count);

#endif
