/* How calls fail. A call that is refused launches nothing and changes no byte. */
#ifndef HIPKV_STATUS_H
#define HIPKV_STATUS_H

#include "base.h"

typedef int32_t hipkv_status;
enum {
    HIPKV_SUCCESS = 0,
    HIPKV_ERROR_ARGUMENT = 1,           /* a wrong shape, value, pointer or flag */
    HIPKV_ERROR_DTYPE = 2,              /* an element type that the argument cannot have */
    HIPKV_ERROR_UNSUPPORTED = 3,        /* meaningful, but past a limit or without a kernel */
    HIPKV_ERROR_WORKSPACE = 4,          /* the workspace is missing, short or misaligned */
    HIPKV_ERROR_NO_DEVICE = 5,          /* no GPU, driver or runtime */
    HIPKV_ERROR_NO_CODE_FOR_DEVICE = 6, /* a GPU that this build was not compiled for */
    HIPKV_ERROR_WRONG_DEVICE = 7,       /* memory that the device cannot use: see below */
    HIPKV_ERROR_RUNTIME = 8             /* the GPU runtime refused */
};

/* HIPKV_ERROR_UNSUPPORTED tells a caller to fall back. It is also the answer to a format, layout or
 * element type that this release does not know, to a width that no kernel has, and to a
 * floating-point or index type where the kernels take only others of that kind. A type of the wrong
 * kind, or one that differs from the argument whose type it must have, is HIPKV_ERROR_DTYPE. */

/* Finding where a pointer lies takes time, so a call tests only its first required one, and only
 * for being on another GPU. Host memory passes, and fails on the device unless that can reach it.
 * A hipkv_pool is tested more: at both ends of each allocation, and for pageable memory too. */

/* The constant's name, such as "HIPKV_ERROR_DTYPE". */
HIPKV_API const char *hipkv_status_name(hipkv_status status);

/* Why this thread's last failed call failed: the operation, the argument, what came and what was
 * expected. The text lasts until the thread's next failure. */
HIPKV_API const char *hipkv_last_error(void);

#endif
