// Up to 16 heads a block: bound by memory.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h16 {
    static constexpr int ROWS = 16;
    // clang-format off
    static constexpr portable_shape SHAPES[] = {
        {.targets = HK_NVIDIA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 4,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 2, .key_ns = {22, 35}},
        {.targets = HK_GFX950, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 2,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 2, .key_ns = {19, 59}},
        {.targets = HK_CDNA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 2,
         .tile_keys = 32, .stages = 1, .blocks_per_unit = 1, .key_ns = {43, 75}},
        {.targets = HK_RDNA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 8, .depth_parts = 4,
         .tile_keys = 32, .stages = 1, .blocks_per_unit = 2, .key_ns = {22, 35}},
    };
    // clang-format on
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h16, HK_ALL_CODECS);
