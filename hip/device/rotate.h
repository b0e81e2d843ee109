// RoPE, eight pairs at a time. Under either pairing, eight pairs are two pieces.
#ifndef HK_DEVICE_ROTATE_H
#define HK_DEVICE_ROTATE_H

#include "device/convert.h"
#include "device/indices.h"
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

// Or -1 for padding.
HK_DEVICE int32_t position_of(const hk_angles &angles, const hk_rows &rows, int64_t row,
                              bool is_live) {
    return is_live ? checked_index(load_index(angles.positions, row), angles.num_positions, rows,
                                   HIPKV_FAULT_POSITION, row)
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

} // namespace hipkv

#endif
