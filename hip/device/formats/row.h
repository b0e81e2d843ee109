// The rows of an MLA cache, in any format that hk_cache_view can describe. src/core/formats.c has
// the descriptions.
#ifndef HK_DEVICE_FORMATS_ROW_H
#define HK_DEVICE_FORMATS_ROW_H

#include "device/formats/e2m1.h"
#include "device/wave.h"

namespace hipkv {

// No format changes its element type within a slab of a row.
constexpr int SLAB_WIDTH = 64;

HK_DEVICE char *row_at(const hk_cache_view &cache, int32_t slot) {
    return cache.data + hipkv_row_offset(cache.rows, slot);
}

HK_DEVICE bool has_e2m1(const hk_cache_view &cache) {
    return cache.scale_type == HK_SCALE_E4M3;
}

constexpr int E2M1_GROUP_WIDTH = 2 * PIECE_WIDTH;

HK_DEVICE char *e2m1_scale_at(const hk_cache_view &cache, int32_t slot, int column) {
    return scale_word_at(cache, slot, 0) + (unsigned)column / E2M1_GROUP_WIDTH;
}

// Not for e2m1.
HK_DEVICE int column_offset(const hk_cache_view &cache, int column) {
    return column < cache.code_width ? column
                                     : cache.offset_16bit + 2 * (column - cache.code_width);
}

// The piece that starts at `column`, a multiple of PIECE_WIDTH.
HK_DEVICE piece load_cache_piece(const hk_cache_view &cache, int32_t slot, int column) {
    if (has_e2m1(cache))
        return decode_e2m1_piece(
            load_anywhere<uint32_t>(row_at(cache, slot) + column / 2, cache.is_aligned),
            decode_e4m3_scale(load<uint8_t>(e2m1_scale_at(cache, slot, column))));
    const char *from = row_at(cache, slot) + column_offset(cache, column);
    if (column >= cache.code_width)
        return decode_16bit(cache.dtype_16bit, load_16bit(from, cache.is_aligned));
    const int group = scale_group_of(cache, column);
    return decode_fp8(cache.code_dtype, load_fp8(from, cache.is_aligned),
                      decode_scale(cache, load_scale_word(cache, slot, group), group));
}

// Makes the scales of an fp8 row, and stores them with its codes. Neighbouring lanes hold
// neighbouring pairs of pieces, from `column` on, and they cover the padding of the scales too.
// Every lane of the wave comes here; those with slot -1 store nothing.
HK_DEVICE void store_quantized(const hk_cache_view &cache, const hipkv_scaling &scaling,
                               int32_t slot, int column, const piece (&values)[2]) {
    static_assert(2 * PIECE_WIDTH == 1 << HK_LOG2_MIN_GROUP_WIDTH);
    float amax =
        float_max(largest_finite_magnitude(values[0]), largest_finite_magnitude(values[1]));
    UNROLL
    for (int step = 0; step < HK_LOG2_MAX_GROUP_WIDTH - HK_LOG2_MIN_GROUP_WIDTH; step++)
        if (cache.log2_group_width > HK_LOG2_MIN_GROUP_WIDTH + step)
            amax = float_max(amax, wave_neighbour(amax, 1 << step));
    if (slot < 0)
        return;

    const float scale = make_scale(scaling, amax);
    const bool has_codes = column < cache.code_width;
    const int group = scale_group_of(cache, column);
    if (column == group << cache.log2_group_width && group < cache.num_scales)
        store_scale(cache, slot, group, has_codes ? scale : 0);
    if (!has_codes)
        return;
    piece quotients[2] = {values[0], values[1]};
    divide_by_own_scale(scaling, scale, quotients);
    const bytes8 codes[2] = {encode_fp8(cache.code_dtype, quotients[0]),
                             encode_fp8(cache.code_dtype, quotients[1])};
    store_fp8(row_at(cache, slot) + column_offset(cache, column), cache.is_aligned,
              bits_as<bytes16>(codes));
    if (column < cache.zero_bytes)
        store_fp8(row_at(cache, slot) + cache.offset_16bit + column, cache.is_aligned, bytes16{});
}

// The same for a row of fp8 or of e2m1.
HK_DEVICE void store_any_codes(const hk_cache_view &cache, const hipkv_scaling &scaling,
                               int32_t slot, int column, const piece (&values)[2]) {
    if (!has_e2m1(cache))
        return store_quantized(cache, scaling, slot, column, values);
    if (slot < 0)
        return;
    const e2m1_group group = quantize_e2m1(scaling, values);
    store_elements<uint8_t>(row_at(cache, slot) + column / 2, 1, cache.is_aligned, group.codes);
    store(e2m1_scale_at(cache, slot, column), group.scale);
}

} // namespace hipkv

#endif
