/* From a program's embedded code to a launch. Callers hold the runtime's lock. */
#ifndef HK_SIMULATOR_KERNELS_H
#define HK_SIMULATOR_KERNELS_H

#include "machine.h"

typedef struct code_object {
    const char *file; /* null if the bundle has no code for the chip */
    const char *image;
} code_object;

/* code_object.c. The bundle is one of Clang's offload bundles. */
code_object load_code_object(const char *bundle);
void describe_kernel(const code_object *code, const char *name, kernel *described);

/* decode.c */
void decode_kernel(kernel *k);

/* dispatch.c */
void run_grid(const kernel *k, const char *arguments, uint32_t blocks, uint32_t threads,
              uint32_t dynamic_lds_bytes);

#endif
