/* With HIPKV_COUNT_LDS, kernels are compiled with GCC's kernel address sanitiser, which only calls
 * these before each load and store. So no kernel needs to know that it is being counted. */
#include "lds.h"

#define HOOK(name, parameters, bytes, is_write)                                                    \
    void hk_##name parameters __asm__("__asan_" #name "_noabort");                                 \
    void hk_##name parameters {                                                                    \
        hipkv_emulator_note_access((char *)__builtin_return_address(0) - 1, at, bytes, is_write);  \
    }

#define HOOKS(verb, is_write)                                                                      \
    HOOK(verb##1, (const void *at), 1, is_write)                                                   \
    HOOK(verb##2, (const void *at), 2, is_write)                                                   \
    HOOK(verb##4, (const void *at), 4, is_write)                                                   \
    HOOK(verb##8, (const void *at), 8, is_write)                                                   \
    HOOK(verb##16, (const void *at), 16, is_write)                                                 \
    HOOK(verb##N, (const void *at, size_t bytes), bytes, is_write)

HOOKS(load, false)
HOOKS(store, true)
