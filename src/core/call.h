/* One call of an operation: check, plan, launch.
 *
 * The first failure sticks. Later checks and launches do nothing, and checks then return zeros, so
 * an operation can run its checks in a row and test the status once. */
#ifndef HK_CORE_CALL_H
#define HK_CORE_CALL_H

#include <hipkv/launch.h>

#include "params/views.h"
#include "runtime/platform.h"

typedef struct hk_call {
    const char *operation;
    hipkv_status status;
    hipkv_launch launch;
    hipkv_plan plan;
    /* The first device pointer that was checked. It stands for all in the test of the device. */
    const void *witness;
    const char *witness_name;
    /* Refused only at the launch, so that a size past its limit is named first. */
    const char *overlapping_output;
} hk_call;

/* Copies the caller's arguments, whatever their release, to `args`; refuses unknown flags. */
#define HK_BEGIN(args, given, known_flags, launch)                                                 \
    hk_begin(__func__, &(args), sizeof(args), given, known_flags, launch)
hk_call hk_begin(const char *operation, void *args, size_t args_bytes, const void *given,
                 uint32_t known_flags, const hipkv_launch *launch);

/* Fills in the plan if one was asked for, and returns the call's status. */
hipkv_status hk_end(hk_call *call);

__attribute__((format(printf, 3, 4))) void hk_fail(hk_call *call, hipkv_status status,
                                                   const char *format, ...);

#define HK_REQUIRE(call, condition, ...)                                                           \
    ((condition) ? (void)0 : hk_fail(call, HIPKV_ERROR_ARGUMENT, __VA_ARGS__))

/* For what is meaningful, but has no kernel. */
#define HK_SUPPORT(call, condition, ...)                                                           \
    ((condition) ? (void)0 : hk_fail(call, HIPKV_ERROR_UNSUPPORTED, __VA_ARGS__))

void hk_fail_if_runtime_error(hk_call *call, hipError_t error, const char *doing);

/* Reads a size-prefixed struct: a shorter one is padded with zeros, and a longer one must end in
 * zeros. */
void hk_read_struct(hk_call *call, const char *name, void *ours, size_t our_bytes,
                    const void *theirs);
/* Fills as much of the caller's size-prefixed struct as both sides know. */
void hk_write_struct(hk_call *call, const char *name, void *theirs, const void *ours,
                     size_t our_bytes);

void hk_check_flags(hk_call *call, const char *name, uint32_t flags, uint32_t known_flags);
void hk_check_range(hk_call *call, const char *name, int64_t value, int64_t least, int64_t most);
/* For rows that use the workspace a chunk at a time. Even planning walks through the chunks. */
void hk_check_row_chunks(hk_call *call, int64_t rows, int64_t chunk_rows);
void hk_check_field(hk_call *call, const char *name, const char *field, int64_t value,
                    int64_t least, int64_t most);

/* For sizes. One past `most` is meaningful, but more than a kernel can count: it is unsupported. */
void hk_check_limit(hk_call *call, const char *name, int64_t value, int64_t most);
void hk_check_size(hk_call *call, const char *name, int64_t value, int64_t least, int64_t most);
void hk_check_field_size(hk_call *call, const char *name, const char *field, int64_t value,
                         int64_t least, int64_t most);

/* For a width or a choice, of which the kernels have only `least` to `most`. A value below
 * `least_meaningful` is a mistake, and any other outside that range is unsupported. */
void hk_check_supported(hk_call *call, const char *name, const char *field, int64_t value,
                        int64_t least_meaningful, int64_t least, int64_t most);

/* Null passes if the pointer is not required, and always while planning. */
void hk_check_pointer(hk_call *call, const char *name, const void *pointer, size_t alignment,
                      bool is_required);

hk_rows hk_check_rows(hk_call *call, int64_t count, const int32_t *live_count);

/* The launch's workspace, if it has `bytes`; null while planning. */
char *hk_claim_workspace(hk_call *call, size_t bytes);

/* The current device, or null after a failure. */
const hk_device *hk_current_device(hk_call *call);

/* Queues a kernel; while planning, only counts it. No blocks is a success. A call's later kernels
 * always use PDL, since the kernel before them is ours. */
void hk_launch_clusters(hk_call *call, hk_kernel *kernel, int64_t clusters, int log2_cluster,
                        const void *params);

static inline void hk_launch(hk_call *call, hk_kernel *kernel, int64_t blocks, const void *params) {
    hk_launch_clusters(call, kernel, blocks, 0, params);
}

static inline int64_t hk_ceil_div(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline int64_t hk_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t hk_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

#endif
