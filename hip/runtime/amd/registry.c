/* The compiler makes each HIP object register its kernels at load time, when no runtime is bound
 * yet. The build renames those calls (symbols.map) to the functions here, which keep them until
 * the first launch. */
#include "registry.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "bind.h"
#include "bundle.h"
#include "runtime/platform.h"

typedef struct kernel_record {
    struct kernel_record *next;
    const void *function;
    char *name;
} kernel_record;

/* What the compiler hands to __hipRegisterFatBinary. */
typedef struct fat_binary {
    uint32_t magic, version;
    const char *bundle;
    const void *unused;
} fat_binary;

typedef struct binary_record {
    struct binary_record *next;
    const fat_binary *image;
    fat_binary extended; /* the image, once its bundle has gained chips */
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
        *record = (binary_record){.next = binaries, .image = image};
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

static void extend_bundle(binary_record *binary, const hk_chip *chip) {
    const char *bundle = hk_bundle_for(binary->image->bundle, chip);
    incomplete |= !bundle;
    if (!bundle || bundle == binary->image->bundle)
        return;
    free((void *)binary->extended.bundle);
    binary->extended = *binary->image;
    binary->extended.bundle = bundle;
    binary->image = &binary->extended;
}

/* A binary is registered once, for all visible devices. */
static void extend_bundles(void) {
    int count = 0;
    (void)hipGetDeviceCount(&count);
    for (int index = 0; index < count; index++) {
        hk_device device = {.index = index};
        (void)hk_platform_identify(&device);
        const hk_chip chip = hk_chip_named(device.architecture);
        for (binary_record *binary = binaries; binary; binary = binary->next)
            extend_bundle(binary, &chip);
    }
}

static void register_all(void) {
    void *(*register_binary)(const void *image);
    void (*register_kernel)(void *binary, const void *function, char *name, const char *alias,
                            unsigned thread_limit, void *, void *, void *, void *, void *);
    void *library = hk_hip_settle()->library;
    *(void **)&register_binary = dlsym(library, "__hipRegisterFatBinary");
    *(void **)&register_kernel = dlsym(library, "__hipRegisterFunction");
    if (!register_binary || !register_kernel) {
        incomplete = true;
        return;
    }
    extend_bundles();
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
