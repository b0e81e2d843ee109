/* The HIP runtime that this process uses, found on first use. */
#ifndef HK_RUNTIME_AMD_BIND_H
#define HK_RUNTIME_AMD_BIND_H

/* The address of one of its functions, or null if it or the runtime is missing. */
void *hk_hip_symbol(const char *name);

#endif
