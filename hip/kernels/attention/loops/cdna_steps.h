// The arithmetic of the CDNA loops that multiply in 16 bits. One wave attends to KEY_TILES x 16
// keys for 16 rows, so a weight never leaves the lane that has its score.
//
//   gemm_qk    S^T = K Q^T        Q stays in registers
//   softmax    P = 2^(S - max)
//   gemm_pv    O^T += V^T P^T     O stays in the accumulators
//
// Where each run of 128 columns has a scale, that goes to the run's sums in S, and to its weights.
// Each run's weights then round in their own way, and so have a sum of their own to cancel that. It
// is their product with the scales' reciprocals, which lie in rows 4 x run and 4 x run + 1.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_STEPS_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_STEPS_H

#include "kernels/attention/loops/cdna_pipeline.h"
#include "kernels/attention/loops/cdna_sums.h"

namespace hipkv {

// Without HAS_O, other waves compute gemm_pv.
template <typename Codec, int KEY_TILES, bool HAS_O = true>
struct cdna_steps : cdna_sums<Codec, matrix::transposed_block> {
    using sums = typename cdna_steps::cdna_sums;
    using sums::acc_o, sums::state, sums::sum_of_row, sums::RUNS, sums::RUN_COLUMNS,
        sums::BLOCK_COLUMNS, typename sums::block;
    static constexpr hipkv_dtype DTYPE = Codec::MMA_DTYPE;
    static constexpr int ROWS = 16, KEYS = 16 * KEY_TILES, DEPTH = 32, STEPS = Codec::WIDTH / DEPTH;
    static constexpr int RUN_STEPS = RUN_COLUMNS / DEPTH, RUN_BLOCKS = RUN_COLUMNS / BLOCK_COLUMNS;
    static constexpr bool HAS_SCALES = Codec::HAS_GROUP_SCALES;
    // So many tiles of keys make one operand of gemm_pv.
    static constexpr int JOINED = matrix::HAS_FULL_DEPTH ? KEY_TILES : 1;
    // V is read in blocks, by run, then by its place in the run, then by key.
    static constexpr int BLOCK_READS = KEY_TILES / JOINED, RUN_READS = RUN_BLOCKS * BLOCK_READS;
    static constexpr int RUN_PRODUCTS = RUN_READS * block::TILES, PRODUCTS = RUNS * RUN_PRODUCTS;

    using scores = packet<quad, KEY_TILES>;
    using weights = packet<matrix::half_operand, KEY_TILES>;
    using value_blocks = packet<block, JOINED>;

    using tile_scales = typename Codec::template scales<KEYS>;

    // One tile, on its way through the steps.
    struct tile_state {
        const tile_scales &from;
        tile_masks<KEY_TILES> masks;
        matrix::accumulator sums[HAS_SCALES ? RUNS + 1 : 1][KEY_TILES];
        scores s; // with scales, the runs so far; and then the weights, not yet rounded
        scores scales[RUNS];
        weights reciprocals;
        weights p[HAS_SCALES ? RUNS : 1];
    };

    matrix::right q[STEPS];
    matrix::accumulator run_sums[RUNS] = {};

    // What S and O must be multiplied by.
    static HK_DEVICE float code_scale(const hk_attention_params &params) {
        const hk_cache_view &cache = params.lists[0].cache;
        if constexpr (Codec::STORAGES == HK_STORED_FP8)
            return Codec::scale_of(cache, load_tensor_scale(cache));
        else
            return 1;
    }

    static HK_DEVICE tile_state begin_tile(const run_mask *masks, const tile_scales &scales) {
        return {scales, tile_masks<KEY_TILES>(tile_masks<KEY_TILES>::read(masks)), {}, {}, {}, {},
                {}};
    }

    static HK_DEVICE scores of_own_keys(const float *line) {
        scores own;
        for_each<KEY_TILES>(
            [&](int k) { own.at[k] = load<quad>(line + 16 * k + matrix::row_of(0)); });
        return own;
    }

    static HK_DEVICE void add_run(tile_state &tile, int run, int k) {
        for_each<4>([&](int i) {
            tile.s.at[k].at[i] = fused_multiply_add(
                tile.sums[run][k].at[i], tile.scales[run].at[k].at[i], tile.s.at[k].at[i]);
        });
        keep_in_place(tile.s.at[k]);
    }

    // A run's sums are scaled during the next run, when they are complete.
    HK_DEVICE void multiply_keys(tile_state &tile, int step, int k,
                                 const matrix::left &keys) const {
        const int run = step / RUN_STEPS;
        matrix::multiply_add<DTYPE>(tile.sums[HAS_SCALES ? run : 0][k], keys, q[step]);
        if constexpr (HAS_SCALES) {
            if (step % RUN_STEPS == 1 && run > 0)
                add_run(tile, run - 1, k);
            if (step % RUN_STEPS == 1 && run < RUNS && k == KEY_TILES - 1)
                tile.scales[run] = of_own_keys(tile.from.of_group[run]);
        }
    }

    static HK_DEVICE void read_scales(tile_state &tile, int run) {
        if constexpr (HAS_SCALES)
            tile.scales[run] = of_own_keys(tile.from.of_group[run]);
    }

    static HK_DEVICE void read_reciprocals(tile_state &tile) {
        const int row = matrix::operand_row();
        const uint16_t *line =
            tile.from.reciprocals[row / 4][lesser<int>(row % 4, tile_scales::IS_TINY)];
        for_each<KEY_TILES>([&](int k) {
            tile.reciprocals.at[k] = load<matrix::half_operand>(line + 16 * k + matrix::row_of(0));
        });
    }

    // Two weights times their scales, each within 2^-8 of itself. Raising a weight by so much and
    // cutting its products off is as good as rounding those, and takes one step for all runs.
    static HK_DEVICE uint32_t pack_scaled(const float *pair, const float *scales) {
        constexpr float RAISE = HK_HAS(HK_CONVERTS_BF16) ? 1 : 1 + 0x1p-8F;
        const float first = pair[0] * RAISE * scales[0], second = pair[1] * RAISE * scales[1];
        if constexpr (HK_HAS(HK_CONVERTS_BF16))
            return pack_operands(DTYPE, first, second);
        return pick_bytes<2, 3, 6, 7>(bits_as<uint32_t>(first), bits_as<uint32_t>(second));
    }

    // What the product with the reciprocals leaves out. Padding has such scales too.
    HK_DEVICE void add_keys_of_tiny_scales(const tile_state &tile) {
        uint32_t any = 0;
        for_each<KEY_TILES, 2>([&](int k, int i) { any |= tile.reciprocals.at[k].at[i]; });
        if (__builtin_expect(!wave_any(any && matrix::operand_row() % 4 == tile_scales::IS_TINY),
                             1))
            return;
        for_each<RUNS>([&](int run) {
            const scores scales = of_own_keys(tile.from.of_group[run]);
            float sum = 0;
            for_each<KEY_TILES, 4>([&](int k, int i) {
                const float weight = tile.s.at[k].at[i], exact = weight * scales.at[k].at[i];
                const uint32_t pair = pack_scaled(&tile.s.at[k].at[i & 2], &scales.at[k].at[i & 2]);
                const float kept = unpack_16bit(DTYPE, pair, i % 2) * fast_reciprocal(exact);
                sum +=
                    either(Codec::is_tiny(scales.at[k].at[i]),
                           weight * either(__builtin_fabsf(exact) < __FLT_MIN__, 1.0F, kept), 0.0F);
            });
            run_sums[run].at[0] += sum_of_row(sum);
            // One run at a time needs fewer registers.
            if constexpr (!HAS_O) {
                keep_in_place(run_sums[run].at[0]);
                keep_instruction_order();
            }
        });
    }

    // `run` is that of the lane's row, in the query tile. Calls meanwhile(pair) after each pair of
    // weights. Without HAS_O, it returns what O must be multiplied by.
    template <typename Meanwhile>
    HK_DEVICE float softmax(tile_state &tile, int run, float scale, Meanwhile meanwhile) {
        scores &s = tile.s;
        // With no tail, no later run has scaled the last one.
        if constexpr (HAS_SCALES && STEPS == RUNS * RUN_STEPS)
            for_each<KEY_TILES>([&](int k) { add_run(tile, RUNS - 1, k); });
        read_scales(tile, 0);
        if constexpr (HAS_SCALES)
            read_reciprocals(tile);
        for_each<KEY_TILES, 4>([&](int k, int i) {
            s.at[k].at[i] = (HAS_SCALES ? s.at[k].at[i] + tile.sums[RUNS * HAS_SCALES][k].at[i]
                                        : tile.sums[0][k].at[i]) *
                            scale;
        });
        tile.masks.apply(run, s);
        float owed = 1;
        sums::template follow<HAS_O>(s, [&](float factor) {
            if constexpr (!HAS_O)
                owed = factor;
            // With clang 20, matrix::scale would halve the vector registers of two waves.
            if constexpr (HAS_SCALES && !HAS_O)
                for_each<RUNS, 4>([&](int each, int i) { run_sums[each].at[i] *= factor; });
            else if constexpr (HAS_SCALES)
                for_each<RUNS>([&](int each) { matrix::scale(run_sums[each], factor); });
        });
        for_each<KEY_TILES, 2>([&](int k, int i) {
            float *pair = &s.at[k].at[2 * i];
            if constexpr (HAS_SCALES)
                for_each<2>([&](int half) {
                    state.exact_sum += pair[half] = fast_exp2(pair[half] - state.row_max);
                });
            else
                tile.p[0].at[k].at[i] = add_weights(state, DTYPE, pair[0], pair[1]);
            meanwhile(2 * k + i);
        });
        if constexpr (HAS_SCALES)
            add_keys_of_tiny_scales(tile);
        return owed;
    }

    // One of a run's 2 x KEY_TILES pairs of weights.
    HK_DEVICE void scale_pair(tile_state &tile, int run, int pair) {
        const int k = pair / 2, first = pair % 2 * 2;
        keep_in_place(tile.p[run].at[k].at[pair % 2] =
                          pack_scaled(&tile.s.at[k].at[first], &tile.scales[run].at[k].at[first]));
    }

    // Block number `index` of a run, which starts at first_slab.
    template <typename Tile>
    static HK_DEVICE value_blocks read_values(Tile &from, int first_slab, int index) {
        const int chunk = index / BLOCK_READS * BLOCK_COLUMNS / PIECE_WIDTH;
        value_blocks values;
        for_each<JOINED>([&](int i) {
            values.at[i] = block::read([&](int row, int own) {
                return from.at(first_slab + chunk / SLAB_PIECES, 16 * (index % BLOCK_READS + i),
                               row, chunk % SLAB_PIECES + own);
            });
        });
        return values;
    }

    // JOINED tiles of keys, from the k-th on.
    static HK_DEVICE void multiply_weights(matrix::accumulator &total, const weights &left,
                                           const weights &p, int k) {
        if constexpr (JOINED == 2)
            matrix::multiply_add<DTYPE>(total, matrix::joined(left.at[0], left.at[1]),
                                        matrix::joined(p.at[0], p.at[1]));
        else
            matrix::multiply_add_half<DTYPE>(total, left.at[k], p.at[k]);
    }

    HK_DEVICE void multiply_values(int product, const weights &v, const weights &p) {
        const int read = product % RUN_PRODUCTS / block::TILES;
        multiply_weights(acc_o[product / RUN_PRODUCTS]
                              [read / BLOCK_READS * block::TILES + product % block::TILES],
                         v, p, read % BLOCK_READS);
    }

    // `blocks` is a read_ahead of V. While a product runs, the wave transposes a later one's
    // operand, scales the next run's weights, and calls meanwhile(product).
    template <typename Blocks, typename Meanwhile>
    HK_DEVICE void gemm_pv(tile_state &tile, Blocks &blocks, Meanwhile meanwhile) {
        constexpr int LEAD = block::TILES > 1 ? 2 : 1, PAIRS = 2 * KEY_TILES,
                      PAIR_PRODUCTS = RUN_PRODUCTS / PAIRS;
        auto operands = start_reading<PRODUCTS, LEAD>([&](int product) {
            weights v = {};
            for_each<JOINED>([&](int i) {
                v.at[product / block::TILES % BLOCK_READS + i] =
                    blocks[product / block::TILES].at[i].operand(product % block::TILES);
            });
            if ((product + 1) % block::TILES == 0)
                blocks.replace(product / block::TILES);
            return v;
        });
        if constexpr (HAS_SCALES) {
            read_scales(tile, 1);
            keep_instruction_order();
            for_each<PAIRS>([&](int pair) { scale_pair(tile, 0, pair); });
        }
        spell_out<PRODUCTS>([&](int product) {
            const int run = product / RUN_PRODUCTS, in_run = product % RUN_PRODUCTS;
            keep_instruction_order();
            multiply_values(product, operands[product], tile.p[HAS_SCALES ? run : 0]);
            keep_instruction_order();
            if constexpr (HAS_SCALES) {
                if (run + 2 < RUNS && in_run == RUN_PRODUCTS / 2)
                    read_scales(tile, run + 2);
                if (run + 1 < RUNS && in_run % PAIR_PRODUCTS == 0)
                    scale_pair(tile, run + 1, in_run / PAIR_PRODUCTS);
            }
            operands.replace(product);
            meanwhile(product);
            if constexpr (HAS_SCALES)
                if (constexpr int PART = RUN_PRODUCTS / BLOCK_READS; in_run % PART == PART - 1)
                    multiply_weights(run_sums[run], tile.reciprocals, tile.p[run], in_run / PART);
        });
    }

    // In place of gemm_pv: calls pass(run, weights) for each run that has weights of its own.
    template <typename Pass>
    HK_DEVICE void pass_weights(tile_state &tile, Pass pass) {
        for_each<RUNS - 1>([&](int run) { read_scales(tile, run + 1); });
        keep_instruction_order();
        for_each<HAS_SCALES ? RUNS : 1>([&](int run) {
            if constexpr (HAS_SCALES) {
                for_each<2 * KEY_TILES>([&](int pair) { scale_pair(tile, run, pair); });
                for_each<BLOCK_READS>([&](int k) {
                    multiply_weights(run_sums[run], tile.reciprocals, tile.p[run], k);
                });
            }
            pass(run, tile.p[run]);
        });
    }

    // Returns the softmax of the lane's row, and what each run of O must be multiplied by for that.
    HK_DEVICE hk_softmax finish(float code_scale, float (&factors)[RUNS]) const {
        const float exact_sum = sum_of_row(state.exact_sum);
        for_each<RUNS>([&](int run) {
            factors[run] = either(exact_sum == 0, 0.0F, code_scale);
            if constexpr (HAS_SCALES) {
                const float own = run_sums[run].at[0] + run_sums[run].at[1];
                const float sum = sum_of_row(either(matrix::operand_part() == run, own, 0.0F));
                factors[run] = either(sum == 0, 1.0F, exact_sum * fast_reciprocal(sum));
            }
        });
        return {state.row_max, HAS_SCALES ? exact_sum : sum_of_row(state.row_sum), exact_sum,
                sums::max_score()};
    }
};

} // namespace hipkv

#endif
