/* The HIP host API on AMD: AMD's own declarations, redirected to bind.c. The compiler checks each
 * redeclaration against the installed header. */
#ifndef HK_RUNTIME_HIP_API_H
#define HK_RUNTIME_HIP_API_H

#include <hip/hip_runtime_api.h>

#include "runtime/hip_functions.h"

/* ROCm 5 deprecates hipHostAlloc; ROCm 7 no longer does. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define HK_REDIRECT(name, parameters, arguments) hipError_t name parameters __asm__("hk_" #name);
HK_HIP_FUNCTIONS(HK_REDIRECT)
#undef HK_REDIRECT
const char *hipGetErrorString(hipError_t error) __asm__("hk_hipGetErrorString");

#endif
