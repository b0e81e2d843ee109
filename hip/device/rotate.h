// RoPE, eight pairs at a time. Under either pairing, eight pairs are two pieces.
#ifndef HK_DEVICE_ROTATE_H
#define HK_DEVICE_ROTATE_H

#include "device/convert.h"
#include "device/indices.h"
#include "device/wave.h"
#include "params/angles.h"

namespace hipkv {

struct column_run {
    int column, count;
};

// Piece `which`, 0 or 1, of the eight pairs from `first_pair` on.
HK_DEVICE column_run paired_piece(bool is_adjacent, int pairs, int first_pair, int which) {
    if (!is_adjacent)
        return {which * pairs + first_pair, pairs - first_pair};
    const int column = 2 * first_pair + which * PIECE_WIDTH;
    return {column, 2 * pairs - column};
}

// Or -1 for padding. A group of tokens, whose size is a power of two, has that of its first.
HK_DEVICE int32_t position_of(const hk_angles &angles, const hk_rows &rows, int64_t row,
                              bool is_live, int32_t group_size = 1) {
    return is_live ? checked_index(load_index(angles.positions, row) & -(int64_t)group_size,
                                   angles.num_positions, rows, HIPKV_FAULT_POSITION, row)
                   : -1;
}

// The cosines (0) or the sines (1) of the eight pairs from `first_pair` on. They are often fp32.
HK_DEVICE raw_piece load_angles(const hk_angles &angles, int32_t position, int first_pair,
                                int which) {
    return load_raw<false>(place_in_row(angles.cos_sin, 1, position * angles.cos_sin.strides[0],
                                        which * angles.pairs + first_pair,
                                        position < 0 ? 0 : angles.pairs - first_pair));
}

HK_DEVICE void rotate_pair(float &x, float &y, float cosine, float sine) {
    const float rotated_x = x * cosine - y * sine;
    y = y * cosine + x * sine;
    x = rotated_x;
}

HK_DEVICE void rotate_pieces(bool is_adjacent, piece (&pieces)[2], const piece &cosines,
                             const piece &sines) {
    if (is_adjacent) {
        UNROLL
        for (int i = 0; i < PIECE_WIDTH; i++)
            rotate_pair(pieces[i / 4].at[i % 4 * 2], pieces[i / 4].at[i % 4 * 2 + 1], cosines.at[i],
                        sines.at[i]);
    } else {
        UNROLL
        for (int i = 0; i < PIECE_WIDTH; i++)
            rotate_pair(pieces[0].at[i], pieces[1].at[i], cosines.at[i], sines.at[i]);
    }
}

// From here on, neighbouring lanes hold a whole row, each COUNT pieces from its `column` on. Those
// turn all or not at all, and under HIPKV_PAIRING_HALVES lie in one half.
template <int COUNT>
struct lane_angles {
    raw_piece cosines[COUNT], sines[COUNT];
};

HK_DEVICE bool is_turned(const hk_angles &angles, int column) {
    return (uint32_t)(column - angles.first_column) < 2 * (uint32_t)angles.pairs;
}

// For a piece of adjacent pairs that turn. It becomes zeros where the position is padding.
HK_DEVICE void undo_rotation(const hk_angles &angles, const hk_rows &rows, int32_t row, int column,
                             piece &values) {
    const int32_t position = position_of(angles, rows, row, row < live_rows(rows));
    const auto load_decoded = [&](int which) {
        return decode_unscaled<false>(
            angles.cos_sin.dtype,
            load_angles(angles, position, (column - angles.first_column) / 2, which));
    };
    const piece cosines = load_decoded(0), sines = load_decoded(1);
    for_each<PIECE_WIDTH / 2>([&](int i) {
        rotate_pair(values.at[2 * i], values.at[2 * i + 1], cosines.at[i], -sines.at[i]);
    });
    for_each<PIECE_WIDTH>([&](int i) { values.at[i] = either(position < 0, 0.0F, values.at[i]); });
}

// Loading is apart from turning, so that a norm can hide it.
template <int COUNT>
HK_DEVICE lane_angles<COUNT> load_lane_angles(const hk_angles &angles, int32_t position,
                                              int column) {
    static_assert(COUNT <= 2);
    lane_angles<COUNT> loaded = {};
    if (position < 0 || !is_turned(angles, column))
        return loaded;
    for_each<COUNT>([&](int i) {
        const int offset = column - angles.first_column + i * PIECE_WIDTH;
        const int pair = either(angles.is_adjacent, offset / 2,
                                offset - (offset < angles.pairs ? 0 : angles.pairs));
        const auto piece_around = [&](int index) {
            return load_raw<false>(place_in_row(angles.cos_sin, 1,
                                                position * angles.cos_sin.strides[0],
                                                index & -PIECE_WIDTH, PIECE_WIDTH));
        };
        const bool shares_first = i > 0 && angles.is_adjacent;
        loaded.cosines[i] = shares_first ? loaded.cosines[0] : piece_around(pair);
        loaded.sines[i] = shares_first ? loaded.sines[0] : piece_around(angles.pairs + pair);
    });
    return loaded;
}

// All lanes of a wave come here.
template <int COUNT>
HK_DEVICE void rotate_across_lanes(const hk_angles &angles, const lane_angles<COUNT> &loaded,
                                   int column, piece (&values)[COUNT]) {
    const bool turns = is_turned(angles, column);
    const int offset = column - angles.first_column;
    const int distance = turns ? angles.pairs / (COUNT * PIECE_WIDTH) : 0;
    const bool is_first_half = offset < angles.pairs;
    for_each<COUNT>([&](int i) {
        const piece cosines = decode_unscaled<false>(angles.cos_sin.dtype, loaded.cosines[i]);
        const piece sines = decode_unscaled<false>(angles.cos_sin.dtype, loaded.sines[i]);
        piece turned = values[i];
        if (angles.is_adjacent) {
            const bool is_later = COUNT == 2 ? i : offset & PIECE_WIDTH;
            for_each<PIECE_WIDTH / 2>([&](int pair) {
                rotate_pair(turned.at[2 * pair], turned.at[2 * pair + 1],
                            either(is_later, cosines.at[pair + 4], cosines.at[pair]),
                            either(is_later, sines.at[pair + 4], sines.at[pair]));
            });
        } else {
            for_each<PIECE_WIDTH>([&](int c) {
                float other = wave_shuffle(turned.at[c],
                                           lane_index() + (is_first_half ? distance : -distance));
                rotate_pair(turned.at[c], other, cosines.at[c],
                            is_first_half ? sines.at[c] : -sines.at[c]);
            });
        }
        for_each<PIECE_WIDTH>(
            [&](int c) { values[i].at[c] = either(turns, turned.at[c], values[i].at[c]); });
    });
}

} // namespace hipkv

#endif
