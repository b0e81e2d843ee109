// RoPE, eight pairs at a time. Under either pairing, eight pairs are two pieces.
#ifndef HK_DEVICE_ROTATE_H
#define HK_DEVICE_ROTATE_H

#include "device/numbers.h"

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
