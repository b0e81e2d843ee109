// The softmax of Hopper's fp8 loop, in the registers of the score warpgroup. A row's keys are
// spread over all four warps, so they must meet whenever its row_max moves. That is rare, and
// otherwise they only vote. Each thread keeps sums of its own until the split ends.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_SOFTMAX_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_SOFTMAX_H

#include "kernels/attention/loops/hopper_fp8_scores.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_softmax {
    using codec = typename Config::codec;
    using barrier = typename Config::score_barrier;
    using accumulator = hopper::accumulator<Config::ROWS>;
    using row_pair = packet<float, 2>;
    static constexpr int ROWS = Config::ROWS, RUNS = ROWS / RUN_ROWS, GROUP = Config::GROUP;
    static constexpr bool HAS_FACTORS = !HAS_FP8_PRODUCTS<codec>;
    // When the warps meet, so many lanes have a row.
    static constexpr int ROW_LANES = GROUP / ROWS;

    typename Config::shared_storage &smem;
    const bool wants_max_score;
    hk_softmax state = empty_softmax(); // of own_row, less its sums
    row_pair sums[RUNS] = {};
    bool had_keys = false;

    static HK_DEVICE unsigned thread() { return (unsigned)thread_index() % GROUP; }
    static HK_DEVICE int own_row() { return thread() / ROW_LANES; }
    static HK_DEVICE bool leads_row() { return thread() % ROW_LANES == 0; }

    HK_DEVICE void publish_row_max() const {
        if (leads_row())
            smem.row_pairs[own_row() / 2].row_max.at[own_row() % 2] = state.row_max;
    }

    HK_DEVICE auto row_pair_of(int run) const {
        return load<typename Config::row_pair_state>(&smem.row_pairs[4 * run + thread() % 4]);
    }

    // Joins value_of(run, row of the pair) over all threads that have own_row. `scratch` is as
    // large as P, and is in use until the next barrier.
    template <typename ValueOf, typename Join>
    static HK_DEVICE float over_keys(void *scratch, ValueOf value_of, Join join) {
        auto *runs = static_cast<row_pair(*)[GROUP]>(scratch);
        for_each<RUNS>([&](int run) {
            store(&runs[run][thread()], row_pair{{value_of(run, 0), value_of(run, 1)}});
        });
        barrier::sync();
        const float *own = runs[own_row() / RUN_ROWS][0].at + own_row() % RUN_ROWS +
                           thread() % ROW_LANES * RUN_ROWS;
        float total = own[0];
        for_each<WAVE_SIZE / ROW_LANES - 1>(
            [&](int i) { total = join(total, own[(i + 1) * ROW_LANES * RUN_ROWS]); });
        return wave_reduce<ROW_LANES>(total, join);
    }

    HK_DEVICE float tile_max(int stage, const accumulator &s) const {
        return over_keys(
            &smem.p[stage],
            [&](int run, int row) {
                return float_max(s.at[4 * run + row], s.at[4 * run + 2 + row]);
            },
            [](float a, float b) { return float_max(a, b); });
    }

    HK_DEVICE void move_row_maxima(int stage, const accumulator &s) {
        const float factor = update_row_max(state, HIPKV_FP16, tile_max(stage, s));
        publish_row_max();
        if (leads_row())
            smem.rescale[stage][own_row()] = factor;
        barrier::sync();
        if (had_keys)
            for_each<RUNS>([&](int run) {
                const auto factors =
                    load<row_pair>(&smem.rescale[stage][hopper::column_of(4 * run)]);
                for_each<2>([&](int row) { sums[run].at[row] *= factors.at[row]; });
            });
    }

    HK_DEVICE void scale_and_mask(accumulator &s, const key_facts (&keys)[2]) const {
        for_each<RUNS>([&](int run) {
            const row_pair scale = row_pair_of(run).scale;
            for_each<4>([&](int i) { s.at[4 * run + i] *= scale.at[i % 2]; });
        });
        if (__builtin_expect(wave_any((keys[0].mask & keys[1].mask) != ALL_RUNS), 0))
            for_each<ROWS / 2>([&](int i) {
                s.at[i] = keys[i / 2 % 2].mask >> i / 4 & 1 ? s.at[i] : -FLOAT_INFINITY;
            });
    }

    HK_DEVICE accumulator less_row_maxima(const accumulator &s) const {
        accumulator excess;
        for_each<RUNS>([&](int run) {
            const row_pair row_max = row_pair_of(run).row_max;
            for_each<4>(
                [&](int i) { excess.at[4 * run + i] = s.at[4 * run + i] - row_max.at[i % 2]; });
        });
        return excess;
    }

    HK_DEVICE void store_weights(int stage, const accumulator &excess, const key_facts (&keys)[2]) {
        const int lane = lane_index();
        for_each<RUNS / 2>([&](int two_runs) {
            bytes16 p;
            for_each<4>([&](int word) {
                const int run = 2 * two_runs + word / 2;
                const key_facts &key = keys[word % 2];
                row_pair weights;
                for_each<2>([&](int row) {
                    const float weight = fast_exp2(excess.at[8 * two_runs + 2 * word + row]);
                    sums[run].at[row] =
                        fused_multiply_add(weight, key.reciprocal, sums[run].at[row]);
                    weights.at[row] = weight * key.mantissa;
                });
                p.at[word] = pack_operands(HIPKV_FP16, weights.at[0], weights.at[1]);
            });
            hopper::stmatrix_trans(smem.p[stage].at(0, 16 * two_runs, lane / 16 * 8 + lane % 8,
                                                    thread() / WAVE_SIZE * 2 + lane / 8 % 2),
                                   p);
        });
    }

    // Turns S into P, and returns what the values must do.
    HK_DEVICE tile_task weigh(int stage, accumulator &s, const key_facts (&keys)[2]) {
        scale_and_mask(s, keys);
        if (__builtin_expect(wants_max_score, 0))
            state.max_score = float_max(state.max_score, tile_max(stage, s));
        if constexpr (HAS_FACTORS)
            for_each<ROWS / 2>([&](int i) { s.at[i] += keys[i / 2 % 2].log2_factor; });
        accumulator excess = less_row_maxima(s);
        float most[2] = {excess.at[0], excess.at[1]};
        for_each<ROWS / 2 - 2>(
            [&](int i) { most[i % 2] = float_max(most[i % 2], excess.at[i + 2]); });
        tile_task task = ADD_VALUES;
        if (__builtin_expect(barrier::any(outgrows(HIPKV_FP16, float_max(most[0], most[1]))), 0)) {
            move_row_maxima(stage, s);
            excess = less_row_maxima(s);
            task = had_keys ? RESCALE_AND_ADD_VALUES : task;
        }
        had_keys = true;
        store_weights(stage, excess, keys);
        hopper::fence_proxy_async();
        return task;
    }

    // Of own_row. Q is no longer needed.
    HK_DEVICE hk_softmax finish() {
        state.row_sum = state.exact_sum = over_keys(
            &smem.loop.q, [&](int run, int row) { return sums[run].at[row]; },
            [](float a, float b) { return a + b; });
        return state;
    }
};

} // namespace hipkv

#endif
