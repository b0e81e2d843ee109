// The score warpgroup of Hopper's fp8 loop: S^T = K Q^T, and the softmax. A thread has two of a
// tile's keys, and two heads of each run.
//
// Codes are exact in fp16, so a key's scales are applied to the sums of their groups. For the
// values, a key has a factor, a power of two that brings its largest element to the top of fp16's
// range. Its weight includes that factor, as in codecs/fp8_scaled.h.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_SCORES_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_SCORES_H

#include "kernels/attention/bf16_as_fp16.h"
#include "kernels/attention/epilogue.h"
#include "kernels/attention/loops/hopper_fp8_config.h"
#include "target/matrix.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_scores {
    using codec = typename Config::codec;
    using barrier = typename Config::score_barrier;
    static constexpr int ROWS = Config::ROWS, RUNS = ROWS / RUN_ROWS, STAGES = Config::STAGES;
    using accumulator = hopper::accumulator<ROWS>;
    static constexpr int ACCUMULATORS = ROWS / 2;
    static constexpr int Q_SLAB_BYTES = ROWS * SLAB_ROW_BYTES;
    // A step is 32 bytes of each key.
    static constexpr int CODE_STEPS = codec::CODE_WIDTH / 32, TAIL_STEPS = 4;
    static constexpr int BATCH_STEPS = ROWS == 64 && !HAS_FP8_PRODUCTS<codec> ? 1 : 2;
    // Sums of fp8 products keep only some 14 bits, so they are cut into groups too.
    static constexpr int GROUP_STEPS = (HAS_FP8_PRODUCTS<codec> ? 192 : codec::GROUP_WIDTH) / 32;

    typename Config::shared_storage &smem = shared_memory<typename Config::shared_storage>();
    const hk_attention_params &params;
    const int thread = (unsigned)thread_index() % Config::GROUP,
              warp = (unsigned)thread / WAVE_SIZE;
    const int quad_lane = (unsigned)lane_index() % 4;
    packet<float, 2> sums[RUNS] = {};
    float row_max = empty_softmax().row_max; // of the head with this thread's index

    HK_DEVICE explicit hopper_fp8_scores(const hk_attention_params &all) : params(all) {
        if (thread < ROWS)
            smem.heads[thread / 2].row_maxima[thread % 2] = row_max;
        for (int head = lane_index(); head < ROWS; head += WAVE_SIZE)
            smem.of_warps[1][warp][head] = -FLOAT_INFINITY;
    }

    // What this thread has seen of its two keys.
    struct key_pair {
        hipkv_dtype code_dtype;
        float tensor_scale;
        uint32_t value_bits[2], largest_tail[2];
    };

    HK_DEVICE float scale_of(int stage, const key_pair &keys, int key, int group) const {
        if constexpr (codec::HAS_OWN_SCALES) {
            const auto &words = smem.k_scales[stage].of_key[hopper::row_of(2 * key)];
            return codec::scale_of(words, group) * divisor_of(keys);
        }
        return keys.tensor_scale * divisor_of(keys);
    }

    static HK_DEVICE float divisor_of(const key_pair &keys) {
        return codec::CONDITIONS & HK_IF_NATIVE_CODES ? 1 : fp8_as_fp16_divisor(keys.code_dtype);
    }

    // Words 0 and 2 are of this thread's first key.
    HK_DEVICE bytes16 load_step(int stage, int step) const {
        return matrix::load_left([&](int row, int chunk) {
            return smem.k[stage].at(step / 4, 16 * warp, row, step % 4 * 2 + chunk);
        });
    }

    HK_DEVICE uint64_t q_at(int step) const {
        return hopper::descriptor(&smem.q).at(step / 4 * Q_SLAB_BYTES + step % 4 * 32);
    }

    HK_DEVICE void multiply_tail(int stage, key_pair &keys, accumulator &acc_s) const {
        bytes16 tail[TAIL_STEPS];
        for_each<TAIL_STEPS>([&](int i) { tail[i] = load_step(stage, CODE_STEPS + i); });
        if (codec::CODE_WIDTH < codec::VALUE_WIDTH)
            for_each<TAIL_STEPS, 4>([&](int i, int word) {
                uint32_t &largest = keys.largest_tail[word % 2];
                largest = hopper::max_abs_bf16_pairs(largest, tail[i].at[word]);
            });
        const auto multiply = [&](int first, bool adds) {
            hopper::wgmma_fence();
            for_each<TAIL_STEPS>([&](int i) {
                hopper::wgmma_rs<HIPKV_BF16>(acc_s, tail[i], q_at(2 * CODE_STEPS + first + i),
                                             adds || i > 0);
            });
            hopper::wgmma_commit();
        };
        multiply(0, false);
        if (params.out.dtype == HIPKV_FP16) {
            hopper::wgmma_wait();
            multiply(TAIL_STEPS, true);
            hopper::wgmma_wait();
        }
    }

    // A lane's four codes of a key fill the places of columns 2t, 2t + 1, 2t + 8 and 2t + 9. The
    // query's columns are in that order too.
    template <int COUNT>
    static HK_DEVICE void decode(const key_pair &keys, const bytes16 (&codes)[COUNT],
                                 bytes16 (&operands)[COUNT][2]) {
        Config::with_code_dtype(keys.code_dtype, [&](auto dtype) {
            for_each<COUNT, 4>([&](int i, int word) {
                const bytes8 pairs = fp8_as_fp16(dtype, codes[i].at[word]);
                for_each<2>([&](int half) {
                    operands[i][word / 2].at[word % 2 + 2 * half] = pairs.at[half];
                });
            });
        });
    }

    // A batch of steps is loaded and decoded while the one before is multiplied.
    HK_DEVICE void gemm_qk(int stage, key_pair &keys, accumulator &acc_s) const {
        accumulator partial;
        const auto end_group = [&](int group) {
            const float scales[2] = {scale_of(stage, keys, 0, group),
                                     scale_of(stage, keys, 1, group)};
            hopper::wgmma_wait();
            hopper::fence_operand(partial);
            const bool is_first = group == 0 && !codec::HAS_OWN_SCALES;
            if (group == 0 && codec::HAS_OWN_SCALES)
                hopper::fence_operand(acc_s);
            for_each<ACCUMULATORS>([&](int i) {
                const float scale = scales[i / 2 % 2];
                acc_s.at[i] = is_first ? partial.at[i] * scale
                                       : fused_multiply_add(partial.at[i], scale, acc_s.at[i]);
            });
            hopper::fence_operand(acc_s);
        };
        bytes16 codes[BATCH_STEPS];
        const auto load_batch = [&](int first) {
            for_each<BATCH_STEPS>([&](int i) { codes[i] = load_step(stage, first + i); });
        };
        load_batch(0);
        if constexpr (codec::HAS_OWN_SCALES)
            multiply_tail(stage, keys, acc_s);
        for_each<CODE_STEPS / BATCH_STEPS>([&](int batch) {
            const int first = batch * BATCH_STEPS;
            if (32 * first < codec::VALUE_WIDTH)
                for_each<BATCH_STEPS, 4>(
                    [&](int i, int word) { keys.value_bits[word % 2] |= codes[i].at[word]; });
            hopper::wgmma_wait<1>();
            bytes16 operands[BATCH_STEPS][2];
            if constexpr (HAS_FP8_PRODUCTS<codec>)
                for_each<BATCH_STEPS>([&](int i) { operands[i][0] = codes[i]; });
            else
                decode(keys, codes, operands);
            if (first + BATCH_STEPS < CODE_STEPS)
                load_batch(first + BATCH_STEPS);
            const bool starts_group = first % GROUP_STEPS == 0;
            if (starts_group && first > 0)
                end_group(first / GROUP_STEPS - 1);
            hopper::wgmma_fence();
            for_each<BATCH_STEPS>([&](int i) {
                const bool adds = i > 0 || !starts_group;
                if constexpr (HAS_FP8_PRODUCTS<codec>) {
                    hopper::wgmma_rs<HIPKV_FP8_E4M3>(partial, operands[i][0], q_at(first + i),
                                                     adds);
                } else {
                    hopper::wgmma_rs<HIPKV_FP16>(partial, operands[i][0], q_at(2 * (first + i)),
                                                 adds);
                    hopper::wgmma_rs<HIPKV_FP16>(partial, operands[i][1],
                                                 q_at(2 * (first + i) + 1));
                }
            });
            hopper::wgmma_commit();
        });
        end_group((CODE_STEPS - 1) / GROUP_STEPS);
    }

    struct key_factor {
        float log2, reciprocal;
        float mantissa; // of a tensor's scale, which the weight takes too
    };

    // A key's four lanes call this. It also stores the key's multipliers.
    HK_DEVICE key_factor factor_of(int stage, int buffer, const key_pair &keys, int key) const {
        constexpr int GROUPS = codec::CODE_WIDTH / codec::GROUP_WIDTH;
        float largest = 0;
        for_each<GROUPS>([&](int group) {
            largest = float_max(largest, __builtin_fabsf(scale_of(stage, keys, key, group)));
        });
        // Multipliers bring the largest code to 57,344.
        const int room = !codec::HAS_OWN_SCALES ? 0 : divisor_of(keys) == 1 ? 7 : 15;
        int exponent = biased_exponent(next_power_of_two(largest)) - room;
        const uint32_t tail = keys.largest_tail[key] & 0x7FFF7FFF;
        if (codec::CODE_WIDTH < codec::VALUE_WIDTH)
            exponent = greater(exponent,
                               wave_greatest<4>((int)greater(tail >> 23, tail >> 7 & 0xFF)) - 15);
        const power_of_two factor = {lesser(greater(exponent, LEAST_EXPONENT), MOST_EXPONENT)};
        if constexpr (codec::HAS_OWN_SCALES)
            for_each<Config::VALUE_GROUPS / 4>([&](int i) {
                const int group = 4 * i + quad_lane;
                const float multiplier = scale_of(stage, keys, key, group) * factor.reciprocal();
                smem.multipliers[buffer][group][hopper::row_of(2 * key)] =
                    (uint16_t)(group < GROUPS ? pack_fp16(multiplier, 0)
                                              : pack_bf16(factor.reciprocal(), 0));
            });
        // A key of zeros adds nothing to the output, and so must not set the range of the weights.
        const bool has_values =
            wave_ballot((keys.value_bits[key] & 0x7F7F7F7F) | tail) >> (lane_index() - quad_lane) &
            0xF;
        const power_of_two weighed = {has_values ? factor.biased : LEAST_EXPONENT};
        return {(float)(weighed.biased - 127), weighed.reciprocal(),
                codec::HAS_OWN_SCALES ? 1 : scale_of(stage, keys, key, 0) * factor.reciprocal()};
    }

    // Joins a value of each head over the warp's keys. Four lanes then call take(head, value).
    template <typename ValueOf, typename Join, typename Take>
    HK_DEVICE void over_keys(ValueOf value_of, Join join, Take take) const {
        for_each<RUNS, 2>([&](int run, int head) {
            float value = value_of(run, head);
            for_each<3>(
                [&](int i) { value = join(value, wave_shuffle(value, lane_index() ^ 4 << i)); });
            if (lane_index() < 4)
                take(hopper::column_of(4 * run + head), value);
        });
    }

    static HK_DEVICE float greatest(const accumulator &acc_s, int run, int head) {
        return float_max(acc_s.at[4 * run + head], acc_s.at[4 * run + head + 2]);
    }

    template <typename Take>
    HK_DEVICE void greatest_over_keys(const accumulator &acc_s, Take take) const {
        over_keys([&](int run, int head) { return greatest(acc_s, run, head); },
                  [](float a, float b) { return float_max(a, b); }, take);
    }

    HK_DEVICE float greatest_of_warps(int kind) const {
        float value = -FLOAT_INFINITY;
        for_each<Config::GROUP_WARPS>(
            [&](int i) { value = float_max(value, smem.of_warps[kind][i][thread]); });
        return value;
    }

    HK_DEVICE void update_row_maxima(int buffer, const accumulator &acc_s) {
        greatest_over_keys(acc_s,
                           [&](int head, float value) { smem.of_warps[0][warp][head] = value; });
        barrier::sync();
        if (thread < ROWS) {
            hk_softmax state = {row_max};
            smem.rescale[buffer][thread] = update_row_max(state, HIPKV_FP16, greatest_of_warps(0));
            smem.heads[thread / 2].row_maxima[thread % 2] = row_max = state.row_max;
        }
        barrier::sync();
        for_each<RUNS, 2>([&](int run, int head) {
            sums[run].at[head] *= smem.rescale[buffer][hopper::column_of(4 * run + head)];
        });
    }

    HK_DEVICE tile_action softmax(int stage, int buffer, bool is_masked, const key_pair &keys,
                                  accumulator &acc_s) {
        const key_factor factors[2] = {factor_of(stage, buffer, keys, 0),
                                       factor_of(stage, buffer, keys, 1)};
        const auto heads_of = [&](int run) { return smem.heads[4 * run + quad_lane]; };
        for_each<RUNS, 4>(
            [&](int run, int i) { acc_s.at[4 * run + i] *= heads_of(run).scales[i % 2]; });
        if (is_masked)
            for_each<ACCUMULATORS>([&](int i) {
                if (!sees(smem.masks[stage][hopper::row_of(i)], i / 4 * RUN_ROWS))
                    acc_s.at[i] = -FLOAT_INFINITY;
            });
        if (params.max_logit.data)
            greatest_over_keys(acc_s, [&](int head, float value) {
                smem.of_warps[1][warp][head] = float_max(smem.of_warps[1][warp][head], value);
            });
        for_each<ACCUMULATORS>([&](int i) { acc_s.at[i] += factors[i / 2 % 2].log2; });
        bool has_grown = false;
        for_each<RUNS, 2>([&](int run, int head) {
            has_grown |=
                outgrows({heads_of(run).row_maxima[head]}, HIPKV_FP16, greatest(acc_s, run, head));
        });
        has_grown = barrier::any(has_grown);
        if (has_grown)
            update_row_maxima(buffer, acc_s);

        for_each<RUNS / 2>([&](int two_runs) {
            bytes16 p;
            for_each<2, 2>([&](int odd, int key) {
                const int run = 2 * two_runs + odd;
                float weights[2];
                for_each<2>([&](int head) {
                    weights[head] = fast_exp2(acc_s.at[4 * run + 2 * key + head] -
                                              heads_of(run).row_maxima[head]);
                    sums[run].at[head] = fused_multiply_add(weights[head], factors[key].reciprocal,
                                                            sums[run].at[head]);
                });
                p.at[2 * odd + key] = pack_fp16(weights[0] * factors[key].mantissa,
                                                weights[1] * factors[key].mantissa);
            });
            const unsigned lane = lane_index();
            hopper::stmatrix_trans(smem.p[buffer].at(0, 16 * two_runs, lane / 16 * 8 + lane % 8,
                                                     2 * warp + lane / 8 % 2),
                                   p);
        });
        return has_grown ? RESCALE_AND_ADD_TILE : ADD_TILE;
    }

    // `count` is of all the block's tiles so far.
    HK_DEVICE void attend(const hk_cache_view &cache, unsigned count) {
        const int stage = count % STAGES, buffer = count % 2;
        key_pair keys = {cache.code_dtype, codec::HAS_OWN_SCALES ? 1 : load_tensor_scale(cache)};
        smem.k_ready[stage].wait(count / STAGES);
        const uint16_t masks = load<uint16_t>(smem.masks[stage] + 2 * lane_index());
        const auto wait_until_p_is_free = [&] {
            if (count >= 2)
                smem.k_free[(count - 2) % STAGES].wait((count - 2) / STAGES);
        };
        tile_action action = SKIP_TILE;
        if (wave_any(masks != 0)) {
            accumulator acc_s;
            gemm_qk(stage, keys, acc_s);
            wait_until_p_is_free();
            action = softmax(stage, buffer, wave_any(masks != ALL_RUNS * 0x0101), keys, acc_s);
            hopper::fence_proxy_async();
        } else {
            wait_until_p_is_free();
        }
        if (thread == 0)
            smem.actions[buffer] = action;
        smem.p_ready[buffer].arrive();
    }

    HK_DEVICE void finish(const kv_split &split, float sink) {
        over_keys([&](int run, int head) { return sums[run].at[head]; },
                  [](float a, float b) { return a + b; },
                  [&](int head, float sum) { smem.of_warps[0][warp][head] = sum; });
        barrier::sync();
        if (thread >= ROWS)
            return;
        float sum = 0;
        for_each<Config::GROUP_WARPS>([&](int i) { sum += smem.of_warps[0][i][thread]; });
        smem.output_factors[thread] =
            finish_softmax(params, query_row_of(params, split, thread),
                           {row_max, sum, sum, greatest_of_warps(1)}, sink);
    }
};

} // namespace hipkv

#endif
