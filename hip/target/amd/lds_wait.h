// A wait for LDS on CDNA, which the compiler cannot leave out as it may that of a fence.
#ifndef HK_TARGET_AMD_LDS_WAIT_H
#define HK_TARGET_AMD_LDS_WAIT_H

#include "target/target.h"

namespace hipkv {

HK_DEVICE void wait_for_lds() {
    constexpr int LGKMCNT_0 = 0xC07F; // the other two counts are at their greatest
    __builtin_amdgcn_s_waitcnt(LGKMCNT_0);
}

} // namespace hipkv

#endif
