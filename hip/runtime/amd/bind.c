/* Binds the HIP runtime by name instead of by soname. One binary then serves ROCm 5 and later, and
 * uses the copy that a framework has loaded: a second copy would not know its streams. */
#include "bind.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATH_BYTES = 4096, TEXT_BYTES = 768, OLDEST_RUNTIME = 5, NEWEST_RUNTIME = 7 };

/* Readers need no lock: a copy is complete before it is published. */
static const hk_hip_runtime *_Atomic copies, *_Atomic current;
static _Atomic bool is_settled;
static _Atomic unsigned long long known_loads;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local hipError_t explained_error;
static _Thread_local char explanation[TEXT_BYTES];

hipError_t hk_hip_explain(hipError_t error, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(explanation, sizeof explanation, format, values);
    va_end(values);
    return explained_error = error;
}

static bool is_known(const char *path) {
    for (const hk_hip_runtime *copy = copies; copy; copy = copy->earlier)
        if (strcmp(copy->path, path) == 0)
            return true;
    return false;
}

/* The loader has a lock of its own, and a library's constructor may call hipkv under it. So ours is
 * never held across a call to the loader. */
static void publish(hk_hip_runtime *copy) {
    pthread_mutex_lock(&lock);
    const bool is_new = !is_known(copy->path);
    if (is_new) {
        copy->earlier = copies;
        if (!is_settled && (!current || current->is_opened_by_hipkv))
            current = copy;
        copies = copy;
    }
    pthread_mutex_unlock(&lock);
    if (!is_new)
        free(copy);
}

/* `passed_over` is null for a copy that the process had loaded. */
static void add_copy(void *library, const char *path, const char *passed_over) {
    hk_hip_runtime *copy = malloc(sizeof *copy + strlen(path) + 1);
    if (!copy)
        return;
    *copy = (hk_hip_runtime){.library = library,
                             .path = memcpy(copy + 1, path, strlen(path) + 1),
                             .is_opened_by_hipkv = passed_over != NULL};
    snprintf(copy->passed_over, sizeof copy->passed_over, "%s", passed_over ? passed_over : "");
#define BIND(name, parameters, arguments) *(void **)&copy->name = dlsym(library, #name);
    HK_HIP_FUNCTIONS(BIND)
    BIND(hipGetErrorString, , )
    BIND(hipPointerGetAttribute, , )
    *(void **)&copy->get_properties = dlsym(library, "hipGetDevicePropertiesR0600");
    copy->is_before_rocm6 = !copy->get_properties;
    if (copy->is_before_rocm6)
        *(void **)&copy->get_properties = dlsym(library, "hipGetDeviceProperties");
    publish(copy);
}

static int count_loads(struct dl_phdr_info *library, size_t size, void *loads) {
    (void)size;
    *(unsigned long long *)loads = library->dlpi_adds;
    return 1;
}

static int note_if_new_copy(struct dl_phdr_info *library, size_t size, void *path) {
    (void)size;
    /* Wheels may add a hash to the name. */
    if (strncmp(basename(library->dlpi_name), "libamdhip64", strlen("libamdhip64")) != 0 ||
        is_known(library->dlpi_name))
        return 0;
    snprintf(path, PATH_BYTES, "%s", library->dlpi_name);
    return 1;
}

const hk_hip_runtime *hk_hip_copies(void) {
    unsigned long long loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == known_loads)
        return copies;
    char path[PATH_BYTES];
    while (dl_iterate_phdr(note_if_new_copy, path)) {
        void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
        if (library)
            add_copy(library, path, NULL);
        if (!is_known(path))
            return copies;
    }
    known_loads = loads;
    return copies;
}

/* From that installation of ROCm, or if it is null, from the loader's search path. A runtime that
 * is there but does not load leaves the loader's reason in `why`, unless that holds one. */
static void *open_version(const char *rocm, int major, char why[TEXT_BYTES]) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s%slibamdhip64.so.%d", rocm ? rocm : "", rocm ? "/lib/" : "",
             major);
    void *library = dlopen(path, RTLD_NOW);
    const char *error = library ? NULL : dlerror();
    const bool is_absent =
        error && strncmp(error, path, strlen(path)) == 0 && strstr(error, strerror(ENOENT));
    if (error && !is_absent && !*why)
        snprintf(why, TEXT_BYTES, "%.300s does not load: %.400s", path, error);
    return library;
}

static void open_runtime(void) {
    char why[TEXT_BYTES] = "";
    void *library = NULL;
    const char *rocm = secure_getenv("ROCM_PATH");
    for (int major = NEWEST_RUNTIME; rocm && *rocm && major >= OLDEST_RUNTIME && !library; major--)
        library = open_version(rocm, major, why);
    /* The newest wins, since a distribution's runtime may predate the GPU. */
    for (int major = NEWEST_RUNTIME; major >= OLDEST_RUNTIME && !library; major--) {
        library = open_version(NULL, major, why);
        if (!library)
            library = open_version("/opt/rocm", major, why);
    }
    struct link_map *loaded = NULL;
    if (library && dlinfo(library, RTLD_DI_LINKMAP, (void *)&loaded) == 0)
        add_copy(library, loaded->l_name, why);
    else
        hk_hip_explain(hipErrorInsufficientDriver, "%s",
                       *why ? why : "no HIP runtime: install ROCm, or set ROCM_PATH");
}

const hk_hip_runtime *hk_hip_current(void) {
    if (!is_settled && !hk_hip_copies())
        open_runtime();
    return current;
}

const hk_hip_runtime *hk_hip_settle(void) {
    if (!is_settled && hk_hip_current()) {
        pthread_mutex_lock(&lock);
        is_settled = true;
        pthread_mutex_unlock(&lock);
    }
    return current;
}

#define LEAVES_STATE(name)                                                                         \
    (strstr(#name, "alloc") || strstr(#name, "Alloc") || strstr(#name, "Create"))
#define FORWARD(name, parameters, arguments)                                                       \
    hipError_t name parameters {                                                                   \
        const hk_hip_runtime *hip = LEAVES_STATE(name) ? hk_hip_settle() : hk_hip_current();       \
        return hip && hip->name ? hip->name arguments : hipErrorInsufficientDriver;                \
    }
HK_HIP_FUNCTIONS(FORWARD)

const char *hipGetErrorString(hipError_t error) {
    const bool is_explained = error == explained_error && error != hipSuccess;
    explained_error = hipSuccess;
    const hk_hip_runtime *hip = current;
    if (is_explained || !hip || !hip->hipGetErrorString)
        return is_explained ? explanation : "no HIP runtime";
    if (!*hip->passed_over)
        return hip->hipGetErrorString(error);
    /* The runtime that the user meant may well have had no error. */
    snprintf(explanation, sizeof explanation, "%.100s, from %.200s, since %.440s",
             hip->hipGetErrorString(error), hip->path, hip->passed_over);
    return explanation;
}
