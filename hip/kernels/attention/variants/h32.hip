// Up to 32 heads a block, which share each operand that is read from a tile.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h32 {
    static constexpr int ROWS = 32;
    // clang-format off
    static constexpr portable_shape SHAPES[] = {
        {.targets = HK_NVIDIA, .storages = HK_STORED_16BIT,
         .teams = 1, .team_waves = 4, .depth_parts = 4,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 2, .key_ns = {35, 52}},
        {.targets = HK_NVIDIA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 8, .depth_parts = 4,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 1, .key_ns = {40, 68}},
        {.targets = HK_GFX950, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 2,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 1, .key_ns = {45, 71}},
        {.targets = HK_CDNA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 2,
         .tile_keys = 32, .stages = 1, .blocks_per_unit = 1, .key_ns = {63, 94}},
        {.targets = HK_RDNA, .storages = HK_STORED_ANYHOW,
         .teams = 2, .team_waves = 8, .depth_parts = 4,
         .tile_keys = 32, .stages = 1, .blocks_per_unit = 1, .key_ns = {30, 43}},
    };
    // clang-format on
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h32, HK_ALL_CODECS);
