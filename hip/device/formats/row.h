// Locating and decoding a cache row, for every format that hk_cache_view can describe.
// src/core/cache.c holds the descriptions.
#ifndef HK_DEVICE_FORMATS_ROW_H
#define HK_DEVICE_FORMATS_ROW_H

#include "device/formats/16bit.h"
#include "device/pieces.h"
#include "params/views.h"

namespace hipkv {

// No format changes its scale or its element type within a slab of a row.
constexpr int SLAB_WIDTH = 64;

HK_DEVICE char *row_at(const hk_cache_view &cache, int32_t slot) {
    return cache.data + hipkv_row_offset(cache.rows, slot);
}

HK_DEVICE int column_offset(const hk_cache_view &cache, int column) {
    return column < cache.fp8_width ? column : cache.offset_16bit + 2 * (column - cache.fp8_width);
}

HK_DEVICE int scale_word_offset(const hk_cache_view &cache, int slab) {
    return cache.scale_kind == HK_SCALE_FP32_PER_128  ? slab / 2 * 4
           : cache.scale_kind == HK_SCALE_E8M0_PER_64 ? slab / 4 * 4
                                                      : 0;
}

// The four bytes that hold the scale of a row's slab.
HK_DEVICE char *scale_word_at(const hk_cache_view &cache, int32_t slot, int slab) {
    return cache.scales + hipkv_row_offset(cache.scale_rows, slot) + scale_word_offset(cache, slab);
}

// Loading is apart from decoding, so that other work can hide it.
HK_DEVICE uint32_t load_scale_word(const hk_cache_view &cache, int32_t slot, int slab) {
    if (cache.scale_kind == HK_SCALE_NONE)
        return bits_as<uint32_t>(1.0F);
    return load_anywhere<uint32_t>(scale_word_at(cache, slot, slab), cache.is_aligned);
}

HK_DEVICE float decode_scale(const hk_cache_view &cache, uint32_t word, int slab) {
    const uint32_t exponent = word >> slab % 4 * 8 & 0xFF;
    // The top mantissa bit turns 0 into 2^-127, and 255 into NaN.
    const uint32_t power = exponent << 23 | (exponent == 0 || exponent == 255 ? 1U << 22 : 0);
    return bits_as<float>(cache.scale_kind == HK_SCALE_E8M0_PER_64 ? power : word);
}

// For the formats with scales of their own, and each of a row's eight slabs. An e8m0 scale is a
// normal power of two; the byte of a slab that has no fp8 is zero.
HK_DEVICE void store_scale(const hk_cache_view &cache, int32_t slot, int slab, float scale) {
    char *word = scale_word_at(cache, slot, slab);
    const packet<uint32_t, 1> bits = {{bits_as<uint32_t>(scale)}};
    if (cache.scale_kind == HK_SCALE_E8M0_PER_64)
        store(word + slab % 4,
              (uint8_t)(slab * SLAB_WIDTH < cache.fp8_width ? bits.at[0] >> 23 : 0));
    else if (slab % 2 == 0)
        store_elements<uint8_t>(word, 1, cache.is_aligned, bits);
}

// The piece that starts at `column`, a multiple of PIECE_WIDTH.
HK_DEVICE piece load_cache_piece(const hk_cache_view &cache, int32_t slot, int column) {
    const char *from = row_at(cache, slot) + column_offset(cache, column);
    if (column >= cache.fp8_width)
        return decode_16bit(cache.dtype_16bit, load_anywhere<bytes16>(from, cache.is_aligned));
    const int slab = column / SLAB_WIDTH;
    return decode_fp8(cache.fp8_dtype, load_anywhere<bytes8>(from, cache.is_aligned),
                      decode_scale(cache, load_scale_word(cache, slot, slab), slab));
}

} // namespace hipkv

#endif
