// Up to 16 heads in a block that has a compute unit to itself: fewer splits fill the device.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h16_wide {
    static constexpr int ROWS = 16;
    // clang-format off
    static constexpr portable_shape SHAPES[] = {
        {.targets = HK_NVIDIA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 8, .depth_parts = 2,
         .tile_keys = 64, .stages = 2, .blocks_per_unit = 1, .key_ns = {25, 35}},
    };
    // clang-format on
};
} // namespace hipkv

#define CODECS(X, ...) HK_COMMON_CODECS(X, __VA_ARGS__) X(__VA_ARGS__, HK_MICROSCALED_CODEC)
HK_PORTABLE_VARIANT(h16_wide, CODECS);
