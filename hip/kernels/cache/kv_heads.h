// One head of a row of keys or values in a tensor, which a group of lanes shares.
#ifndef HK_KERNELS_CACHE_KV_HEADS_H
#define HK_KERNELS_CACHE_KV_HEADS_H

#include "device/wave.h"
#include "kernels/cache/kv_layout.h"
#include "params/cache/kv_move.h"

namespace hipkv {

using kv_params = hk_kv_move_params;

struct head_lane {
    int32_t row, head;
    int first_column, step;
};

HK_DEVICE piece_place place_in_tensor(const hk_kv_half &half, const head_lane &lane, int column,
                                      bool is_wanted) {
    const hk_view &tensor = half.tensor;
    return place_in_row(tensor, 2, lane.row * tensor.strides[0] + lane.head * tensor.strides[1],
                        column, is_wanted ? half.cache.width - column : 0);
}

// Every lane of the wave comes here.
template <bool IS_FAST_PATH, bool IS_ONE_ROUND = IS_FAST_PATH>
HK_DEVICE float make_head_scale(const kv_params &p, const hk_kv_half &half, const head_lane &lane,
                                bool is_live) {
    float amax = 0;
    NO_UNROLL
    for (int column = lane.first_column; column < half.cache.width; column += lane.step) {
        const raw_piece raw = load_raw<IS_FAST_PATH>(place_in_tensor(half, lane, column, is_live));
        amax = float_max(
            amax, largest_finite_magnitude(decode_unscaled<IS_FAST_PATH>(half.tensor.dtype, raw)));
        if (IS_ONE_ROUND)
            break;
    }

    NO_UNROLL
    for (int distance = 1; distance < 1 << p.log2_lanes; distance *= 2)
        amax = float_max(amax, wave_shuffle(amax, lane_index() ^ distance));
    return make_scale(p.scaling, amax);
}

} // namespace hipkv

#endif
