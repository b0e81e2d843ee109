// Locating, making and storing the indexer's fp8 rows.
#ifndef HK_DEVICE_FORMATS_INDEXER_H
#define HK_DEVICE_FORMATS_INDEXER_H

#include <hipkv/indexer.h>

#include "device/convert.h"
#include "device/indices.h"
#include "device/wave.h"
#include "params/select/indexer.h"

namespace hipkv {

// In every format, a key is moved in chunks.
constexpr int KEY_CHUNK = HK_SHUFFLED_CHUNK_BYTES, SHUFFLED_ROWS = HK_SHUFFLED_ROWS;

HK_DEVICE char *key_at(const hk_key_view &keys, int32_t slot) {
    const int in_tile = keys.tile_rows ? slot & (SHUFFLED_ROWS - 1) : 0;
    return keys.data +
           (hipkv_row_offset(keys.rows, slot) - in_tile * (HIPKV_INDEXER_DIM - KEY_CHUNK));
}

HK_DEVICE int64_t key_chunk_stride(const hk_key_view &keys) {
    return KEY_CHUNK * (keys.tile_rows ? SHUFFLED_ROWS : keys.element_stride);
}

HK_DEVICE char *key_scale_at(const hk_key_view &keys, int32_t slot) {
    return keys.scales + hipkv_row_offset(keys.scale_rows, slot);
}

// From here on, a group of lanes has a row, and each lane a piece of it. All lanes of a wave must
// rotate and quantise together, whether or not they have a row. Those past a narrow one hold zeros.
constexpr int ROW_LANES = HIPKV_INDEXER_DIM / PIECE_WIDTH;

template <int THREADS>
HK_DEVICE int64_t row_of_lanes(int64_t block) {
    return block * (THREADS / ROW_LANES) + thread_index() / ROW_LANES;
}

HK_DEVICE int own_column() {
    return thread_index() % ROW_LANES * PIECE_WIDTH;
}

// In the row at [i] of a matrix, or at [i, j] of a tensor of three dimensions.
HK_DEVICE piece_place own_piece(const hk_view &view, int64_t i) {
    return place_in_row(view, 1, i * view.strides[0], own_column(), PIECE_WIDTH);
}

HK_DEVICE piece_place own_piece(const hk_view &view, int64_t i, int64_t j) {
    return place_in_row(view, 2, i * view.strides[0] + j * view.strides[1], own_column(),
                        PIECE_WIDTH);
}

HK_DEVICE piece load_unscaled(const piece_place &from) {
    return decode_unscaled<false>(from.dtype, load_raw<false>(from));
}

HK_DEVICE piece round_to(hipkv_dtype dtype, const piece &values) {
    return decode_unscaled<false>(dtype, encode_unscaled<false>(dtype, values));
}

HK_DEVICE piece hadamard(hipkv_dtype dtype, piece values, int width = HIPKV_INDEXER_DIM) {
    constexpr float OF_128 = 0.08838834764831845F; // 128^-0.5
    const float normaliser = either(width == 64, 0.125F, either(width == 32, 2 * OF_128, OF_128));
    UNROLL
    for (int distance = 1; distance < HIPKV_INDEXER_DIM; distance *= 2) {
        if (distance >= 32 && distance >= width)
            break;
        const piece before = values;
        UNROLL
        for (int i = 0; i < PIECE_WIDTH; i++) {
            const float other =
                distance < PIECE_WIDTH
                    ? before.at[i ^ distance % PIECE_WIDTH]
                    : wave_shuffle(before.at[i], lane_index() ^ distance / PIECE_WIDTH);
            values.at[i] = other + ((own_column() | i) & distance ? -before.at[i] : before.at[i]);
        }
    }
    for_each<PIECE_WIDTH>([&](int i) { values.at[i] *= normaliser; });
    return round_to(dtype, values);
}

struct quantized_piece {
    bytes8 codes;
    float scale;
};

HK_DEVICE quantized_piece quantize_row(hipkv_dtype dtype, const hipkv_scaling &scaling,
                                       const piece &values) {
    const float scale = make_scale(scaling, wave_max<ROW_LANES>(largest_finite_magnitude(values)));
    piece quotients[1] = {values};
    divide_by_own_scale(scaling, scale, quotients);
    return {encode_fp8(dtype, quotients[0]), scale};
}

HK_DEVICE char *own_codes(const hk_key_view &cache, int32_t slot) {
    return key_at(cache, slot) + own_column() / KEY_CHUNK * key_chunk_stride(cache) +
           own_column() % KEY_CHUNK;
}

// Stores nothing for slot -1.
HK_DEVICE void store_key(const hk_key_view &cache, const hipkv_scaling &scaling, int32_t slot,
                         const piece &values) {
    const quantized_piece key = quantize_row(cache.dtype, scaling, values);
    if (slot < 0)
        return;
    store_fp8(own_codes(cache, slot), cache.is_aligned, key.codes);
    if (own_column() == 0)
        store_fp32_scale(key_scale_at(cache, slot), cache.is_aligned, key.scale);
}

} // namespace hipkv

#endif
