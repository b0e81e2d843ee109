// Locating, making and storing the indexer's MXFP4 rows. A chunk of codes is also a scale's group.
#ifndef HK_DEVICE_FORMATS_MXFP4_H
#define HK_DEVICE_FORMATS_MXFP4_H

#include "device/formats/e2m1.h"
#include "device/formats/indexer.h"

namespace hipkv {

constexpr int GROUP_WIDTH = HIPKV_INDEXER_DIM / HK_MXFP4_GROUPS;

HK_DEVICE int row_in_tile(const hk_key_view &keys, int32_t slot) {
    return slot & greater(keys.tile_rows - 1, 0);
}

HK_DEVICE char *mxfp4_codes_at(const hk_key_view &keys, int32_t slot) {
    return keys.data + (hipkv_row_offset(keys.rows, slot) -
                        row_in_tile(keys, slot) * (HK_MXFP4_CODE_BYTES - KEY_CHUNK));
}

HK_DEVICE int64_t mxfp4_chunk_stride(const hk_key_view &keys) {
    return KEY_CHUNK * (keys.tile_rows ? keys.tile_rows : keys.element_stride);
}

// A row's first scale.
HK_DEVICE char *mxfp4_scales_at(const hk_key_view &keys, int32_t slot) {
    const int row = row_in_tile(keys, slot);
    const int in_tile =
        either(keys.tile_rows == HK_MXFP4_SHUFFLED_ROWS, 2 * row, row % 16 * 4 + row / 16);
    return key_scale_at(keys, slot) + (in_tile - row * HK_MXFP4_GROUPS);
}

// From there to the scale of a group. Without tiles, a row's scales are `stride` apart.
HK_DEVICE int64_t mxfp4_scale_offset(const hk_key_view &keys, int group, int64_t stride = 1) {
    const int in_tile =
        either(keys.tile_rows == HK_MXFP4_SHUFFLED_ROWS, group % 2 * 64 + group / 2, group * 64);
    return either<int64_t>(keys.tile_rows, in_tile, group * stride);
}

struct mxfp4_piece {
    packet<uint32_t, 1> codes;
    uint8_t scale;
};

// Lanes hold a row as indexer.h says.
HK_DEVICE mxfp4_piece quantize_mxfp4(const hipkv_scaling &scaling, const piece &values) {
    const float scale =
        make_scale(scaling, wave_max<GROUP_WIDTH / PIECE_WIDTH>(largest_finite_magnitude(values)));
    const float reciprocal = 1 / scale; // exact, for a power of two
    piece quotients;
    for_each<PIECE_WIDTH>([&](int i) { quotients.at[i] = values.at[i] * reciprocal; });
    return {{{encode_e2m1(quotients)}}, (uint8_t)(bits_as<uint32_t>(scale) >> 23)};
}

// Into a row of a tensor of codes, and one of scales.
HK_DEVICE void store_mxfp4(char *codes, int64_t code_stride, bool is_packed, char *scales,
                           int64_t scale_stride, const mxfp4_piece &own) {
    store_elements<uint8_t>(codes + own_column() / 2 * code_stride, code_stride, is_packed,
                            own.codes);
    if (own_column() % GROUP_WIDTH == 0)
        store(scales + own_column() / GROUP_WIDTH * scale_stride, own.scale);
}

HK_DEVICE char *own_mxfp4_codes(const hk_key_view &cache, int32_t slot) {
    return mxfp4_codes_at(cache, slot) + own_column() / GROUP_WIDTH * mxfp4_chunk_stride(cache) +
           own_column() % GROUP_WIDTH / 2;
}

HK_DEVICE char *own_mxfp4_scale(const hk_key_view &cache, int32_t slot) {
    return mxfp4_scales_at(cache, slot) + mxfp4_scale_offset(cache, own_column() / GROUP_WIDTH);
}

// As store_key, in a cache of any of the indexer's formats.
HK_DEVICE void store_any_key(const hk_key_view &cache, const hipkv_scaling &scaling, int32_t slot,
                             const piece &values) {
    if (!hk_is_mxfp4(cache.dtype))
        return store_key(cache, scaling, slot, values);
    const mxfp4_piece own = quantize_mxfp4(scaling, values);
    if (slot < 0)
        return;
    store_elements<uint8_t>(own_mxfp4_codes(cache, slot), 1, cache.is_aligned, own.codes);
    if (own_column() % GROUP_WIDTH == 0)
        store(own_mxfp4_scale(cache, slot), own.scale);
}

} // namespace hipkv

#endif
