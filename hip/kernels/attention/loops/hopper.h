// The warp-specialised main loop for many heads on Hopper. Shared memory holds Q and just two tiles
// of K, so each tile is handed over in halves (columns below 256, and the rest) to keep loads in
// flight. O is too large for one warpgroup's accumulators, so two consumers have a half each.
//
//   producer         left(t+1)   right(t+1)  .....wait.....  left(t+2)   ..wait..   right(t+2)
//   left consumer    gemm_qk(t)  softmax(t)  gemm_pv(t)      gemm_qk(t+1)           softmax(t+1)
//   right consumer   gemm_pv(t-1)  .......wait.......  gemm_pv(t)
//
//   mbarrier              arrives                        waits
//   k_ready[stage][half]  producer, once that half is    left consumer, before gemm_qk reads it
//                         stored or its copies land
//   k_free[stage][0]      left consumer, after gemm_pv   producer, before it refills that half
//   k_free[stage][1]      right consumer, after gemm_pv  producer likewise; and left consumer,
//                                                        before it overwrites P and `rescale`
//   p_ready               left consumer, once P and      right consumer, before gemm_pv
//                         `rescale` are stored
//
// Both consumers meet at a named barrier after Q is stored, and before O overwrites Q and K. The
// left consumer's warps meet at another before P overwrites the RoPE slab.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_H

#include "device/entry.h"
#include "kernels/attention/epilogue.h"
#include "kernels/attention/gather.h"
#include "kernels/attention/loops/hopper_config.h"
#include "kernels/attention/prologue.h"

namespace hipkv {

template <typename Config>
struct hopper_loop {
    using codec = typename Config::codec;
    using row_pair = typename Config::row_pair;
    using accumulator = hopper::accumulator;
    static constexpr int ROWS = Config::ROWS, STAGES = Config::STAGES,
                         GROUP = hopper::WARPGROUP_THREADS;
    static constexpr int DEPTH = Config::MMA_DEPTH, KEY_STEPS = Config::KEY_STEPS;
    static constexpr int HALF_WIDTH = HK_VALUE_WIDTH / 2, HALF_SLABS = HALF_WIDTH / SLAB_WIDTH;
    static constexpr hipkv_dtype MMA_DTYPE = codec::MMA_DTYPE;
    static constexpr bool HAS_FACTORS = codec::HAS_FACTORS, HAS_MANTISSAS = codec::HAS_MANTISSAS;
    static constexpr bool CONVERTS_Q = MMA_DTYPE != codec::OUT_DTYPE;
    static constexpr float NO_KEYS = -1; // in place of a rescale factor

    using gather = key_gather<Config::PRODUCERS * GROUP, Config::KEYS, codec>;
    static constexpr int SLABS = gather::k_tile::SLABS, SLAB_BYTES = Config::KEYS * SLAB_ROW_BYTES;

    typename Config::shared_storage &smem = shared_memory<typename Config::shared_storage>();
    const hk_attention_params &params;
    const kv_split &split;
    const int thread = (unsigned)thread_index() % GROUP;
    const unsigned tiles = split.end_tile - split.first_tile;

    HK_DEVICE hopper_loop(const hk_attention_params &all, const kv_split &mine)
        : params(all), split(mine) {}

    HK_DEVICE auto &scales_of(unsigned tile) { return smem.k_scales[tile % (STAGES + 1)]; }

    HK_DEVICE bytes16 &p_in(unsigned tile, int step) {
        void *all =
            HAS_MANTISSAS ? (void *)smem.loop.k[tile % STAGES].slabs[SLABS - 1] : (void *)smem.p;
        return static_cast<bytes16 *>(all)[step * GROUP + thread];
    }

    // The values of this thread's two keys among accumulators 2 * pair and 2 * pair + 1.
    static HK_DEVICE packet<float, 2> of_keys(const float *values, int pair) {
        return load<packet<float, 2>>(&values[hopper::column_of(2 * pair)]);
    }

    // In one loop with the unaligned path, the fast one would spill the rows that are in flight.
    template <bool IS_ALIGNED>
    HK_DEVICE void produce() {
        gather keys(params, split);
        typename gather::in_flight held;
        const auto stage_of = [&](unsigned tile) -> typename gather::stage {
            return {smem.loop.k[tile % STAGES], smem.masks[tile % STAGES], scales_of(tile)};
        };
        const auto steps_of = [](int half) {
            return step_range{half * HALF_SLABS, half ? SLABS : HALF_SLABS};
        };
        if constexpr (!gather::IS_ASYNC)
            for_each<2>([&](int half) { keys.start(0, held, stage_of(0), steps_of(half)); });
        NO_UNROLL
        for (unsigned tile = 0; tile < tiles; tile++) {
            const int stage = tile % STAGES;
            for_each<2>([&](int half) {
                smem.k_free[stage][half].wait(tile / STAGES - 1);
                if constexpr (gather::IS_ASYNC) {
                    keys.start(tile, held, stage_of(tile), steps_of(half));
                    smem.k_ready[stage][half].arrive_after_copies();
                } else {
                    keys.finish(IS_ALIGNED, tile, held, stage_of(tile), steps_of(half));
                }
                smem.k_ready[stage][half].arrive();
                if constexpr (!gather::IS_ASYNC)
                    keys.start(tile + 1, held, stage_of(tile + 1), steps_of(half));
            });
        }
        keys.report_faults();
        wait_for_async_copies<0>();
    }

    // Ends the MMAs so far, and gives their sum its group's mantissa.
    HK_DEVICE void end_group(const float *ratios, accumulator &acc_s) {
        hopper::wgmma_commit();
        packet<float, 2> own[hopper::ACCUMULATORS / 4];
        for_each<hopper::ACCUMULATORS / 4>([&](int i) { own[i] = of_keys(ratios, 2 * i); });
        hopper::wgmma_wait();
        hopper::fence_operand(acc_s);
        for_each<hopper::ACCUMULATORS>([&](int i) { acc_s.at[i] *= own[i / 4].at[i % 2]; });
        hopper::fence_operand(acc_s);
    }

    HK_DEVICE void gemm_qk(unsigned tile, accumulator &acc_s) {
        const hopper::descriptor q(&smem.loop.q), k(&smem.loop.k[tile % STAGES]);
        for_each<SLABS>([&](int slab) {
            const bool starts_half = slab == 0 || slab == HALF_SLABS;
            const bool starts_group = HAS_MANTISSAS && slab > 0 && slab % GROUP_SLABS == 0;
            if constexpr (HAS_MANTISSAS)
                if (starts_group)
                    end_group(scales_of(tile).ratios(slab / GROUP_SLABS - 1), acc_s);
            if (slab == HALF_SLABS)
                smem.k_ready[tile % STAGES][1].wait(tile / STAGES);
            // Plain cp.async writes through the generic proxy, as stores do.
            if (starts_half)
                hopper::fence_proxy_async();
            if (starts_half || starts_group)
                hopper::wgmma_fence();
            for_each<SLAB_WIDTH / DEPTH>([&](int step) {
                const int bytes = slab * SLAB_BYTES + step * 2 * DEPTH;
                if (bytes == 0)
                    hopper::wgmma_ss<MMA_DTYPE, false>(acc_s, q.at(0), k.at(0));
                else
                    hopper::wgmma_ss<MMA_DTYPE>(acc_s, q.at(bytes), k.at(bytes));
            });
        });
        hopper::wgmma_commit();
        wait_until_p_is_free(tile);
        hopper::wgmma_wait();
        hopper::fence_operand(acc_s);
        if (HAS_MANTISSAS)
            hopper::named_barrier<GROUP>();
    }

    // Returns the factors that rescale O.
    HK_DEVICE row_pair update_row_maxima(unsigned tile, accumulator &acc_s,
                                         hk_softmax (&state)[2]) {
        row_pair tile_max = {{-FLOAT_INFINITY, -FLOAT_INFINITY}};
        for_each<hopper::ACCUMULATORS / 2>([&](int pair) {
            float *two = &acc_s.at[2 * pair], &max_score = state[pair % 2].max_score;
            max_score = float_max(max_score, float_max(two[0], two[1]));
            if constexpr (HAS_FACTORS)
                for_each<2>(
                    [&](int i) { two[i] += of_keys(scales_of(tile).log2_factors(), pair).at[i]; });
            tile_max.at[pair % 2] =
                HAS_FACTORS ? float_max(tile_max.at[pair % 2], float_max(two[0], two[1]))
                            : max_score;
        });
        row_pair rescale = {{1, 1}};
        if (wave_any(outgrows(state[0], MMA_DTYPE, tile_max.at[0]) ||
                     outgrows(state[1], MMA_DTYPE, tile_max.at[1])))
            for_each<2>([&](int r) {
                rescale.at[r] = update_row_max(state[r], MMA_DTYPE, wave_max<4>(tile_max.at[r]));
            });
        return rescale;
    }

    HK_DEVICE bytes16 with_mantissas(unsigned tile, int group, int step, bytes16 p) {
        if constexpr (HAS_MANTISSAS)
            for_each<4>([&](int i) {
                const uint16_t *two =
                    &scales_of(tile).mantissas[group][hopper::column_of(8 * step + 2 * i)];
                p.at[i] = multiply_fp16_pairs(p.at[i], load<uint32_t>(two));
            });
        return p;
    }

    // Each step's MMA runs while p_of(step) makes the next one's operand.
    template <typename MakeP>
    HK_DEVICE void gemm_pv(unsigned tile, int half, row_pair rescale,
                           accumulator (&acc_o)[HALF_SLABS], MakeP p_of) {
        constexpr int PARTS = HAS_MANTISSAS ? HALF_SLABS / GROUP_SLABS : 1;
        if (wave_any(rescale.at[0] != 1 || rescale.at[1] != 1))
            for_each<HALF_SLABS, hopper::ACCUMULATORS>(
                [&](int slab, int i) { acc_o[slab].at[i] *= rescale.at[i / 2 % 2]; });
        const hopper::descriptor v(smem.loop.k[tile % STAGES].slabs[half * HALF_SLABS]);
        for_each<HALF_SLABS>([&](int slab) { hopper::fence_operand(acc_o[slab]); });
        bytes16 p;
        for_each<KEY_STEPS, PARTS>([&](int step, int part) {
            // The right consumer has registers for three steps of P, or for one with its mantissas.
            if (half == 1 && (HAS_MANTISSAS ? step + part > 0 : step == 3))
                hopper::wgmma_wait<HAS_MANTISSAS ? 0 : 2>();
            if (part == 0)
                p = p_of(step);
            const bytes16 own = with_mantissas(tile, half * PARTS + part, step, p);
            hopper::wgmma_fence();
            for_each<HALF_SLABS / PARTS>([&](int i) {
                const int slab = part * (HALF_SLABS / PARTS) + i;
                hopper::wgmma_rs<MMA_DTYPE>(
                    acc_o[slab], own, v.at(slab * SLAB_BYTES + step * DEPTH * SLAB_ROW_BYTES));
            });
            hopper::wgmma_commit();
        });
        hopper::wgmma_wait();
        for_each<HALF_SLABS>([&](int slab) { hopper::fence_operand(acc_o[slab]); });
    }

    HK_DEVICE void wait_until_p_is_free(unsigned tile) {
        if (tile > 0)
            smem.k_free[(tile - 1) % STAGES][1].wait((tile - 1) / STAGES);
    }

    HK_DEVICE void attend(unsigned tile, bool is_masked, row_pair scale, hk_softmax (&state)[2],
                          accumulator (&acc_o)[HALF_SLABS]) {
        accumulator acc_s;
        gemm_qk(tile, acc_s);
        for_each<hopper::ACCUMULATORS>([&](int i) {
            if constexpr (HAS_FACTORS)
                acc_s.at[i] *=
                    of_keys(scales_of(tile).factors(), i / 2).at[i % 2] * scale.at[i / 2 % 2];
            else
                acc_s.at[i] *= scale.at[0];
        });
        if (is_masked)
            for_each<hopper::ACCUMULATORS>([&](int i) {
                const uint8_t mask = smem.masks[tile % STAGES][hopper::column_of(i)];
                acc_s.at[i] = sees(mask, hopper::row_of(i)) ? acc_s.at[i] : -FLOAT_INFINITY;
            });
        const row_pair rescale = update_row_maxima(tile, acc_s, state);
        smem.rescale[thread] = rescale;
        gemm_pv(tile, 0, rescale, acc_o, [&](int step) {
            bytes16 p;
            for_each<4>([&](int i) {
                const float *pair = &acc_s.at[8 * step + 2 * i];
                if constexpr (HAS_FACTORS)
                    p.at[i] =
                        add_scaled_weights(state[i % 2], pair[0], pair[1],
                                           of_keys(scales_of(tile).reciprocals(), 4 * step + i));
                else
                    p.at[i] = add_weights(state[i % 2], MMA_DTYPE, pair[0], pair[1]);
            });
            p_in(tile, step) = p;
            if (step == KEY_STEPS - 1)
                smem.p_ready.arrive();
            return p;
        });
    }

    HK_DEVICE void consume_left(accumulator (&acc_o)[HALF_SLABS]) {
        row_pair scale = {{score_scale(params), score_scale(params)}};
        if (CONVERTS_Q && tiles > 0)
            for_each<2>([&](int r) { scale.at[r] *= smem.q_factors[hopper::row_of(2 * r)]; });
        const int own_row = hopper::row_of(lane_index() % 2 * 2);
        const float sink = load_sink(params, query_row_of(params, split, own_row).head);
        hk_softmax state[2] = {empty_softmax(), empty_softmax()};
        // Missing heads get weights of 0. Their MMAs then draw less power, which is what limits the
        // clock in a long call.
        for_each<2>([&](int r) {
            if (query_row_of(params, split, hopper::row_of(2 * r)).head >= params.heads)
                state[r].row_max = -state[r].row_max;
        });
        NO_UNROLL
        for (unsigned tile = 0; tile < tiles; tile++) {
            const int stage = tile % STAGES;
            smem.k_ready[stage][0].wait(tile / STAGES);
            const uint16_t masks = load<uint16_t>(smem.masks[stage] + 2 * lane_index());
            if (wave_any(masks != 0)) {
                attend(tile, wave_any(masks != ALL_RUNS * 0x0101), scale, state, acc_o);
            } else {
                smem.k_ready[stage][1].wait(tile / STAGES);
                wait_until_p_is_free(tile);
                smem.rescale[thread] = {{NO_KEYS}};
                smem.p_ready.arrive();
            }
            smem.k_free[stage][0].arrive();
        }
        hk_softmax whole = join_lanes<4>(state[0]);
        const hk_softmax other = join_lanes<4>(state[1]);
        if (lane_index() % 2)
            whole = other;
        if (lane_index() % 4 < 2)
            smem.output_factors[own_row] =
                finish_softmax(params, query_row_of(params, split, own_row), whole, sink);
    }

    HK_DEVICE void consume_right(accumulator (&acc_o)[HALF_SLABS]) {
        NO_UNROLL
        for (unsigned tile = 0; tile < tiles; tile++) {
            smem.p_ready.wait(tile);
            const row_pair rescale = smem.rescale[thread];
            if (!wave_any(rescale.at[0] == NO_KEYS))
                gemm_pv(tile, 1, rescale, acc_o, [&](int step) { return p_in(tile, step); });
            smem.k_free[tile % STAGES][1].arrive();
        }
    }

    HK_DEVICE void prologue() {
        if (tiles > 0)
            load_q<2 * GROUP, ROWS, codec::WIDTH>(params, codec::OUT_DTYPE, split, 0, smem.loop.q);
        commit_async_copies();
        wait_for_async_copies<0>();
        if (CONVERTS_Q && tiles > 0) {
            hopper::named_barrier<2 * GROUP>();
            convert_q_to_fp16<2 * GROUP, ROWS, codec::WIDTH>(smem.loop.q, smem.q_factors);
        }
        hopper::fence_proxy_async();
        hopper::named_barrier<2 * GROUP>();
    }

    // Each warp transposes its own accumulators in shared memory, so that rows leave whole.
    HK_DEVICE void epilogue(int half, const accumulator (&acc_o)[HALF_SLABS]) {
        hopper::named_barrier<2 * GROUP>();
        for_each<HALF_SLABS, hopper::ACCUMULATORS / 2>([&](int slab, int pair) {
            store(&smem.o[hopper::row_of(2 * pair)]
                         [half * HALF_WIDTH + slab * SLAB_WIDTH + hopper::column_of(2 * pair)],
                  packet<float, 2>{{acc_o[slab].at[2 * pair], acc_o[slab].at[2 * pair + 1]}});
        });
        wave_barrier();
        NO_UNROLL
        for (int part = 0; part < 4; part++) {
            const int row = thread / WAVE_SIZE * 16 + part / 2 * 8;
            const int column = half * HALF_WIDTH + (part % 2 * WAVE_SIZE + lane_index()) * 4;
            store_staged_o<8>(params, codec::OUT_DTYPE, query_row_of(params, split, row), column,
                              &smem.o[row], &smem.output_factors[row]);
        }
    }

    HK_DEVICE void init_barriers() {
        // A producer's thread arrives for its own stores, and again for its copies.
        constexpr int FILLS = (gather::IS_ASYNC ? 2 : 1) * Config::PRODUCERS * GROUP;
        for_each<STAGES, 2>([&](int stage, int half) {
            smem.k_ready[stage][half].init(FILLS);
            smem.k_free[stage][half].init(GROUP);
        });
        smem.p_ready.init(GROUP);
    }

    // A split starts with fresh mbarriers, once every warpgroup is done with the last one.
    template <typename Role>
    static HK_DEVICE void for_each_split(const hk_attention_params &params,
                                         const scheduler<Config::THREADS> &schedule, Role role) {
        NO_UNROLL
        for (int index = 0; index < schedule.splits(); index++) {
            const kv_split split = schedule.split(index, ROWS);
            if (split.keys.tokens == 0)
                continue;
            hopper_loop self(params, split);
            if (index > 0)
                hopper::named_barrier<Config::THREADS>();
            if (thread_index() == 0)
                self.init_barriers();
            hopper::named_barrier<Config::THREADS>();
            role(self);
        }
    }

    static HK_DEVICE void run(const hk_attention_params &params, int64_t first_block) {
        gather::warm();
        const scheduler<Config::THREADS> schedule(
            params, begin_block<BEFORE_WAIT>(params, first_block),
            shared_memory<typename Config::shared_storage>().share);
        const int warpgroup = hopper::warpgroup_index();
        if (warpgroup == 0) {
            hopper::setmaxnreg<Config::REGISTERS, Config::LEFT_REGISTERS>();
            for_each_split(params, schedule, [](hopper_loop &self) {
                self.prologue();
                accumulator acc_o[HALF_SLABS] = {};
                self.consume_left(acc_o);
                self.epilogue(0, acc_o);
            });
        } else if (warpgroup == 1) {
            hopper::setmaxnreg<Config::REGISTERS, Config::RIGHT_REGISTERS>();
            for_each_split(params, schedule, [](hopper_loop &self) {
                self.prologue();
                accumulator acc_o[HALF_SLABS] = {};
                self.consume_right(acc_o);
                self.epilogue(1, acc_o);
            });
        } else {
            hopper::setmaxnreg<Config::REGISTERS, Config::PRODUCER_REGISTERS>();
            for_each_split(params, schedule, [&](hopper_loop &self) {
                if (gather::IS_ASYNC || params.lists[0].cache.is_aligned)
                    self.template produce<true>();
                else
                    self.template produce<false>();
            });
        }
    }
};

} // namespace hipkv

#endif
