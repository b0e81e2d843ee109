/* Binds the HIP runtime by name instead of by soname. One binary then serves ROCm 5 to 7, and uses
 * the copy that a framework has already loaded: a second copy would not know its streams. */
#include "bind.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hip_api.h"

enum { PATH_BYTES = 4096, OLDEST_RUNTIME = 5, NEWEST_RUNTIME = 7 };

static void *runtime;

static struct {
#define DECLARE(name, parameters, arguments) __typeof__(name) *name;
    HK_HIP_FUNCTIONS(DECLARE)
    __typeof__(hipGetErrorString) *hipGetErrorString;
} bound;

static int note_if_runtime(struct dl_phdr_info *library, size_t size, void *path) {
    (void)size;
    const char *slash = strrchr(library->dlpi_name, '/');
    const char *file = slash ? slash + 1 : library->dlpi_name;
    /* Wheels may add a hash to the name. */
    if (strncmp(file, "libamdhip64", strlen("libamdhip64")) != 0)
        return 0;
    snprintf(path, PATH_BYTES, "%s", library->dlpi_name);
    return 1;
}

/* From that installation of ROCm, or if it is null, from the loader's search path. */
static void *open_version(const char *rocm, int major) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s%slibamdhip64.so.%d", rocm ? rocm : "", rocm ? "/lib/" : "",
             major);
    return dlopen(path, RTLD_NOW);
}

static void *open_runtime(void) {
    char path[PATH_BYTES];
    if (dl_iterate_phdr(note_if_runtime, path))
        return dlopen(path, RTLD_NOW | RTLD_NOLOAD);

    void *library = NULL;
    const char *rocm = secure_getenv("ROCM_PATH");
    for (int major = NEWEST_RUNTIME; rocm && *rocm && major >= OLDEST_RUNTIME && !library; major--)
        library = open_version(rocm, major);
    /* The newest wins, since a distribution's runtime may predate the GPU. */
    for (int major = NEWEST_RUNTIME; major >= OLDEST_RUNTIME && !library; major--) {
        library = open_version(NULL, major);
        if (!library)
            library = open_version("/opt/rocm", major);
    }
    return library;
}

static void bind_runtime(void) {
    runtime = open_runtime();
    if (!runtime)
        return;
#define BIND(name, parameters, arguments) *(void **)&bound.name = dlsym(runtime, #name);
    HK_HIP_FUNCTIONS(BIND)
    BIND(hipGetErrorString, , )
}

static void bind_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_runtime);
}

void *hk_hip_symbol(const char *name) {
    bind_once();
    return runtime ? dlsym(runtime, name) : NULL;
}

#define FORWARD(name, parameters, arguments)                                                       \
    hipError_t name parameters {                                                                   \
        bind_once();                                                                               \
        return bound.name ? bound.name arguments : hipErrorInsufficientDriver;                     \
    }
HK_HIP_FUNCTIONS(FORWARD)

const char *hipGetErrorString(hipError_t error) {
    bind_once();
    return bound.hipGetErrorString ? bound.hipGetErrorString(error)
                                   : "no HIP runtime: install ROCm, or set ROCM_PATH";
}
