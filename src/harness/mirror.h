/* Device buffers with a mirror in host memory.
 *
 * An operation and its reference take the same arguments, which point to the device. The reference
 * works on the mirrors, and afterwards every byte of every buffer must agree: outputs, inputs, the
 * gaps between rows, and the guards on both sides. Buffers belong to the thread that made them. */
#ifndef HK_HARNESS_MIRROR_H
#define HK_HARNESS_MIRROR_H

#include <hipkv/hipkv.h>
#include <stdbool.h>

#include "hip_api.h"

/* Whether tests, the demo and benchmarks shrink their work to suit a CPU. HIPKV_TEST_SIZES=small or
 * full chooses; unset, only the emulator's are small. */
bool has_small_sizes(void);

/* New bytes hold this: -1 as an integer would pass for padding, and 0 for a result. */
enum { MIRROR_SENTINEL = 0x7F };

/* The command and the tests cannot go on after a runtime error: this prints it and exits. */
#define HIP_MUST(call) hip_must(call, #call)
void hip_must(hipError_t error, const char *call);

/* calloc that exits when there is no memory. */
void *must_calloc(size_t count, size_t size);

/* Each returns a device pointer that is aligned to 256 bytes. */
void *mirror_alloc(size_t bytes);
void *mirror_alloc_pinned(size_t bytes);
/* For huge pools and for workspaces: only the ranges given to mirror_watch are kept in step. */
void *mirror_alloc_unwatched(size_t bytes);
void mirror_watch(const void *device, size_t bytes);
void mirror_free_all(void);

/* The mirror of a device address. Null stays null. */
void *mirror_host(const void *device);

/* Copies every watched range to the device. */
void mirror_upload(void);
/* Copies one range to its mirror, watched or not, once the device is idle. Returns the mirror. */
void *mirror_download(const void *device, size_t bytes);
/* The same for many small ranges, with one wait for all of them. */
typedef struct mirror_range {
    const void *device;
    size_t bytes;
} mirror_range;
void mirror_download_ranges(const mirror_range *ranges, int64_t count);
/* Null if the device equals the mirrors, else where they first differ. */
const char *mirror_difference(void);

/* Runs an operation and its reference. Null if they agree, else what went wrong. */
#define MIRROR_RUN(operation, args, launch)                                                        \
    (mirror_upload(), hipkv_##operation(args, launch) != HIPKV_SUCCESS                             \
                          ? hipkv_last_error()                                                     \
                          : (reference_##operation(args, launch), mirror_difference()))

#endif
