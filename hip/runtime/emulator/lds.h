/* Counting LDS bank conflicts. scripts/lds-conflicts builds kernels that report their accesses. */
#ifndef HK_RUNTIME_EMULATOR_LDS_H
#define HK_RUNTIME_EMULATOR_LDS_H

#include <stdbool.h>

#include "machine.h"

/* The running thread reads or writes here. Anything outside its block's LDS is ignored. Between two
 * wave operations, each lane's n-th access from one place in the `code` belongs to the same
 * instruction. */
HK_EMULATOR_API void hipkv_emulator_note_access(const void *code, const void *address, size_t bytes,
                                                bool is_write);

typedef struct emulated_lds_counts {
    uint64_t instructions;
    uint64_t phases;    /* the cycles that they would take with no conflict */
    uint64_t conflicts; /* the cycles that they take beyond that */
} emulated_lds_counts;

/* Over all launches that this thread has made. */
HK_EMULATOR_API emulated_lds_counts hipkv_emulator_lds_counts(const emulated_kernel *kernel);

/* For the scheduler. A round ends when each lane of a wave has run to its next stop. */
void hk_lds_watch(const emulated_kernel *kernel, const char *shared, size_t shared_bytes);
void hk_lds_end_round(void);

#endif
