#include "core/call.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_STRUCT_BYTES = 4096 };

/* Returns 0 after a failure. */
static size_t struct_size_of(hk_call *call, const char *name, const void *theirs) {
    HK_REQUIRE(call, theirs, "%s is null", name);
    if (!theirs || call->status)
        return 0;
    uint32_t size = 0;
    memcpy(&size, theirs, sizeof size);
    HK_REQUIRE(call, size > 0 && size % 8 == 0 && size <= MAX_STRUCT_BYTES,
               "%s.struct_size is %" PRIu32 "; expected the struct's size, as HIPKV_INIT sets it",
               name, size);
    return call->status ? 0 : size;
}

void hk_read_struct(hk_call *call, const char *name, void *ours, size_t our_bytes,
                    const void *theirs) {
    memset(ours, 0, our_bytes);
    const size_t size = struct_size_of(call, name, theirs);
    for (size_t i = our_bytes; i < size; i++)
        HK_REQUIRE(call, ((const char *)theirs)[i] == 0,
                   "%s sets byte %zu; this release knows only its first %zu", name, i, our_bytes);
    if (size && !call->status)
        memcpy(ours, theirs, size < our_bytes ? size : our_bytes);
}

void hk_write_struct(hk_call *call, const char *name, void *theirs, const void *ours,
                     size_t our_bytes) {
    const size_t size = struct_size_of(call, name, theirs), prefix = sizeof(uint32_t);
    if (size)
        memcpy((char *)theirs + prefix, (const char *)ours + prefix,
               (size < our_bytes ? size : our_bytes) - prefix);
}

void hk_check_flags(hk_call *call, const char *name, uint32_t flags, uint32_t known_flags) {
    HK_REQUIRE(call, !(flags & ~known_flags),
               "%s is 0x%" PRIx32 "; expected only bits of 0x%" PRIx32, name, flags, known_flags);
}

void hk_check_range(hk_call *call, const char *name, int64_t value, int64_t least, int64_t most) {
    HK_REQUIRE(call, value >= least && value <= most,
               "%s is %" PRId64 "; expected %" PRId64 " to %" PRId64, name, value, least, most);
}

void hk_check_limit(hk_call *call, const char *name, int64_t value, int64_t most) {
    if (value > most)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "%s is %" PRId64 "; expected at most %" PRId64, name,
                value, most);
}

void hk_check_row_chunks(hk_call *call, int64_t rows, int64_t chunk_rows) {
    enum { MAX_ROW_CHUNKS = 1 << 16 };
    hk_check_limit(call, "the number of rows, at these sizes,", rows, MAX_ROW_CHUNKS * chunk_rows);
}

static void check_field(hk_call *call, hipkv_status status, const char *name, const char *field,
                        int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most)
        return;
    if (least == most)
        hk_fail(call, status, "%s.%s is %" PRId64 "; expected %" PRId64, name, field, value, least);
    else
        hk_fail(call, status, "%s.%s is %" PRId64 "; expected %" PRId64 " to %" PRId64, name, field,
                value, least, most);
}

void hk_check_field(hk_call *call, const char *name, const char *field, int64_t value,
                    int64_t least, int64_t most) {
    check_field(call, HIPKV_ERROR_ARGUMENT, name, field, value, least, most);
}

void hk_check_supported(hk_call *call, const char *name, const char *field, int64_t value,
                        int64_t least_meaningful, int64_t least, int64_t most) {
    check_field(call, value < least_meaningful ? HIPKV_ERROR_ARGUMENT : HIPKV_ERROR_UNSUPPORTED,
                name, field, value, least, most);
}

void hk_check_size(hk_call *call, const char *name, int64_t value, int64_t least, int64_t most) {
    hk_check_limit(call, name, value, most);
    hk_check_range(call, name, value, least, most);
}

void hk_check_field_size(hk_call *call, const char *name, const char *field, int64_t value,
                         int64_t least, int64_t most) {
    if (value > most)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "%s.%s is %" PRId64 "; expected at most %" PRId64,
                name, field, value, most);
    hk_check_field(call, name, field, value, least, most);
}

void hk_check_pointer(hk_call *call, const char *name, const void *pointer, size_t alignment,
                      bool is_required) {
    HK_REQUIRE(call, pointer || !is_required || call->launch.plan,
               "%s is null; expected device memory", name);
    HK_REQUIRE(call, (uintptr_t)pointer % alignment == 0,
               "%s is at %p; expected a multiple of %zu bytes", name, pointer, alignment);
    if (pointer && is_required && !call->witness) {
        call->witness = pointer;
        call->witness_name = name;
    }
}

hk_rows hk_check_rows(hk_call *call, int64_t count, const int32_t *live_count) {
    hk_check_pointer(call, "live_count", live_count, sizeof *live_count, false);
    return (hk_rows){count, live_count, call->launch.fault};
}

hk_call hk_begin(const char *operation, void *args, size_t args_bytes, const void *given,
                 uint32_t known_flags, const hipkv_launch *launch) {
    hk_call call = {.operation = operation, .plan.kernel = ""};
    hk_read_struct(&call, "args", args, args_bytes, given);
    /* Every argument struct starts with its size and its flags. */
    hk_check_flags(&call, "args.flags", ((const uint32_t *)args)[1], known_flags);
    if (launch)
        hk_read_struct(&call, "launch", &call.launch, sizeof call.launch, launch);
    hk_check_flags(&call, "launch.flags", call.launch.flags, HIPKV_LAUNCH_PDL);
    hk_check_pointer(&call, "launch.fault", call.launch.fault, sizeof(hipkv_fault), false);
    return call;
}

hipkv_status hk_end(hk_call *call) {
    if (call->launch.plan)
        hk_write_struct(call, "launch.plan", call->launch.plan, &call->plan, sizeof call->plan);
    return call->status;
}

char *hk_claim_workspace(hk_call *call, size_t bytes) {
    call->plan.workspace_bytes = bytes;
    if (call->launch.plan || bytes == 0)
        return NULL;
    char *workspace = call->launch.workspace;
    if (!workspace || call->launch.workspace_bytes < bytes || (uintptr_t)workspace % 16)
        hk_fail(call, HIPKV_ERROR_WORKSPACE,
                "launch.workspace has %zu bytes at %p; expected %zu, aligned to 16",
                call->launch.workspace_bytes, (void *)workspace, bytes);
    return workspace;
}

static void check_witness(hk_call *call, const hk_device *device) {
    const hk_memory memory = hk_platform_locate(call->witness);
    if (memory.conflict)
        hk_fail(call, HIPKV_ERROR_RUNTIME, "%s %s", call->witness_name, memory.conflict);
    if (memory.kind == HK_MEMORY_DEVICE && memory.device != device->index)
        hk_fail(call, HIPKV_ERROR_WRONG_DEVICE, "%s is on device %d; the current device is %d",
                call->witness_name, memory.device, device->index);
}

void hk_launch_clusters(hk_call *call, hk_kernel *kernel, int64_t clusters, int log2_cluster,
                        const void *params) {
    const int64_t blocks = clusters << log2_cluster;
    HK_REQUIRE(call, !call->overlapping_output,
               "%s has elements that share memory; expected an output not to overlap itself",
               call->overlapping_output);
    const hk_device *device = blocks > 0 ? hk_current_device(call) : NULL;
    if (!device)
        return;
    if (kernel->shared_bytes > device->shared_bytes)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "%s needs %d bytes of shared memory; %s has %d",
                kernel->name, kernel->shared_bytes, device->name, device->shared_bytes);
    const bool is_first = call->plan.num_kernels++ == 0;
    if (!*call->plan.kernel)
        call->plan.kernel = kernel->name;
    if (call->launch.plan)
        return;
    if (is_first && call->witness)
        check_witness(call, device);

    /* AMD also counts a grid's threads in 32 bits. */
    const int64_t most = hk_min(device->max_blocks, UINT32_MAX / (uint32_t)kernel->threads) >>
                         log2_cluster << log2_cluster;
    const bool pdl = !is_first || (call->launch.flags & HIPKV_LAUNCH_PDL);
    for (int64_t first = 0; first < blocks && !call->status; first += most) {
        void *arguments[] = {(void *)params, &first};
        const hk_grid grid = {(uint32_t)hk_min(most, blocks - first), log2_cluster};
        hk_fail_if_runtime_error(
            call, hk_platform_launch(device, kernel, grid, arguments, call->launch.stream, pdl),
            "the launch failed");
    }
}
