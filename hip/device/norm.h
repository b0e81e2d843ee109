// RMSNorm and LayerNorm of a row that a group of lanes holds.
#ifndef HK_DEVICE_NORM_H
#define HK_DEVICE_NORM_H

#include "device/convert.h"
#include "device/wave.h"
#include "params/norm.h"

namespace hipkv {

HK_DEVICE piece load_norm_piece(const hk_view &vector, int column, int width) {
    const int count = vector.data ? width - column : 0;
    return decode_unscaled<false>(vector.dtype,
                                  load_raw<false>(place_in_row(vector, 0, 0, column, count)));
}

// Each of LANES lanes has COUNT pieces, with zeros past the row. All lanes of a wave come here.
template <int LANES, int COUNT>
HK_DEVICE void normalize(const hk_norm &norm, piece (&values)[COUNT], const int (&columns)[COUNT]) {
    piece weights[COUNT], biases[COUNT];
    for_each<COUNT>([&](int i) {
        weights[i] = load_norm_piece(norm.weight, columns[i], norm.width);
        biases[i] = load_norm_piece(norm.bias, columns[i], norm.width);
    });
    const auto mean_of = [&](auto term) {
        float sum = 0;
        for_each<COUNT, PIECE_WIDTH>([&](int i, int c) { sum += term(values[i].at[c]); });
        return wave_sum<LANES>(sum) / (float)norm.width;
    };
    if (norm.subtracts_mean) {
        const float mean = mean_of([](float value) { return value; });
        for_each<COUNT, PIECE_WIDTH>(
            [&](int i, int c) { values[i].at[c] -= columns[i] + c < norm.width ? mean : 0; });
    }
    const float factor =
        1 / square_root(mean_of([](float value) { return value * value; }) + norm.epsilon);
    // Adding -0 changes no number, not even the sign of a zero.
    for_each<COUNT, PIECE_WIDTH>([&](int i, int c) {
        values[i].at[c] =
            values[i].at[c] * factor * either(norm.weight.data, weights[i].at[c], 1.0F) +
            either(norm.bias.data, biases[i].at[c], -0.0F);
    });
}

} // namespace hipkv

#endif
