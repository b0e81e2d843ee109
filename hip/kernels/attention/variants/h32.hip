// Up to 32 heads a block, which share each operand that is read from a tile.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h32 {
    static constexpr int HEADS = 32;
    static constexpr uint32_t TARGETS = HK_EVERY_TARGET;
    static constexpr shape_choice on(uint32_t target, bool is_fp8) {
        // head groups, team waves, depth parts, keys, stages, blocks, ns a key
        if (target & HK_NVIDIA)
            return is_fp8 ? shape_choice{1, 8, 4, 32, 2, 1, 52}
                          : shape_choice{1, 4, 4, 32, 2, 2, 35};
        const int key_ns = is_fp8 ? 43 : 30;
        return target == HK_GFX950 ? shape_choice{1, 4, 2, 32, 2, 1, key_ns}
               : target & HK_CDNA  ? shape_choice{1, 4, 2, 32, 1, 1, key_ns}
                                   : shape_choice{2, 8, 4, 32, 1, 1, key_ns};
    }
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h32);
