// The arithmetic of the CDNA loop for fp8 products: that of cdna_steps.h, with no code decoded.
// Each step comes in small turns, which the loop fits between the products of another.
//
// One fp8 number has too few bits for a weight, and e4m3 too little range for faint keys. So a
// weight is the sum of two e5m2 terms, which errs by at most 2^-7 down to 2^-22 of the heaviest.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_FP8_STEPS_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_FP8_STEPS_H

#include "kernels/attention/loops/cdna_pipeline.h"
#include "kernels/attention/loops/cdna_sums.h"
#include "target/amd/fp8_matrix.h"

namespace hipkv {

template <typename Codec>
struct cdna_fp8_steps : cdna_sums<Codec, matrix::transposed_codes> {
    using sums = typename cdna_fp8_steps::cdna_sums;
    using sums::acc_o, sums::state, sums::RUNS, sums::RUN_TILES, typename sums::block;
    static constexpr int KEYS = matrix::MIXED_DEPTH, KEY_TILES = KEYS / 16;
    static constexpr bool IS_DEEP = KEYS == 128;
    // A step of gemm_qk has two slabs of 64 codes, but the last may have one.
    static constexpr int SLABS = Codec::WIDTH / 64, STEPS = (SLABS + 1) / 2;
    static constexpr int PRODUCTS = RUNS * RUN_TILES; // of each term in gemm_pv
    static constexpr int QK_TURNS = 2 * SLABS * KEY_TILES, WEIGH_TURNS = 9;
    // So many turns of read_values and of transpose_values must come before gemm_pv.
    static constexpr int FIRST_READS = IS_DEEP ? 16 : 8, FIRST_TRANSPOSES = 4;

    using slab_pair = packet<matrix::left, 2>;
    using masks_type = tile_masks<KEY_TILES>;

    slab_pair q[STEPS];
    typename masks_type::lane_words masks; // of the tile that gemm_qk saw last
    bool was_padding;                      // of the one that begin_softmax saw last

    static HK_DEVICE float code_scale(const hk_attention_params &params) {
        return load_tensor_scale(params.lists[0].cache);
    }

    // at(slab, row, chunk) is as for matrix::load_left.
    template <typename At>
    static HK_DEVICE slab_pair read_step(int step, At at) {
        slab_pair pair = {};
        for_each<2>([&](int i) {
            if (const int slab = 2 * step + i; slab < SLABS)
                pair.at[i] =
                    matrix::load_left([&](int row, int chunk) { return at(slab, row, chunk); });
        });
        return pair;
    }

    template <typename Tile>
    static HK_DEVICE auto read_keys(Tile &k) {
        return start_reading<STEPS * KEY_TILES, IS_DEEP ? 4 : 3>([&k](int i) {
            return read_step(i / KEY_TILES, [&](int slab, int own, int chunk) {
                return k.at(i % KEY_TILES * 16, own, slab, chunk);
            });
        });
    }

    // Calls meanwhile(turn) after each product of depth 32.
    template <typename Tile, typename Keys, typename Meanwhile>
    HK_DEVICE void gemm_qk(Tile &k, Keys &&keys, Meanwhile meanwhile) {
        s = {};
        spell_out<STEPS * KEY_TILES>([&](int i) {
            const int step = i / KEY_TILES, parts = 2 * lesser(SLABS - 2 * step, 2);
            const int first_turn = 4 * step * KEY_TILES + i % KEY_TILES * parts;
            quad &total = s.at[i % KEY_TILES];
            keep_instruction_order();
            if (IS_DEEP && parts == 4)
                matrix::multiply_add_pair<NATIVE_FP8>(total, keys[i], q[step]);
            else
                for_each<4>([&](int part) {
                    if (part >= parts)
                        return;
                    matrix::multiply_add_codes(total,
                                               matrix::half_of(keys[i].at[part / 2], part % 2),
                                               matrix::half_of(q[step].at[part / 2], part % 2));
                    keep_instruction_order();
                    meanwhile(first_turn + part);
                    keep_instruction_order();
                });
            keys.replace(i);
            if (i == (STEPS - 1) * KEY_TILES)
                masks = masks_type::read(k.masks);
        });
    }

    // `run` is that of the lane's row, in the query tile.
    HK_DEVICE void begin_softmax(int run, float scale) {
        const masks_type whole(masks);
        was_padding = whole.is_padding;
        for_each<KEY_TILES, 4>([&](int k, int i) { p.at[k].at[i] = s.at[k].at[i] * scale; });
        whole.apply(run, p);
        sums::follow(p, [](float) {});
    }

    // Turns the k-th four of a lane's scores into weights.
    HK_DEVICE void weigh(int k, int turn) {
        quad &exact = p.at[k], &rest = rests.at[k];
        if (turn < 4)
            keep_in_turn(exact.at[turn] = fast_exp2(exact.at[turn] - state.row_max));
        else if (turn == 4)
            keep_in_turn(high.at[k] = matrix::encode_e5m2(exact));
        else if (turn == 5)
            rest = matrix::decode_e5m2(high.at[k]);
        else if (turn < 8)
            for (int i = turn % 2 * 2; i < turn % 2 * 2 + 2; i++)
                keep_in_turn(rest.at[i] = exact.at[i] - rest.at[i]);
        else
            keep_in_place(low.at[k] = matrix::encode_e5m2(rest));
    }

    template <typename Tile>
    HK_DEVICE void read_values(Tile &k, int turn) {
        const int first = turn / block::READS * block::TILES;
        if (first < PRODUCTS)
            blocks[turn / block::READS].read(
                turn % block::READS, [&](int first_key, unsigned key, unsigned chunk) {
                    return k.at(first_key, key, first / 4, first % 4 + chunk);
                });
    }

    // A turn makes half of an operand.
    HK_DEVICE void transpose_values(int turn) {
        const int i = turn / 2, first = turn % 2 * KEY_TILES / 2;
        if (i >= PRODUCTS)
            return;
        const auto whole = blocks[i / block::TILES].operand(i % block::TILES);
        for_each<KEY_TILES / 2>(
            [&](int k) { keep_in_turn(values[i].at[first + k] = whole.at[first + k]); });
    }

    // A low term follows the next product's high term, so that it need not wait for its own. Calls
    // meanwhile(0) to meanwhile(PRODUCTS - 1), where transposing leaves the most time.
    template <typename Tile, typename Meanwhile>
    HK_DEVICE void gemm_pv(Tile &k, Meanwhile meanwhile) {
        constexpr int READS = IS_DEEP ? block::READS : 1;
        const auto multiply = [&](int i, const matrix::mixed_operand &term) {
            keep_instruction_order();
            matrix::multiply_add_mixed(acc_o[i / RUN_TILES][i % RUN_TILES], values[i], term);
            keep_instruction_order();
        };
        const auto spare_turn = [&](int turn) {
            for_each<READS>([&](int i) { read_values(k, FIRST_READS + READS * turn + i); });
            spread<4 * KEY_TILES>(turn, PRODUCTS, [&](int key) {
                keep_in_place(state.exact_sum += p.at[key / 4].at[key % 4]);
            });
            meanwhile(turn);
        };
        spell_out<PRODUCTS>([&](int i) {
            multiply(i, high);
            transpose_values(FIRST_TRANSPOSES + 2 * i);
            if (!IS_DEEP && i % 2)
                spare_turn(i - 1);
            if (i > 0)
                multiply(i - 1, low);
            transpose_values(FIRST_TRANSPOSES + 2 * i + 1);
            if (IS_DEEP || i % 2)
                spare_turn(i);
        });
        multiply(PRODUCTS - 1, low);
    }

    // As cdna_steps::finish.
    HK_DEVICE hk_softmax finish(float code_scale, float (&factors)[RUNS]) const {
        const float sum = sums::sum_of_row(state.exact_sum);
        for (float &factor : factors)
            factor = either(sum == 0, 0.0F, code_scale);
        return {state.row_max, sum, sum, sums::max_score()};
    }

  private:
    packet<quad, KEY_TILES> s, p, rests;
    matrix::mixed_operand high, low, values[PRODUCTS];
    block blocks[PRODUCTS / block::TILES];

    // Beside deep products, no vector work is spread that finely.
    template <typename Word>
    static HK_DEVICE void keep_in_turn(Word &word) {
        if (!IS_DEEP)
            keep_in_place(word);
    }
};

} // namespace hipkv

#endif
