// The driver chooses among our machine code and PTX. This kernel is never run: its launch bound
// tells the host the index of the target that the driver chose, as one less than a count of warps.
#include "target/target.h"

namespace hipkv {
#define HK_INDEX_COLUMN(name, ...) HK_INDEX_##name
constexpr int TARGET_INDEX = HK_COMPILED(HK_INDEX_COLUMN);
__global__ void __launch_bounds__((TARGET_INDEX + 1) * WAVE_SIZE) target_probe() {}
} // namespace hipkv

extern "C" const void *hk_target_probe() {
    return HK_KERNEL_ADDRESS(hipkv::target_probe);
}
