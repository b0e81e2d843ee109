/* What every operation shares. Each has the form
 *
 *   hipkv_status hipkv_OP(const hipkv_OP_args *args, const hipkv_launch *launch);
 *
 * It runs on the current device and only queues kernels: it never allocates, synchronises or reads
 * device memory from the host. So any call can be captured in a graph, from any thread. The structs
 * need to last only until the call returns.
 *
 * Padding: a negative slot, index or page is padding. Writers skip it, gathers give zeros, index
 * maps give -1 and attention ignores it. A value too large for its bound is padding too, and also a
 * fault. Where an operation cuts such a length instead, it says so.
 *
 * Live rows: a graph cannot change host arguments, so operations take `live_count`, an optional
 * pointer to one int32 in device memory. Rows from that count on are padding, and their inputs are
 * not read. Their outputs are those of padding, unless the operation says that they stay untouched.
 * A negative count is 0; a count past the last row means all rows.
 */
#ifndef HIPKV_LAUNCH_H
#define HIPKV_LAUNCH_H

#include "status.h"

/* Eight bytes of device memory, in which kernels note the out-of-range input at the lowest (row,
 * column). The caller zeroes it, copies it to the host, and reads it with hipkv_decode_fault. */
typedef uint64_t hipkv_fault;

typedef int32_t hipkv_fault_kind;
enum {
    HIPKV_FAULT_NONE = 0,
    HIPKV_FAULT_SLOT = 1,     /* a slot past the cache */
    HIPKV_FAULT_PAGE = 2,     /* a page past the cache */
    HIPKV_FAULT_POSITION = 3, /* a token position past its table */
    HIPKV_FAULT_LENGTH = 4,   /* a length or range past its tensor */
    HIPKV_FAULT_REQUEST = 5   /* a request past the block table's rows */
};

typedef struct hipkv_fault_info {
    hipkv_fault_kind kind;
    int32_t row;
    int32_t column; /* 0 where a row has one entry; stops at 2^25 - 1 */
} hipkv_fault_info;

HIPKV_API hipkv_fault_info hipkv_decode_fault(hipkv_fault fault);

/* What a call needs: see hipkv_launch.plan. */
typedef struct hipkv_plan {
    uint32_t struct_size;
    int32_t num_kernels;    /* that the call launches */
    size_t workspace_bytes; /* enough for these shapes, and for all smaller ones */
    const char *kernel;     /* the main kernel's name, static; "" if the call launches nothing */
} hipkv_plan;

enum {
    /* Programmatic dependent launch: start while the stream's previous kernel drains. It hides
     * launch latency on NVIDIA from Hopper on, does nothing elsewhere, and changes no result. */
    HIPKV_LAUNCH_PDL = 1 << 0
};

/* How to run an operation. A null pointer means all defaults. */
typedef struct hipkv_launch {
    uint32_t struct_size;
    uint32_t flags;
    void *stream;    /* hipStream_t or cudaStream_t, of the current device */
    void *workspace; /* device memory, 16-byte aligned; its contents do not matter */
    size_t workspace_bytes;
    hipkv_fault *fault; /* optional, in device memory */
    /* If set, the call launches nothing and data pointers may be null. Its status says whether
     * the call is supported on the current device, and *plan says what it needs. */
    hipkv_plan *plan;
} hipkv_launch;

#endif
