/* The compiler makes each HIP object register its kernels at load time, when no runtime is bound
 * yet. The build renames those calls (symbols.map) to the functions here, which keep them until
 * the first launch. */
#include "registry.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "bind.h"

typedef struct kernel_record {
    struct kernel_record *next;
    const void *function;
    char *name;
} kernel_record;

typedef struct binary_record {
    struct binary_record *next;
    const void *image;
    kernel_record *kernels;
} binary_record;

static binary_record *binaries;
static bool incomplete;

void *hk_keep_binary(const void *image);
void hk_keep_kernel(void *binary, const void *function, char *name);
void hk_forget_binary(void *binary);
hipError_t hk_unused_launch_stub(void);

void *hk_keep_binary(const void *image) {
    binary_record *record = malloc(sizeof *record);
    incomplete |= !record;
    if (record) {
        *record = (binary_record){binaries, image, NULL};
        binaries = record;
    }
    return record;
}

void hk_keep_kernel(void *binary, const void *function, char *name) {
    binary_record *owner = binary;
    kernel_record *record = owner ? malloc(sizeof *record) : NULL;
    incomplete |= !record;
    if (record) {
        *record = (kernel_record){owner->kernels, function, name};
        owner->kernels = record;
    }
}

/* At exit the runtime, loaded after us, is already gone. The library is never unloaded earlier. */
void hk_forget_binary(void *binary) {
    (void)binary;
}

/* Only <<<>>> reaches the compiler's launch stubs, and hipkv does not use it. */
hipError_t hk_unused_launch_stub(void) {
    return hipErrorNotSupported;
}

static void register_all(void) {
    void *(*register_binary)(const void *image);
    void (*register_kernel)(void *binary, const void *function, char *name, const char *alias,
                            unsigned thread_limit, void *, void *, void *, void *, void *);
    void *library = hk_hip_settle()->library;
    *(void **)&register_binary = dlsym(library, "__hipRegisterFatBinary");
    *(void **)&register_kernel = dlsym(library, "__hipRegisterFunction");
    incomplete |= !register_binary || !register_kernel;
    for (const binary_record *binary = binaries; binary && !incomplete; binary = binary->next) {
        void *handle = register_binary(binary->image);
        incomplete |= !handle;
        for (const kernel_record *k = binary->kernels; k && handle; k = k->next)
            register_kernel(handle, k->function, k->name, k->name, ~0U, NULL, NULL, NULL, NULL,
                            NULL);
    }
}

bool hk_register_kernels(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_all);
    return !incomplete;
}
