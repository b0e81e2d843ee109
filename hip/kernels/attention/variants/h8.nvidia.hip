// Up to 8 heads a block, where the matrix instruction is that narrow.
#include "kernels/attention/variants/portable.h"

namespace hipkv {
struct h8 {
    static constexpr int ROWS = 8;
    // clang-format off
    static constexpr portable_shape SHAPES[] = {
        {.targets = HK_NVIDIA, .storages = HK_STORED_16BIT,
         .teams = 1, .team_waves = 4, .depth_parts = 4,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 3, .key_ns = {19, 30}},
        {.targets = HK_NVIDIA, .storages = HK_STORED_ANYHOW,
         .teams = 1, .team_waves = 4, .depth_parts = 4,
         .tile_keys = 32, .stages = 2, .blocks_per_unit = 2, .key_ns = {19, 30}},
    };
    // clang-format on
};
} // namespace hipkv

HK_PORTABLE_VARIANT(h8, HK_COMMON_CODECS);
