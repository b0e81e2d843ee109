/* A stand-in for libamdhip64, built from AMD's own headers: what a test tells it, and what it saw.
 */
#ifndef HK_TESTS_AMD_MOCK_RUNTIME_H
#define HK_TESTS_AMD_MOCK_RUNTIME_H

#include <stddef.h>

enum { MOCK_MAX_BINARIES = 256 };

typedef struct mock_state {
    const char *architecture;
    int memory_device; /* that owns every pointer; -1 for pinned memory, -2 for unknown memory */
    int launch_error;

    int binaries, kernels, launches;
    int pending_error;
    const char *launched_kernel; /* by its registered name */
    unsigned blocks, threads;
    void *stream;

    const char *second_architecture; /* if there is a second device */
    int refuses_binaries;
    const char *bundles[MOCK_MAX_BINARIES]; /* of the binaries */
    int compute_units, xcds;  /* with no xcds, the runtime does not know that attribute */
    int keeps_argument_bytes; /* of a launch's first argument, in `argument` */
    _Alignas(16) char argument[4096];
} mock_state;

#endif
