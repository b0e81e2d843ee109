// The norm and RoPE of an indexer key or head. All lanes of a wave take part, each with its piece.
#ifndef HK_KERNELS_SELECT_KEY_TRANSFORMS_H
#define HK_KERNELS_SELECT_KEY_TRANSFORMS_H

#include "device/formats/indexer.h"
#include "device/norm.h"
#include "device/rotate.h"

namespace hipkv {

HK_DEVICE piece normalized(const hk_norm &norm, hipkv_dtype dtype, const piece &own) {
    piece pieces[] = {own};
    const int columns[] = {own_column()};
    normalize<ROW_LANES>(norm, pieces, columns);
    return round_to(dtype, pieces[0]);
}

// Zeros for position -1.
HK_DEVICE piece rotated(const hk_angles &angles, int32_t position, hipkv_dtype dtype,
                        const piece &own) {
    piece pieces[] = {own};
    rotate_across_lanes(angles, load_lane_angles<1>(angles, position, own_column()), own_column(),
                        pieces);
    for_each<PIECE_WIDTH>([&](int i) { pieces[0].at[i] = position < 0 ? 0 : pieces[0].at[i]; });
    return round_to(dtype, pieces[0]);
}

} // namespace hipkv

#endif
