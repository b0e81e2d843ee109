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

// A key's weight includes its factor, as in codecs/fp8_scaled.h.
struct key_facts {
    unsigned mask;
    float log2_factor = 0, reciprocal = 1;
    float mantissa = 1; // of a tensor's scale, which the weights take too
};

template <typename Config>
struct hopper_fp8_scores {
    using codec = typename Config::codec;
    static constexpr int ROWS = Config::ROWS;
    using accumulator = hopper::accumulator<ROWS>;
    static constexpr int ACCUMULATORS = ROWS / 2;
    // A step is 32 bytes of each key.
    static constexpr int CODE_STEPS = codec::CODE_WIDTH / 32, TAIL_STEPS = 4;
    // While MMAs read shared memory a load from it takes long, so AHEAD steps are on their way.
    static constexpr int AHEAD = ROWS == 64 ? 2 : 4;
    // Of operands, each of half a step. Beside 64 rows there are registers for only two.
    static constexpr int BATCH = ROWS == 64 ? 1 : 4;
    static constexpr int GROUPS = codec::GROUPS, GROUP_STEPS = codec::GROUP_WIDTH / 32;

    typename Config::shared_storage &smem;
    const hipkv_dtype q_dtype;
    const int stage;
    const hipkv_dtype code_dtype;
    const float tensor_scale;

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

    HK_DEVICE run_mask mask_of(int key) const { return smem.masks[stage][hopper::row_of(2 * key)]; }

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
    // short, and one is added up while the next is made.
    HK_DEVICE void multiply_codes(accumulator &acc_s) const {
        constexpr int STEPS = 3, SUMS = (CODE_STEPS + STEPS - 1) / STEPS;
        accumulator partials[2];
        const auto start = [&](int sum, accumulator &to) {
            hopper::wgmma_fence();
            for_each<STEPS>([&](int i) {
                if (const int step = sum * STEPS + i; step < CODE_STEPS)
                    hopper::wgmma_ss<HIPKV_FP8_E4M3>(to, operand_at(smem.loop.k[stage], step),
                                                     operand_at(smem.loop.q, step), i > 0);
            });
            hopper::wgmma_commit();
        };
        hopper::fence_proxy_async();
        start(0, acc_s);
        start(1, partials[1]);
        for_each<SUMS - 1>([&](int before) {
            const int sum = before + 1;
            if (sum + 1 < SUMS) {
                start(sum + 1, partials[(sum + 1) % 2]);
                hopper::wgmma_wait<1>();
            } else {
                hopper::wgmma_wait();
            }
            hopper::fence_operand(partials[sum % 2]);
            hopper::fence_operand(acc_s);
            for_each<ACCUMULATORS>([&](int i) { acc_s.at[i] += partials[sum % 2].at[i]; });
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
    template <typename Meanwhile>
    HK_DEVICE void multiply_tail(accumulator &acc_s, Meanwhile meanwhile) const {
        const auto multiply = [&](auto multiply_step) {
            hopper::wgmma_fence();
            for_each<TAIL_STEPS>(
                [&](int i) { multiply_step(i, operand_at(smem.loop.q, 2 * CODE_STEPS + i)); });
            hopper::wgmma_commit();
            meanwhile();
            hopper::wgmma_wait();
            hopper::fence_operand(acc_s);
        };
        if (__builtin_expect(q_dtype == HIPKV_BF16, 1)) {
            hopper::fence_proxy_async();
            return multiply([&](int i, uint64_t q) {
                hopper::wgmma_ss<HIPKV_BF16>(acc_s, operand_at(smem.loop.k[stage], CODE_STEPS + i),
                                             q, i > 0);
            });
        }
        bytes16 tail[TAIL_STEPS];
        for_each<TAIL_STEPS>([&](int i) { tail[i] = load_step(CODE_STEPS + i); });
        const power_of_two powers[2] = {tail_power(tail, 0), tail_power(tail, 1)};
        for_each<TAIL_STEPS, 4>([&](int i, int word) {
            tail[i].at[word] = bf16_as_fp16({{tail[i].at[word]}}, powers[word % 2]).at[0];
        });
        multiply(
            [&](int i, uint64_t q) { hopper::wgmma_rs<HIPKV_FP16>(acc_s, tail[i], q, i > 0); });
        for_each<ACCUMULATORS>([&](int i) { acc_s.at[i] *= powers[i / 2 % 2].value(); });
    }

    // A key of zeros adds nothing to the output, and so must not set the range of the weights. Such
    // keys are rare, so a key is read again only if its first codes are zeros.
    HK_DEVICE void find_zero_keys(const bytes16 &first_step, bool (&are_zeros)[2]) const {
        const auto has_no_bits = [](uint32_t codes) { return (codes & 0x7F7F7F7F) == 0; };
        bool may_be_zeros = false;
        for_each<2>([&](int key) {
            may_be_zeros |=
                has_no_bits(first_step.at[key] | first_step.at[key + 2]) && mask_of(key);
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
    HK_DEVICE void find_factor(int key, const key_scales &scales, bool is_zeros,
                               key_facts &facts) const {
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
            smem.multipliers[stage][quad_lane()][hopper::row_of(2 * key)] =
                (uint16_t)pack_fp16(own * factor.reciprocal(), 0);
        else
            facts.mantissa = own * factor.reciprocal();
        const power_of_two weighed = {is_zeros ? LEAST_EXPONENT : factor.biased};
        facts.log2_factor = (float)(weighed.biased - 127);
        facts.reciprocal = weighed.reciprocal();
    }

    // A lane's four codes of a key fill the places of columns 2t, 2t + 1, 2t + 8 and 2t + 9. The
    // query's columns are in that order too.
    HK_DEVICE bytes16 decode(const bytes16 &codes, int half) const {
        bytes16 operand;
        Config::with_code_dtype(code_dtype, [&](auto dtype) {
            for_each<2, 2>([&](int key, int pair) {
                operand.at[key + 2 * pair] = fp8_as_fp16(dtype, codes.at[2 * half + key]).at[pair];
            });
        });
        return operand;
    }

    // A batch of operands is decoded while the one before is multiplied.
    HK_DEVICE void decode_and_multiply(accumulator &acc_s, key_facts (&keys)[2]) const {
        bytes16 codes[AHEAD];
        const auto load_first_steps = [&] {
            for_each<AHEAD>([&](int step) { codes[step] = load_step(step); });
        };
        if constexpr (codec::HAS_OWN_SCALES)
            multiply_tail(acc_s, load_first_steps);
        else
            load_first_steps();
        bool are_zeros[2] = {};
        find_zero_keys(codes[0], are_zeros);

        accumulator partial;
        const auto end_group = [&](int group) {
            const float scales[2] = {scales_of(0).at[group], scales_of(1).at[group]};
            hopper::wgmma_wait();
            hopper::fence_operand(partial);
            for_each<ACCUMULATORS>([&](int i) {
                const float scale = scales[i / 2 % 2];
                acc_s.at[i] = codec::HAS_OWN_SCALES
                                  ? fused_multiply_add(partial.at[i], scale, acc_s.at[i])
                                  : partial.at[i] * scale;
            });
            hopper::fence_operand(acc_s);
        };
        for_each<2 * CODE_STEPS / BATCH>([&](int batch) {
            const int first = batch * BATCH;
            hopper::wgmma_wait<1>();
            bytes16 operands[BATCH];
            for_each<BATCH>([&](int i) {
                const int step = (first + i) / 2, half = (first + i) % 2;
                operands[i] = decode(codes[step % AHEAD], half);
                if (half && step + AHEAD < CODE_STEPS)
                    codes[step % AHEAD] = load_step(step + AHEAD);
            });
            const bool starts_group = first % (2 * GROUP_STEPS) == 0;
            if (starts_group && first > 0)
                end_group(first / (2 * GROUP_STEPS) - 1);
            hopper::wgmma_fence();
            for_each<BATCH>([&](int i) {
                hopper::wgmma_rs<HIPKV_FP16>(
                    partial, operands[i], operand_at(smem.loop.q, first + i), i || !starts_group);
            });
            hopper::wgmma_commit();
        });
        for_each<2>([&](int key) { find_factor(key, scales_of(key), are_zeros[key], keys[key]); });
        end_group(GROUPS - 1);
    }

    HK_DEVICE void gemm_qk(accumulator &acc_s, key_facts (&keys)[2]) const {
        if constexpr (HAS_FP8_PRODUCTS<codec>)
            multiply_codes(acc_s);
        else
            decode_and_multiply(acc_s, keys);
        for_each<2>([&](int key) { keys[key].mask = mask_of(key); });
    }
};

} // namespace hipkv

#endif
