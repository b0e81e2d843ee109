/* Device and pinned memory: host memory that remembers what it is. Pages are mapped as they are
 * touched, so a pool of many GiB costs only what a test uses. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime/platform.h"
#include "state.h"

typedef struct allocation {
    struct allocation *next;
    char *start;
    size_t bytes;
    hk_memory memory;
} allocation;

static allocation *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Small allocations come from the heap, where a sanitiser watches their edges. */
static bool is_mapped(size_t bytes) {
    return bytes >= (size_t)16 << 20;
}

static void *acquire(size_t bytes) {
    void *start = NULL;
    if (is_mapped(bytes)) {
        start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        return start == MAP_FAILED ? NULL : start;
    }
    return posix_memalign(&start, 256, bytes) ? NULL : memset(start, 0xFF, bytes);
}

static hipError_t allocate(void **pointer, size_t bytes, hk_memory_kind kind) {
    const hipError_t error = hk_emulator_forbid_capture();
    *pointer = NULL;
    if (error != hipSuccess || bytes == 0)
        return error;
    allocation *record = malloc(sizeof *record);
    *pointer = record ? acquire(bytes) : NULL;
    if (!*pointer) {
        free(record);
        return hk_emulator_fail(hipErrorOutOfMemory, "out of memory");
    }
    pthread_mutex_lock(&lock);
    *record = (allocation){
        allocations, *pointer, bytes, {.kind = kind, .device = hk_emulator_current_device()}};
    allocations = record;
    pthread_mutex_unlock(&lock);
    return hipSuccess;
}

static hipError_t release(void *pointer, hk_memory_kind kind) {
    const hipError_t error = hk_emulator_forbid_capture();
    if (error != hipSuccess || !pointer)
        return error;
    pthread_mutex_lock(&lock);
    allocation **link = &allocations;
    while (*link && ((*link)->start != pointer || (*link)->memory.kind != kind))
        link = &(*link)->next;
    allocation *record = *link;
    if (record)
        *link = record->next;
    pthread_mutex_unlock(&lock);
    if (!record)
        return hk_emulator_fail(hipErrorInvalidValue, "not the start of such an allocation");
    if (is_mapped(record->bytes))
        munmap(pointer, record->bytes);
    else
        free(pointer);
    free(record);
    return hipSuccess;
}

hipError_t hipMalloc(void **pointer, size_t bytes) {
    return allocate(pointer, bytes, HK_MEMORY_DEVICE);
}

hipError_t hipFree(void *pointer) {
    return release(pointer, HK_MEMORY_DEVICE);
}

hipError_t hipHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    (void)flags;
    return allocate(pointer, bytes, HK_MEMORY_PINNED);
}

hipError_t hipHostFree(void *pointer) {
    return release(pointer, HK_MEMORY_PINNED);
}

hipError_t hipMemGetInfo(size_t *available, size_t *total) {
    *available = *total = (size_t)64 << 30;
    pthread_mutex_lock(&lock);
    for (const allocation *a = allocations; a; a = a->next)
        *available -= a->bytes < *available ? a->bytes : *available;
    pthread_mutex_unlock(&lock);
    return hipSuccess;
}

hk_memory hk_platform_locate(const void *pointer) {
    hk_memory memory = {.kind = HK_MEMORY_PAGEABLE};
    pthread_mutex_lock(&lock);
    for (const allocation *a = allocations; a; a = a->next)
        if ((uintptr_t)pointer - (uintptr_t)a->start < a->bytes)
            memory = a->memory;
    pthread_mutex_unlock(&lock);
    return memory;
}
