// Up to 16 heads a block: bound by memory.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h16 {
    static constexpr int HEADS = 16;
    static constexpr uint32_t TARGETS = HK_EVERY_TARGET;
    static constexpr shape_choice on(uint32_t target, bool is_fp8) {
        // head groups, team waves, depth parts, keys, stages, blocks, ns a key
        const int key_ns = is_fp8 ? 35 : 22;
        return target & HK_NVIDIA    ? shape_choice{1, 4, 4, 32, 2, 2, key_ns}
               : target == HK_GFX950 ? shape_choice{1, 4, 2, 32, 2, 2, key_ns}
               : target & HK_CDNA    ? shape_choice{1, 4, 2, 32, 1, 1, key_ns}
                                     : shape_choice{1, 8, 4, 32, 1, 2, key_ns};
    }
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h16);
