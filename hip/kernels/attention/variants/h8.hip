// Up to 8 heads a block, where the matrix instruction is that narrow.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h8 {
    static constexpr int HEADS = 8;
    static constexpr uint32_t TARGETS = HK_NVIDIA;
    static constexpr shape_choice on(uint32_t /* target */, bool is_fp8) {
        // head groups, team waves, depth parts, keys, stages, blocks, ns a key
        return {1, 4, 4, 32, 2, 2, is_fp8 ? 32 : 19};
    }
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h8);
