// Up to 32 heads a block, which share each operand that is read from a tile.
#include "device/attention/variant.h"

namespace hipkv {
struct h32 {
    static constexpr int HEADS = 32;
    static constexpr shape_choice on(uint32_t target, bool /* is_fp8 */) {
        // head groups, team waves, depth parts, keys, stages, blocks
        if (target & HK_NVIDIA)
            return shape_choice{1, 8, 4, 32, 2, 1};
        return target == HK_GFX950 ? shape_choice{2, 4, 2, 32, 2, 1}
               : target & HK_CDNA  ? shape_choice{2, 4, 2, 32, 1, 1}
                                   : shape_choice{2, 8, 4, 32, 1, 1};
    }
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h32);
