// Up to 64 heads a block, dealt to teams of waves.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h64 {
    static constexpr int HEADS = 64;
    static constexpr uint32_t TARGETS = HK_CDNA | HK_RDNA;
    static constexpr shape_choice on(uint32_t target, bool is_fp8) {
        // head groups, team waves, depth parts, keys, stages, blocks, ns a key
        const int key_ns = is_fp8 ? 59 : 46;
        return target == HK_GFX950 ? shape_choice{1, 4, 2, 32, 2, 1, key_ns}
               : target & HK_CDNA  ? shape_choice{1, 4, 2, 32, 1, 1, key_ns}
                                   : shape_choice{4, 4, 4, 16, 1, 1, key_ns};
    }
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h64);
