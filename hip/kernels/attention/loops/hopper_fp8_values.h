// The value warpgroups of Hopper's fp8 loop: O^T += V^T P^T. A warp has 64 columns, 16 in each of
// four accumulators, and so needs the multipliers of only one group.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_VALUES_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_VALUES_H

#include "kernels/attention/epilogue.h"
#include "kernels/attention/loops/hopper_fp8_config.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_values {
    using codec = typename Config::codec;
    static constexpr int ROWS = Config::ROWS, RUNS = ROWS / RUN_ROWS, STAGES = Config::STAGES;
    static constexpr int PARTS = 4, KEY_STEPS = Config::KEYS / 16;
    // Of operands. Beside 64 rows there are registers for only two.
    static constexpr int BATCH = ROWS == 64 ? 1 : PARTS;

    typename Config::shared_storage &smem = shared_memory<typename Config::shared_storage>();
    const unsigned lane = lane_index();
    const int first_column = wave_shuffle((unsigned)thread_index() / WAVE_SIZE, 0) * SLAB_WIDTH;
    const bool has_tail =
        codec::CODE_WIDTH < codec::VALUE_WIDTH && first_column == codec::CODE_WIDTH;
    hopper::accumulator<ROWS> acc_o[PARTS] = {};

    // Two chunks of 16 keys. Words 0 and 2 have the first eight keys.
    HK_DEVICE bytes16 load_chunks(int stage, int step, int first) const {
        return hopper::ldmatrix_trans(
            smem.k[stage].at(0, 16 * step, lane % 16, first_column / 16 + first + lane / 16));
    }

    // A chunk of codes is one operand, whose rows r and r + 8 are neighbouring columns.
    static HK_DEVICE bytes16 decode(hipkv_dtype code_dtype, bytes8 codes, bytes8 multipliers) {
        bytes16 operand;
        Config::with_code_dtype(code_dtype, [&](auto dtype) {
            for_each<2, 2>([&](int word, int column) {
                const uint32_t pair = transposed_fp8_as_fp16(dtype, codes.at[word]).at[column];
                operand.at[2 * word + column] =
                    codec::HAS_OWN_SCALES ? multiply_fp16_pairs(pair, multipliers.at[word]) : pair;
            });
        });
        return operand;
    }

    // Two chunks of bf16 are one operand.
    static HK_DEVICE bytes16 decode_tail(const bytes16 &bf16, bytes8 multipliers) {
        bytes16 operand;
        for_each<4>([&](int word) {
            const uint32_t pair =
                hopper::multiply_bf16_pairs(bf16.at[word], multipliers.at[word % 2]);
            operand.at[word % 2 * 2 + word / 2] =
                pack_fp16(unpack_16bit(HIPKV_BF16, pair, 0), unpack_16bit(HIPKV_BF16, pair, 1));
        });
        return operand;
    }

    // A batch of operands is decoded while the one before it is multiplied.
    HK_DEVICE void gemm_pv(hipkv_dtype code_dtype, int stage, int buffer) {
        const hopper::descriptor p(&smem.p[buffer]);
        const uint16_t *own_multipliers =
            smem.multipliers[buffer]
                            [codec::HAS_OWN_SCALES ? first_column / codec::GROUP_WIDTH : 0] +
            lane % 4 * 2;
        for_each<PARTS>([&](int part) { hopper::fence_operand(acc_o[part]); });
        bytes16 codes = load_chunks(stage, 0, 0);
        bytes8 multipliers = {};
        bytes16 operands[PARTS];
        for_each<KEY_STEPS, PARTS>([&](int step, int part) {
            if (codec::HAS_OWN_SCALES && part == 0)
                for_each<2>([&](int i) {
                    multipliers.at[i] = load<uint32_t>(own_multipliers + 16 * step + 8 * i);
                });
            const bytes8 own = {{codes.at[part % 2 * 2], codes.at[part % 2 * 2 + 1]}};
            if (part % 2 && step + part / 2 < KEY_STEPS)
                codes = load_chunks(stage, step + part / 2, (part + 1) % PARTS);
            if (part % BATCH == 0)
                hopper::wgmma_wait<1>();
            operands[part] = has_tail ? decode_tail(load_chunks(stage, step, 2 * part), multipliers)
                                      : decode(code_dtype, own, multipliers);
            if ((part + 1) % BATCH)
                return;
            hopper::wgmma_fence();
            for_each<BATCH>([&](int i) {
                hopper::wgmma_rs<HIPKV_FP16>(acc_o[part - i], operands[part - i], p.at(32 * step));
            });
            hopper::wgmma_commit();
        });
        hopper::wgmma_wait();
        for_each<PARTS>([&](int part) { hopper::fence_operand(acc_o[part]); });
    }

    // `count` is of all the block's tiles so far.
    HK_DEVICE void attend(const hk_cache_view &cache, unsigned count) {
        const int stage = count % STAGES, buffer = count % 2;
        smem.p_ready[buffer].wait(count / 2);
        const int action = wave_shuffle((int)smem.actions[buffer], 0);
        if (action == RESCALE_AND_ADD_TILE)
            for_each<RUNS>([&](int run) {
                const auto factors =
                    load<packet<float, 2>>(&smem.rescale[buffer][hopper::column_of(4 * run)]);
                for_each<PARTS, 4>(
                    [&](int part, int i) { acc_o[part].at[4 * run + i] *= factors.at[i % 2]; });
            });
        if (action != SKIP_TILE)
            gemm_pv(cache.code_dtype, stage, buffer);
        smem.k_free[stage].arrive();
    }

    HK_DEVICE void stage_run(int run) {
        for_each<PARTS, 2>([&](int part, int head) {
            float *to = &smem.o[hopper::column_of(head)][first_column + 16 * part];
            const packet<float, 2> two = {
                {acc_o[part].at[4 * run + head], acc_o[part].at[4 * run + head + 2]}};
            if (has_tail)
                for_each<2>([&](int i) { to[lane / 4 + 8 * i] = two.at[i]; });
            else
                store(to + lane / 4 * 2, two);
        });
    }

    // Each warp transposes its own accumulators in shared memory, a run at a time.
    HK_DEVICE void epilogue(const hk_attention_params &params, const kv_split &split) {
        NO_UNROLL
        for (int run = 0; run < RUNS; run++) {
            const int head = lane / 16 * 4, row = run * RUN_ROWS + head;
            for_each<RUNS>([&](int each) {
                // After `each == run` the compiler would index the accumulators, in memory.
                if (1 << run >> each & 1)
                    stage_run(each);
            });
            wave_barrier();
            store_staged_o<4>(params, params.out.dtype, query_row_of(params, split, row),
                              first_column + lane % 16 * 4, &smem.o[head],
                              &smem.output_factors[row]);
            wave_barrier();
        }
    }
};

} // namespace hipkv

#endif
