// Up to 16 heads in a block that has a compute unit to itself: fewer splits fill the device.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h16_wide {
    static constexpr int HEADS = 16;
    static constexpr uint32_t TARGETS = HK_NVIDIA;
    static constexpr shape_choice on(uint32_t /* target */, bool is_fp8) {
        // head groups, team waves, depth parts, keys, stages, blocks, ns a key
        return {1, 8, 2, 64, 2, 1, is_fp8 ? 36 : 25};
    }
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h16_wide);
