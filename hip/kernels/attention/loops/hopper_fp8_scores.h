// The score warpgroup of Hopper's fp8 loop: S^T = K Q^T. A thread has two of a tile's keys, and two
// heads of each run.
//
// Codes are exact in fp16, so a key's scales are applied to the sums of their groups. For the
// values, a key has a factor, a power of two that brings its largest element to the top of fp16's
// range.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_SCORES_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_SCORES_H

#include "kernels/attention/bf16_as_fp16.h"
#include "kernels/attention/loops/hopper_fp8_config.h"
#include "target/matrix.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_scores {
    using codec = typename Config::codec;
    static constexpr int ROWS = Config::ROWS, STAGES = Config::STAGES;
    using accumulator = hopper::accumulator<ROWS>;
    static constexpr int ACCUMULATORS = ROWS / 2;
    // A step is 32 bytes of each key.
    static constexpr int CODE_STEPS = codec::CODE_WIDTH / 32, TAIL_STEPS = 4;
    // While MMAs read shared memory a load from it takes long, so AHEAD steps are on their way.
    static constexpr int BATCH_STEPS = ROWS == 64 ? 1 : 2, AHEAD = ROWS == 64 ? 2 : 4;
    static constexpr int GROUPS = codec::GROUPS, GROUP_STEPS = codec::GROUP_WIDTH / 32;

    typename Config::shared_storage &smem;
    const hipkv_dtype q_dtype;
    int stage = 0;
    hipkv_dtype code_dtype = HIPKV_FP8_E4M3;
    float tensor_scale = 1;

    static HK_DEVICE int quad_lane() { return (unsigned)lane_index() % 4; }

    HK_DEVICE float divisor() const {
        return codec::CONDITIONS & HK_IF_NATIVE_CODES ? 1 : fp8_as_fp16_divisor(code_dtype);
    }

    using key_scales = typename codec::key_scales;

    HK_DEVICE key_scales scales_of(int key) const {
        key_scales scales = codec::HAS_OWN_SCALES
                                ? smem.k_scales[stage].of_key[hopper::row_of(2 * key)]
                                : key_scales{{tensor_scale}};
        for (float &scale : scales.at)
            scale *= divisor();
        return scales;
    }

    // Words 0 and 2 are of this thread's first key.
    HK_DEVICE bytes16 load_step(int step) const {
        const int first_key = (unsigned)thread_index() % Config::GROUP / WAVE_SIZE * 16;
        return matrix::load_left([&](int row, int chunk) {
            return smem.loop.k[stage].at(step / 4, first_key, row, step % 4 * 2 + chunk);
        });
    }

    template <typename Tile>
    static HK_DEVICE uint64_t operand_at(const Tile &rows, int step) {
        return hopper::descriptor(&rows).at(step / 4 * sizeof rows.slabs[0] + step % 4 * 32);
    }

    // A sum of fp8 products keeps only some 14 bits, and loses more with each step. So sums are
    // short.
    HK_DEVICE void multiply_codes(accumulator &acc_s) const {
        constexpr int STEPS = 3;
        hopper::fence_proxy_async();
        for_each<(CODE_STEPS + STEPS - 1) / STEPS>([&](int group) {
            accumulator partial;
            hopper::wgmma_fence();
            for_each<STEPS>([&](int i) {
                if (const int step = group * STEPS + i; step < CODE_STEPS)
                    hopper::wgmma_ss<HIPKV_FP8_E4M3>(partial, operand_at(smem.loop.k[stage], step),
                                                     operand_at(smem.loop.q, step), i > 0);
            });
            hopper::wgmma_commit();
            hopper::wgmma_wait();
            hopper::fence_operand(partial);
            for_each<ACCUMULATORS>(
                [&](int i) { acc_s.at[i] = group ? acc_s.at[i] + partial.at[i] : partial.at[i]; });
            hopper::fence_operand(acc_s);
        });
    }

    // A key's four lanes call this.
    static HK_DEVICE power_of_two tail_power(const bytes16 (&tail)[TAIL_STEPS], int key) {
        uint32_t largest = 0;
        for_each<TAIL_STEPS, 2>([&](int i, int half) {
            largest = hopper::max_abs_bf16_pairs(largest, tail[i].at[key + 2 * half]);
        });
        return {greater(wave_greatest<4>(exponent_for_fp16({{largest}})), 1)};
    }

    // For an fp16 query, a key's bf16 tail becomes fp16 over a power of two.
    HK_DEVICE void multiply_tail(accumulator &acc_s) const {
        bytes16 tail[TAIL_STEPS];
        for_each<TAIL_STEPS>([&](int i) { tail[i] = load_step(CODE_STEPS + i); });
        const auto multiply = [&](auto dtype) {
            hopper::wgmma_fence();
            for_each<TAIL_STEPS>([&](int i) {
                hopper::wgmma_rs<dtype>(acc_s, tail[i], operand_at(smem.loop.q, 2 * CODE_STEPS + i),
                                        i > 0);
            });
            hopper::wgmma_commit();
            hopper::wgmma_wait();
            hopper::fence_operand(acc_s);
        };
        if (__builtin_expect(q_dtype == HIPKV_BF16, 1))
            return multiply(constant<HIPKV_BF16>{});
        const power_of_two powers[2] = {tail_power(tail, 0), tail_power(tail, 1)};
        for_each<TAIL_STEPS, 4>([&](int i, int word) {
            tail[i].at[word] = bf16_as_fp16({{tail[i].at[word]}}, powers[word % 2]).at[0];
        });
        multiply(constant<HIPKV_FP16>{});
        for_each<ACCUMULATORS>([&](int i) { acc_s.at[i] *= powers[i / 2 % 2].value(); });
    }

    // A key of zeros adds nothing to the output, and so must not set the range of the weights. Such
    // keys are rare, so a key is read again only if its first codes are zeros.
    HK_DEVICE void find_zero_keys(const bytes16 &first_step, const bool (&is_seen)[2],
                                  bool (&are_zeros)[2]) const {
        const auto has_no_bits = [](uint32_t codes) { return (codes & 0x7F7F7F7F) == 0; };
        bool may_be_zeros = false;
        for_each<2>([&](int key) {
            may_be_zeros |=
                has_no_bits(first_step.at[key] | first_step.at[key + 2]) && is_seen[key];
        });
        if (__builtin_expect(!wave_any(may_be_zeros), 1))
            return;
        uint32_t bits[2] = {};
        NO_UNROLL
        for (int step = 0; step < codec::VALUE_WIDTH / 32; step++) {
            const bytes16 codes = load_step(step);
            for_each<4>([&](int word) { bits[word % 2] |= codes.at[word]; });
        }
        for_each<2>([&](int key) {
            are_zeros[key] =
                !(wave_ballot(!has_no_bits(bits[key])) >> (lane_index() - quad_lane()) & 0xF);
        });
    }

    // A key's four lanes call this.
    HK_DEVICE void store_factor(int key, const key_scales &scales, bool is_zeros) const {
        auto &to = smem.factors[stage];
        const int row = hopper::row_of(2 * key);
        float largest = 0, own = scales.at[0];
        for_each<GROUPS>([&](int group) {
            largest = float_max(largest, __builtin_fabsf(scales.at[group]));
            own = either(group == quad_lane(), scales.at[group], own);
        });
        // Multipliers bring the largest code to 57,344.
        const int room = !codec::HAS_OWN_SCALES ? 0 : divisor() == 1 ? 7 : 15;
        const int exponent = biased_exponent(next_power_of_two(largest)) - room;
        const power_of_two factor = {lesser(greater(exponent, LEAST_EXPONENT), MOST_EXPONENT)};
        if constexpr (codec::HAS_OWN_SCALES)
            to.multipliers[quad_lane()][row] = (uint16_t)pack_fp16(own * factor.reciprocal(), 0);
        else if (key == 0 && thread_index() % Config::GROUP == 0)
            to.mantissa = own * factor.reciprocal();
        const power_of_two weighed = {is_zeros ? LEAST_EXPONENT : factor.biased};
        const float exact = quad_lane() ? (float)(weighed.biased - 127) : weighed.reciprocal();
        if (quad_lane() < 2)
            (quad_lane() ? to.log2s : to.reciprocals)[Config::in_lane_order(row)] =
                (uint16_t)(bits_as<uint32_t>(exact) >> 16);
    }

    // A lane's four codes of a key fill the places of columns 2t, 2t + 1, 2t + 8 and 2t + 9. The
    // query's columns are in that order too.
    HK_DEVICE void decode(const bytes16 &codes, bytes16 (&operands)[2]) const {
        Config::with_code_dtype(code_dtype, [&](auto dtype) {
            for_each<4, 2>([&](int word, int half) {
                operands[word / 2].at[word % 2 + 2 * half] =
                    fp8_as_fp16(dtype, codes.at[word]).at[half];
            });
        });
    }

    // A batch of steps is decoded while the one before is multiplied.
    HK_DEVICE void decode_and_multiply(accumulator &acc_s) const {
        bytes16 codes[AHEAD];
        for_each<AHEAD>([&](int step) { codes[step] = load_step(step); });
        const key_scales scales[2] = {scales_of(0), scales_of(1)};
        const bool is_seen[2] = {smem.masks[stage][hopper::row_of(0)] != 0,
                                 smem.masks[stage][hopper::row_of(2)] != 0};
        if constexpr (codec::HAS_TAIL)
            multiply_tail(acc_s);
        bool are_zeros[2] = {};
        find_zero_keys(codes[0], is_seen, are_zeros);
        for_each<2>([&](int key) { store_factor(key, scales[key], are_zeros[key]); });

        accumulator partial;
        const auto end_group = [&](int group) {
            hopper::wgmma_wait();
            hopper::fence_operand(partial);
            for_each<ACCUMULATORS>([&](int i) {
                const float scale = scales[i / 2 % 2].at[group];
                acc_s.at[i] = codec::HAS_TAIL || group > 0
                                  ? fused_multiply_add(partial.at[i], scale, acc_s.at[i])
                                  : partial.at[i] * scale;
            });
            hopper::fence_operand(acc_s);
        };
        for_each<CODE_STEPS / BATCH_STEPS>([&](int batch) {
            const int first = batch * BATCH_STEPS;
            hopper::wgmma_wait<1>();
            bytes16 operands[BATCH_STEPS][2];
            for_each<BATCH_STEPS>([&](int i) {
                decode(codes[(first + i) % AHEAD], operands[i]);
                if (first + i + AHEAD < CODE_STEPS)
                    codes[(first + i) % AHEAD] = load_step(first + i + AHEAD);
            });
            const bool starts_group = first % GROUP_STEPS == 0;
            if (starts_group && first > 0)
                end_group(first / GROUP_STEPS - 1);
            hopper::wgmma_fence();
            for_each<BATCH_STEPS, 2>([&](int i, int half) {
                hopper::wgmma_rs<HIPKV_FP16>(partial, operands[i][half],
                                             operand_at(smem.loop.q, 2 * (first + i) + half),
                                             i || half || !starts_group);
            });
            hopper::wgmma_commit();
        });
        end_group(GROUPS - 1);
    }

    HK_DEVICE void attend(const hk_cache_view &cache, unsigned tile) {
        stage = tile % STAGES;
        code_dtype = cache.code_dtype;
        if (!codec::HAS_OWN_SCALES && !HAS_FP8_PRODUCTS<codec>)
            tensor_scale = load_tensor_scale(cache);
        smem.k_ready[stage].wait(tile / STAGES);
        if (__builtin_expect(wave_any(Config::masks_of(smem, stage) != 0), 1)) {
            accumulator acc_s;
            if constexpr (HAS_FP8_PRODUCTS<codec>)
                multiply_codes(acc_s);
            else
                decode_and_multiply(acc_s);
            smem.s_free.wait(tile - 1);
            for_each<ACCUMULATORS>(
                [&](int i) { smem.s[hopper::column_of(i)][hopper::row_of(i)] = acc_s.at[i]; });
        } else {
            smem.s_free.wait(tile - 1);
        }
        smem.s_ready.arrive();
    }
};

} // namespace hipkv

#endif
