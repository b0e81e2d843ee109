// Undoing RoPE on a split's result, while that is staged in shared memory. A rotation is linear, so
// partial results turn too, and whatever joins them need not know.
#ifndef HK_KERNELS_ATTENTION_INVERSE_ROPE_H
#define HK_KERNELS_ATTENTION_INVERSE_ROPE_H

#include "device/rotate.h"
#include "kernels/attention/query_tile.h"

namespace hipkv {

// Or -1 for padding.
HK_DEVICE int32_t position_of_row(const hk_attention_params &params, const kv_split &split,
                                  int tile_row) {
    const int32_t token = query_row_of(params, split, tile_row).token;
    return position_of(params.angles, params.rows, token, token < live_rows(params.rows));
}

// A wave turns a run, whose rows have one token. `rows` has their last WIDTH columns.
template <int WIDTH, int STRIDE>
HK_DEVICE void undo_rotation_of_run(const hk_angles &angles, int32_t position,
                                    float (*rows)[STRIDE]) {
    static_assert(WIDTH >= HIPKV_MAX_INVERSE_ROPE_DIM);
    NO_UNROLL
    for (int pair = lane_index(); pair < angles.pairs; pair += WAVE_SIZE) {
        float cosine = 0, sine = 0;
        if (position >= 0) {
            const hk_view &table = angles.cos_sin;
            cosine = load_unscaled(table.dtype, element_at(table, position, pair));
            sine = load_unscaled(table.dtype, element_at(table, position, angles.pairs + pair));
        }
        // AMD's library has this in hundreds of kernels, so there it stays short.
        [[maybe_unused]] constexpr int UNROLLED = TARGET & HK_NVIDIA ? RUN_ROWS : 1;
        UNROLL_BY(UNROLLED)
        for (int row = 0; row < RUN_ROWS; row++) {
            float *at = &rows[row][WIDTH - 2 * (angles.pairs - pair)];
            auto two = load<packet<float, 2>>(at);
            rotate_pair(two.at[0], two.at[1], cosine, -sine);
            store(at, position < 0 ? packet<float, 2>{} : two);
        }
    }
}

} // namespace hipkv

#endif
