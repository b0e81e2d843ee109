// Up to 64 heads a block, dealt to teams of waves.
#include "device/attention/variant.h"

namespace hipkv {
struct h64 {
    static constexpr int HEADS = 64;
    static constexpr shape_choice on(uint32_t target, bool /* is_fp8 */) {
        // head groups, team waves, depth parts, keys, stages, blocks
        return target & HK_NVIDIA    ? shape_choice{2, 4, 4, 32, 2, 1}
               : target == HK_GFX950 ? shape_choice{2, 4, 2, 32, 2, 1}
               : target & HK_CDNA    ? shape_choice{2, 4, 2, 32, 1, 1}
                                     : shape_choice{4, 4, 4, 16, 1, 1};
    }
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h64);
