// Up to 64 heads a block, dealt to teams of waves.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h64 {
    static constexpr int ROWS = 64;
    // clang-format off
    static constexpr portable_shape SHAPES[] = {
        {.targets = HK_GFX950, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 2,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 1, .key_ns = {59, 83}},
        {.targets = HK_CDNA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 2,
         .tile_keys = 32, .stages = 1, .blocks_per_unit = 1, .key_ns = {89, 122}},
        {.targets = HK_RDNA, .storages = HK_STORED_ANYHOW,
         .teams = 4, .team_waves = 4, .depth_parts = 4,
         .tile_keys = 16, .stages = 1, .blocks_per_unit = 1, .key_ns = {46, 59}},
    };
    // clang-format on
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h64, HK_CODECS_WITH_PRODUCTS);
