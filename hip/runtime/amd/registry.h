#ifndef HK_RUNTIME_AMD_REGISTRY_H
#define HK_RUNTIME_AMD_REGISTRY_H

#include <stdbool.h>

/* Hands this binary's kernels to the HIP runtime, once. There must be one. False if that cannot be
 * done. */
bool hk_register_kernels(void);

#endif
