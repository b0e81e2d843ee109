/* The HIP runtime that this process uses. */
#ifndef HK_RUNTIME_AMD_BIND_H
#define HK_RUNTIME_AMD_BIND_H

#include <stdbool.h>

#include "hip_api.h"

/* One loaded copy of libamdhip64. It is never changed or freed. A missing function is null. */
typedef struct hk_hip_runtime {
    const struct hk_hip_runtime *earlier; /* the copies, in the reverse order of their loading */
    void *library;
    const char *path;
    bool is_opened_by_hipkv; /* else the process had loaded it */
    char passed_over[768];   /* why a runtime that hipkv tried first did not load, if one did not */
#define HK_DECLARE(name, parameters, arguments) __typeof__(name) *name;
    HK_HIP_FUNCTIONS(HK_DECLARE)
#undef HK_DECLARE
    __typeof__(hipGetErrorString) *hipGetErrorString;
    __typeof__(hipPointerGetAttribute) *hipPointerGetAttribute;
    /* ROCm 6 gave the properties a new layout under a new symbol, and renumbered hipMemoryType. */
    hipError_t (*get_properties)(void *properties, int device);
    bool is_before_rocm6;
} hk_hip_runtime;

/* The copy in use, or null if none can be loaded; the next call then tries again. A copy that hipkv
 * opened gives way to one that the process loads later, until the choice is settled. */
const hk_hip_runtime *hk_hip_current(void);

/* For calls that leave something in the runtime. The choice is final from here on. */
const hk_hip_runtime *hk_hip_settle(void);

/* The last copy that the process has loaded. */
const hk_hip_runtime *hk_hip_copies(void);

/* Returns `error`. The thread's next hipGetErrorString of it gives this text. */
__attribute__((format(printf, 2, 3))) hipError_t hk_hip_explain(hipError_t error,
                                                                const char *format, ...);

#endif
