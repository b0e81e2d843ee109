// RMSNorm and LayerNorm of a row that a group of lanes holds.
#ifndef HK_DEVICE_NORM_H
#define HK_DEVICE_NORM_H

#include "device/convert.h"
#include "device/wave.h"
#include "params/norm.h"

namespace hipkv {

// Each of LANES lanes has COUNT pieces, with zeros past the row. Loading is apart from its use, so
// that other work can hide it.
template <int COUNT>
struct lane_norm {
    piece weights[COUNT], biases[COUNT];
};

template <int COUNT>
HK_DEVICE lane_norm<COUNT> load_lane_norm(const hk_norm &norm, const int (&columns)[COUNT]) {
    const auto load_piece = [&](const hk_view &vector, int column) {
        return load_raw<false>(
            place_in_row(vector, 0, 0, column, vector.dtype ? norm.width - column : 0));
    };
    raw_piece weights[COUNT], biases[COUNT];
    for_each<COUNT>([&](int i) {
        weights[i] = load_piece(norm.weight, columns[i]);
        biases[i] = load_piece(norm.bias, columns[i]);
    });
    lane_norm<COUNT> loaded;
    for_each<COUNT>([&](int i) {
        loaded.weights[i] = decode_unscaled<false>(norm.weight.dtype, weights[i]);
        loaded.biases[i] = decode_unscaled<false>(norm.bias.dtype, biases[i]);
    });
    return loaded;
}

// All lanes of a wave come here.
template <int LANES, int COUNT>
HK_DEVICE void normalize(const hk_norm &norm, const lane_norm<COUNT> &loaded,
                         piece (&values)[COUNT], const int (&columns)[COUNT]) {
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
            values[i].at[c] * factor * either(norm.weight.dtype, loaded.weights[i].at[c], 1.0F) +
            either(norm.bias.dtype, loaded.biases[i].at[c], -0.0F);
    });
}

template <int LANES, int COUNT>
HK_DEVICE void normalize(const hk_norm &norm, piece (&values)[COUNT], const int (&columns)[COUNT]) {
    normalize<LANES>(norm, load_lane_norm(norm, columns), values, columns);
}

} // namespace hipkv

#endif
