// The value warpgroups of Hopper's fp8 loop: O^T += V^T P^T. A warp has 64 columns, 16 in each of
// four accumulators, and so needs the multipliers of only one group.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_VALUES_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_VALUES_H

#include "kernels/attention/loops/hopper_fp8_config.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_values {
    using codec = typename Config::codec;
    static constexpr int ROWS = Config::ROWS, RUNS = ROWS / RUN_ROWS, STAGES = Config::STAGES;
    static constexpr int PARTS = 4, KEY_STEPS = Config::KEYS / 16;
    // Of operands. Beside 64 rows there are registers for only two.
    static constexpr int BATCH = ROWS == 64 ? 1 : PARTS;

    typename Config::shared_storage &smem;
    const unsigned lane = lane_index();
    const int first_column = wave_shuffle((unsigned)thread_index() / WAVE_SIZE, 0) * SLAB_WIDTH;
    hopper::accumulator<ROWS> acc_o[PARTS] = {};

    // Two chunks of 16 keys. Words 0 and 2 have the first eight keys.
    HK_DEVICE bytes16 load_chunks(int stage, int step, int first) const {
        return hopper::ldmatrix_trans(
            smem.loop.k[stage].at(0, 16 * step, lane % 16, first_column / 16 + first + lane / 16));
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

    // A batch of operands is decoded while the one before it is multiplied.
    HK_DEVICE void gemm_pv(hipkv_dtype code_dtype, int stage) {
        const hopper::descriptor p(&smem.p[stage]);
        const uint16_t *own_multipliers =
            smem.multipliers[stage][codec::HAS_OWN_SCALES ? first_column / codec::GROUP_WIDTH : 0] +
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
            operands[part] = decode(code_dtype, own, multipliers);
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

    HK_DEVICE void rescale_o(int stage) {
        for_each<RUNS>([&](int run) {
            const auto factors =
                load<packet<float, 2>>(&smem.rescale[stage][hopper::column_of(4 * run)]);
            for_each<PARTS, 4>(
                [&](int part, int i) { acc_o[part].at[4 * run + i] *= factors.at[i % 2]; });
        });
    }

    HK_DEVICE void attend(const hk_cache_view &cache, unsigned tile) {
        const int stage = tile % STAGES;
        smem.p_ready[stage].wait(tile / STAGES);
        const tile_task task = smem.tasks[stage];
        if (__builtin_expect(wave_any(task != ADD_VALUES), 0)) {
            if (wave_any(task == SKIP_TILE))
                return;
            rescale_o(stage);
        }
        gemm_pv(cache.code_dtype, stage);
    }

    // Calls put(row, column in the warp's, first, second) for the pairs of COUNT runs.
    template <int COUNT, typename Put>
    HK_DEVICE void put_runs(int first_run, float factor, Put put) const {
        for_each<COUNT * PARTS, 2>([&](int each, int head) {
            const int in_runs = each / PARTS * 4 + head, part = each % PARTS;
            const float *first = &acc_o[part].at[4 * first_run + in_runs];
            put(hopper::column_of(in_runs), 16 * part + lane / 4 * 2, first[0] * factor,
                first[2] * factor);
        });
    }

    HK_DEVICE void store_result(const hopper_block<Config> &block, split_cursor at,
                                float factor) const {
        if (block.is_in_cluster()) {
            hopper_block<Config>::consumer_barrier::sync();
            put_runs<RUNS>(0, factor, [&](int row, int column, float first, float second) {
                store(&smem.result.o[row][first_column + column],
                      packet<float, 2>{{first, second}});
            });
            return block.join(at);
        }
        hopper_block<Config>::result_barrier::sync();
        using part = wave_result<2 * RUN_ROWS, SLAB_WIDTH>;
        part &own = reinterpret_cast<part *>(
            &smem.loop.k[(at.end_tile - 1) % STAGES])[first_column / SLAB_WIDTH];
        for_each<RUNS / 2>([&](int two_runs) {
            put_runs<2>(2 * two_runs, factor, [&](auto... pair) { own.put(pair...); });
            block.store(at, own, 2 * two_runs * RUN_ROWS, first_column);
        });
    }
};

} // namespace hipkv

#endif
