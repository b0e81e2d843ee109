/* The memory that kernels may touch. Its addresses are the host's. Callers hold the runtime's lock.
 */
#ifndef HK_SIMULATOR_ALLOCATIONS_H
#define HK_SIMULATOR_ALLOCATIONS_H

#include "machine.h"

typedef struct allocation {
    struct allocation *next;
    char *start;
    size_t bytes;
    int device; /* or one of these: */
} allocation;
enum { PINNED = -1, THE_RUNTIMES = -2 };

/* Holds garbage. Null if there is no room. */
void *allocate(size_t bytes, int device);
/* False unless `start` begins an allocation. */
bool release(void *start);

/* Null unless one allocation holds all the bytes. */
const allocation *find_allocation(uint64_t address, size_t bytes);

/* For messages: "", or where the address lies from the allocation that is next to it. */
const char *nearest_allocation(uint64_t address);

size_t allocated_bytes(int device);

#endif
