// Loads from global memory straight into LDS.
#ifndef HK_TARGET_AMD_DIRECT_LOADS_H
#define HK_TARGET_AMD_DIRECT_LOADS_H

#include "target/amd/lds_wait.h"

namespace hipkv {

// clang 20 waits for every direct load before a transposed read, whatever __restrict__ says.
#if defined(HK_EMULATOR) || __clang_major__ >= 22
constexpr bool HAS_DIRECT_LOADS = HK_HAS(HK_LOADS_TO_LDS);
#else
constexpr bool HAS_DIRECT_LOADS = false;
#endif

// Call this before a run of direct loads, and read no LDS among them. clang 22 counts each as an
// access to LDS, which the chip does not, and so would wait too little for an earlier read.
HK_DEVICE void begin_direct_loads() {
    if constexpr (HAS_DIRECT_LOADS)
        wait_for_lds();
}

// The lanes' 16 bytes land side by side, from the wave's `shared` on. `global` must be aligned. The
// compiler waits for the load before any use of LDS, unless __restrict__ tells the two apart.
HK_DEVICE void load_directly([[maybe_unused]] char *shared, [[maybe_unused]] const char *global) {
#if HK_HAS(HK_LOADS_TO_LDS) && defined(__HIP_DEVICE_COMPILE__)
    __builtin_amdgcn_global_load_lds((__attribute__((address_space(1))) void *)global,
                                     (__attribute__((address_space(3))) void *)shared, 16, 0, 0);
#elif HK_HAS(HK_LOADS_TO_LDS)
    __builtin_amdgcn_global_load_lds(global, shared, 16, 0, 0);
#endif
}

// Other waves then need a barrier.
HK_DEVICE void wait_for_direct_loads() {
    constexpr int VMCNT_0 = 0x0F70;
    if constexpr (HAS_DIRECT_LOADS)
        __builtin_amdgcn_s_waitcnt(VMCNT_0);
}

} // namespace hipkv

#endif
