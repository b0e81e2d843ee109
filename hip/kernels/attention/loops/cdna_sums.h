// What a wave of a CDNA loop carries from tile to tile: O and the online softmax of 16 rows. A lane
// has one row, and four keys of each 16. The four lanes of a row meet only when its row_max moves.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_SUMS_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_SUMS_H

#include "kernels/attention/codecs/codec.h"
#include "kernels/attention/epilogue.h"
#include "target/amd/half_matrix.h"

namespace hipkv {

// Those of a lane's keys, in a tile of KEY_TILES x 16.
template <int KEY_TILES>
struct tile_masks {
    using lane_words = packet<uint32_t, KEY_TILES>;
    lane_words words;
    bool is_masked, is_padding; // of the whole tile

    static HK_DEVICE lane_words read(const run_mask *masks) {
        lane_words own;
        for_each<KEY_TILES>(
            [&](int k) { own.at[k] = load<uint32_t>(masks + 16 * k + matrix::row_of(0)); });
        return own;
    }

    HK_DEVICE explicit tile_masks(const lane_words &own) : words(own) {
        uint32_t all = UINT32_MAX, any = 0;
        for (const uint32_t word : words.at) {
            all &= word;
            any |= word;
        }
        is_masked = wave_any(all != UINT32_MAX);
        is_padding = !wave_any(any);
    }

    // `run` is that of the lane's row, in the query tile.
    HK_DEVICE void apply(int run, packet<quad, KEY_TILES> &s) const {
        if (__builtin_expect(is_masked, 0))
            for_each<KEY_TILES, 4>([&](int k, int i) {
                s.at[k].at[i] =
                    either<float>(words.at[k] >> (run + 8 * i) & 1, s.at[k].at[i], -FLOAT_INFINITY);
            });
    }
};

// Block is the way in which V is transposed, which decides the order of O's columns.
template <typename Codec, typename Block>
struct cdna_sums {
    using codec = Codec;
    using block = Block;
    static constexpr int BLOCK_COLUMNS = 16 * block::TILES;
    static constexpr int RUN_COLUMNS = BLOCK_COLUMNS > 128 ? BLOCK_COLUMNS : 128,
                         RUN_TILES = RUN_COLUMNS / 16, RUNS = Codec::VALUE_WIDTH / RUN_COLUMNS;

    matrix::accumulator acc_o[RUNS][RUN_TILES] = {};
    hk_softmax state = empty_softmax();

    // Takes in a tile's scores. If row_max moves, it calls rescale(factor) for the caller's sums.
    template <bool HAS_O = true, int KEY_TILES, typename Rescale>
    HK_DEVICE void follow(const packet<quad, KEY_TILES> &s, Rescale rescale) {
        for_each<KEY_TILES, 4>(
            [&](int k, int i) { state.max_score = float_max(state.max_score, s.at[k].at[i]); });
        if (__builtin_expect(!wave_any(outgrows(state, Codec::MMA_DTYPE, state.max_score)), 1))
            return;
        const float factor = update_row_max(state, Codec::MMA_DTYPE, max_score());
        rescale(factor);
        if constexpr (HAS_O)
            for_each<RUNS, RUN_TILES>(
                [&](int run, int tile) { matrix::scale(acc_o[run][tile], factor); });
    }

    HK_DEVICE float max_score() const {
        return matrix::over_parts(state.max_score,
                                  [](float a, float b) { return float_max(a, b); });
    }

    static HK_DEVICE float sum_of_row(float own) {
        return matrix::over_parts(own, [](float a, float b) { return a + b; });
    }

    // Calls body(column, quad) for the lane's part of a run of O.
    template <typename Body>
    HK_DEVICE void for_each_quad(int run, Body body) const {
        for_each<RUN_TILES>([&](int each) {
            // Neighbouring columns are those of one accumulator, or of four.
            const int tile = block::TILES > 1 ? each % (RUN_TILES / 4) * 4 : each,
                      first = block::TILES > 1 ? each / (RUN_TILES / 4) : 0;
            quad four;
            for_each<4>([&](int i) {
                four.at[i] =
                    block::TILES > 1 ? acc_o[run][tile + i].at[first] : acc_o[run][tile].at[i];
            });
            body(run * RUN_COLUMNS + tile / block::TILES * BLOCK_COLUMNS +
                     block::column_of(tile % block::TILES, matrix::row_of(first)),
                 four);
        });
    }
};

} // namespace hipkv

#endif
