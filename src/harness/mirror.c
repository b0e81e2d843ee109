#include "harness/mirror.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { GUARD_BYTES = 256, COMPARE_BYTES = 1 << 20 };

typedef struct range {
    struct range *next;
    size_t offset, bytes;
} range;

/* Both sides include the guards. */
typedef struct buffer {
    struct buffer *next;
    char *device, *host;
    size_t bytes;
    int number;
    bool is_pinned;
    range *watched;
} buffer;

static _Thread_local buffer *buffers;
/* By a page's address, the buffer that was last found there. The reference asks for each element.
 */
static _Thread_local buffer *last_owners[64];

static _Noreturn void give_up(const char *what, const char *why) {
    fprintf(stderr, "hipkv: %s: %s\n", what, why);
    exit(EXIT_FAILURE);
}

bool has_small_sizes(void) {
    const char *sizes = getenv("HIPKV_TEST_SIZES");
    if (!sizes || !*sizes)
        return strcmp(hipkv_platform(), "emulator") == 0;
    if (strcmp(sizes, "small") != 0 && strcmp(sizes, "full") != 0)
        give_up("HIPKV_TEST_SIZES", "expected small or full");
    return strcmp(sizes, "small") == 0;
}

void hip_must(hipError_t error, const char *call) {
    if (error != hipSuccess)
        give_up(call, hipGetErrorString(error));
}

void *must_calloc(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        give_up("calloc", "out of memory");
    return memory;
}

static bool holds(const buffer *b, const void *device, size_t bytes) {
    const size_t offset = (uintptr_t)device - (uintptr_t)b->device;
    return offset < b->bytes && bytes <= b->bytes - offset;
}

static buffer *owner_of(const void *device, size_t bytes) {
    buffer **last = &last_owners[(uintptr_t)device / 4096 * UINT64_C(0x9E3779B97F4A7C15) >> 58];
    if (*last && holds(*last, device, bytes))
        return *last;
    for (buffer *b = buffers; b; b = b->next)
        if (holds(b, device, bytes))
            return *last = b;
    give_up("mirror", "an address lies outside every buffer");
}

void *mirror_host(const void *device) {
    if (!device)
        return NULL;
    const buffer *owner = owner_of(device, 0);
    return owner->host + ((const char *)device - owner->device);
}

void mirror_watch(const void *device, size_t bytes) {
    buffer *owner = owner_of(device, bytes);
    range *watched = must_calloc(1, sizeof *watched);
    *watched = (range){owner->watched, (size_t)((const char *)device - owner->device), bytes};
    owner->watched = watched;
    memset(owner->host + watched->offset, MIRROR_SENTINEL, bytes);
}

static char *allocate(size_t bytes, bool is_pinned) {
    buffer *b = must_calloc(1, sizeof *b);
    *b = (buffer){.next = buffers,
                  .bytes = GUARD_BYTES + bytes + GUARD_BYTES,
                  .number = buffers ? buffers->number + 1 : 0,
                  .is_pinned = is_pinned};
    buffers = b;
    if (is_pinned)
        HIP_MUST(hipHostAlloc((void **)&b->device, b->bytes, 0));
    else
        HIP_MUST(hipMalloc((void **)&b->device, b->bytes));
    b->host = mmap(NULL, b->bytes, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (b->host == MAP_FAILED)
        give_up("mmap", "out of memory");
    mirror_watch(b->device, GUARD_BYTES);
    mirror_watch(b->device + GUARD_BYTES + bytes, GUARD_BYTES);
    return b->device + GUARD_BYTES;
}

void *mirror_alloc_unwatched(size_t bytes) {
    return allocate(bytes, false);
}

void *mirror_alloc(size_t bytes) {
    char *device = allocate(bytes, false);
    mirror_watch(device, bytes);
    return device;
}

void *mirror_alloc_pinned(size_t bytes) {
    char *device = allocate(bytes, true);
    mirror_watch(device, bytes);
    return device;
}

void mirror_free_all(void) {
    memset((void *)last_owners, 0, sizeof last_owners);
    while (buffers) {
        buffer *b = buffers;
        buffers = b->next;
        for (range *r = b->watched, *next = NULL; r; r = next) {
            next = r->next;
            free(r);
        }
        HIP_MUST(b->is_pinned ? hipHostFree(b->device) : hipFree(b->device));
        munmap(b->host, b->bytes);
        free(b);
    }
}

void mirror_upload(void) {
    for (const buffer *b = buffers; b; b = b->next)
        for (const range *r = b->watched; r; r = r->next)
            HIP_MUST(
                hipMemcpy(b->device + r->offset, b->host + r->offset, r->bytes, hipMemcpyDefault));
    HIP_MUST(hipDeviceSynchronize());
}

void *mirror_download(const void *device, size_t bytes) {
    const buffer *owner = owner_of(device, bytes);
    char *host = owner->host + ((const char *)device - owner->device);
    HIP_MUST(hipDeviceSynchronize());
    HIP_MUST(hipMemcpy(host, device, bytes, hipMemcpyDefault));
    return host;
}

void mirror_download_ranges(const mirror_range *ranges, int64_t count) {
    size_t total = 1;
    for (int64_t i = 0; i < count; i++)
        total += ranges[i].bytes;
    char *pinned = NULL; /* a copy to pageable memory would wait by itself */
    HIP_MUST(hipHostAlloc((void **)&pinned, total, 0));
    HIP_MUST(hipDeviceSynchronize());
    for (size_t i = 0, at = 0; i < (size_t)count; at += ranges[i++].bytes)
        HIP_MUST(
            hipMemcpyAsync(pinned + at, ranges[i].device, ranges[i].bytes, hipMemcpyDefault, NULL));
    HIP_MUST(hipDeviceSynchronize());
    for (size_t i = 0, at = 0; i < (size_t)count; at += ranges[i++].bytes)
        memcpy(mirror_host(ranges[i].device), pinned + at, ranges[i].bytes);
    HIP_MUST(hipHostFree(pinned));
}

static const char *difference_in(const buffer *b, const range *r, char *fetched) {
    static _Thread_local char text[160];
    for (size_t at = r->offset, end = at + r->bytes; at < end; at += COMPARE_BYTES) {
        const size_t bytes = end - at < COMPARE_BYTES ? end - at : COMPARE_BYTES;
        HIP_MUST(hipMemcpy(fetched, b->device + at, bytes, hipMemcpyDefault));
        if (memcmp(fetched, b->host + at, bytes) == 0)
            continue;
        size_t i = 0;
        while (fetched[i] == b->host[at + i])
            i++;
        snprintf(text, sizeof text, "byte %td of buffer %d (%zu bytes) is 0x%02x; expected 0x%02x",
                 (ptrdiff_t)(at + i) - GUARD_BYTES, b->number, b->bytes - GUARD_BYTES - GUARD_BYTES,
                 (uint8_t)fetched[i], (uint8_t)b->host[at + i]);
        return text;
    }
    return NULL;
}

const char *mirror_difference(void) {
    HIP_MUST(hipDeviceSynchronize());
    char *fetched = must_calloc(COMPARE_BYTES, 1);
    const char *difference = NULL;
    for (const buffer *b = buffers; b && !difference; b = b->next)
        for (const range *r = b->watched; r && !difference; r = r->next)
            difference = difference_in(b, r, fetched);
    free(fetched);
    return difference;
}
