// The driver chooses among our machine code and PTX. This kernel is never run: its launch bound
// tells the host which target the driver chose.
#include "target/target.h"

namespace hipkv {
__global__ void __launch_bounds__(TARGET) target_probe() {}
} // namespace hipkv

extern "C" const void *hk_target_probe() {
    return HK_KERNEL_ADDRESS(hipkv::target_probe);
}
