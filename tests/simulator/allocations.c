#include "allocations.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "numbers.h"

/* On both sides of each allocation, so that a stray access does not land in another. */
static const size_t GAP_BYTES = (size_t)4 << 30;
enum { GARBAGE_FILE_BYTES = 4 << 20 };

static allocation *allocations;

void fill_with_garbage(void *memory, size_t bytes, uint32_t garbage) {
    for (uint32_t *word = memory; bytes >= sizeof *word; bytes -= sizeof *word)
        *word++ = garbage;
}

/* Private mappings of one file give garbage in pools of many GiB, at the cost of what is written.
 */
static int garbage_file(void) {
    static int file = -1;
    if (file >= 0)
        return file;
    void *garbage = must_allocate(GARBAGE_FILE_BYTES, 1);
    fill_with_garbage(garbage, GARBAGE_FILE_BYTES, NAN_GARBAGE);
    file = memfd_create("garbage", MFD_CLOEXEC);
    if (file < 0 || write(file, garbage, GARBAGE_FILE_BYTES) != GARBAGE_FILE_BYTES)
        stop(EXIT_CANNOT_JUDGE, NULL, "cannot make a file in memory");
    free(garbage);
    return file;
}

void *allocate(size_t bytes, int device) {
    const int flags = MAP_PRIVATE | MAP_NORESERVE;
    char *reserved = mmap(NULL, bytes + 2 * GAP_BYTES, PROT_NONE, flags | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED)
        return NULL;
    char *start = reserved + GAP_BYTES;
    for (size_t at = 0; at < bytes; at += GARBAGE_FILE_BYTES)
        if (mmap(start + at, MIN(bytes - at, GARBAGE_FILE_BYTES), PROT_READ | PROT_WRITE,
                 flags | MAP_FIXED, garbage_file(), 0) == MAP_FAILED) {
            munmap(reserved, bytes + 2 * GAP_BYTES);
            return NULL;
        }
    allocation *record = must_allocate(1, sizeof *record);
    *record = (allocation){allocations, start, bytes, device};
    allocations = record;
    return start;
}

/* It moves to the front of the list, since the next lane most likely wants it too. */
const allocation *find_allocation(uint64_t address, size_t bytes) {
    for (allocation **link = &allocations, *found; (found = *link); link = &found->next) {
        const size_t offset = address - (uintptr_t)found->start;
        if (offset >= found->bytes || bytes > found->bytes - offset)
            continue;
        if (found != allocations) {
            *link = found->next;
            found->next = allocations;
            allocations = found;
        }
        return found;
    }
    return NULL;
}

bool release(void *start) {
    allocation *record = find_allocation((uintptr_t)start, 1) ? allocations : NULL;
    if (!record || record->start != start)
        return false;
    allocations = record->next;
    munmap(record->start - GAP_BYTES, record->bytes + 2 * GAP_BYTES);
    free(record);
    return true;
}

const char *nearest_allocation(uint64_t address) {
    static char text[96];
    for (const allocation *a = allocations; a; a = a->next) {
        const int64_t offset = (int64_t)(address - (uintptr_t)a->start);
        if ((uint64_t)offset + GAP_BYTES < a->bytes + 2 * GAP_BYTES) {
            snprintf(text, sizeof text, ", at byte %" PRId64 " of one that has %zu", offset,
                     a->bytes);
            return text;
        }
    }
    return "";
}

size_t allocated_bytes(int device) {
    size_t total = 0;
    for (const allocation *a = allocations; a; a = a->next)
        total += a->device == device ? a->bytes : 0;
    return total;
}
