// The warp-specialised main loop for tiles of 16 bits on Hopper. Shared memory holds Q and two
// tiles of K, so each tile is handed over in halves (half of the values, and the rest) to keep
// loads in flight. O is too large for one warpgroup's accumulators, so two consumers have a half
// each.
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
// Both consumers meet at a named barrier after Q is stored, and before O overwrites Q and K.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_H

#include "kernels/attention/loops/hopper_block.h"
#include "kernels/attention/prologue.h"

namespace hipkv {

template <typename Codec>
struct hopper_loop {
    using codec = Codec;
    static constexpr uint32_t TARGETS = HK_SM90A;
    static constexpr int ROWS = 64, KEYS = 64, BLOCKS_PER_UNIT = 1;
    static constexpr int STAGES = codec::VALUE_WIDTH < HK_MAX_VALUE_WIDTH ? 4 : 2;
    // One producer warpgroup would decode too slowly.
    static constexpr int PRODUCERS = codec::IS_COPY ? 1 : 2;
    static constexpr int GROUP = hopper::WARPGROUP_THREADS, THREADS = (2 + PRODUCERS) * GROUP;
    static constexpr int REGISTERS = 65536 / THREADS / 8 * 8, RIGHT_REGISTERS = 168;
    static constexpr int LEFT_REGISTERS = codec::IS_COPY ? 224 : 200,
                         PRODUCER_REGISTERS = codec::IS_COPY ? 112 : 72;
    static_assert(!codec::HAS_FACTORS);
    static constexpr int DEPTH = 16, KEY_STEPS = KEYS / DEPTH;
    static constexpr int HALF_WIDTH = codec::VALUE_WIDTH / 2, HALF_SLABS = HALF_WIDTH / SLAB_WIDTH;
    static constexpr hipkv_dtype MMA_DTYPE = codec::MMA_DTYPE;
    static constexpr float NO_KEYS = -1; // in place of a rescale factor

    using consumer_barrier = hopper::named_barrier<1, 2 * GROUP>;
    using accumulator = hopper::accumulator<>;
    // A consumer's thread has two rows, and the same two in both consumers.
    using row_pair = packet<float, 2>;
    using gather = key_gather<PRODUCERS * GROUP, KEYS, codec>;
    static constexpr int SLABS = gather::k_tile::SLABS, SLAB_BYTES = KEYS * SLAB_ROW_BYTES;

    struct shared_storage {
        union {
            struct {
                typename gather::k_tile q, k[STAGES];
            } loop;
            result_tile<ROWS, codec::VALUE_WIDTH, 8, true> result;
        };
        bytes16 p[KEY_STEPS][GROUP];
        row_pair rescale[GROUP];
        run_mask masks[STAGES][KEYS];
        hopper::mbarrier k_ready[STAGES][2], k_free[STAGES][2], p_ready;
        share_memory<THREADS> share;
    };

    shared_storage &smem;
    const hk_attention_params &params;
    const kv_split &split;
    const unsigned first_tile, end_tile; // among the block's
    const int thread = (unsigned)thread_index() % GROUP;

    HK_DEVICE void produce() {
        gather keys(params, split);
        typename gather::in_flight held;
        typename gather::k_scales none;
        const auto stage_of = [&](unsigned tile) -> typename gather::stage {
            return {smem.loop.k[tile % STAGES], smem.masks[tile % STAGES], none};
        };
        NO_UNROLL
        for (unsigned tile = first_tile; tile < end_tile; tile++) {
            const int stage = tile % STAGES;
            keys.find(tile - first_tile);
            if constexpr (gather::IS_ASYNC) {
                // Behind a burst of loads from every unit, Q and the first tile would come late.
                if (tile == first_tile + 1)
                    smem.k_ready[first_tile % STAGES][0].wait(first_tile / STAGES);
                for_each<2>([&](int half) {
                    smem.k_free[stage][half].wait(tile / STAGES - 1);
                    keys.start(tile - first_tile, held, stage_of(tile),
                               {half * HALF_SLABS, half ? SLABS : HALF_SLABS});
                    smem.k_ready[stage][half].arrive_with_copies();
                });
            } else {
                keys.start(tile - first_tile, held, stage_of(tile));
                for_each<2>([&](int half) { smem.k_free[stage][half].wait(tile / STAGES - 1); });
                keys.finish(tile - first_tile, held, stage_of(tile));
                for_each<2>([&](int half) { smem.k_ready[stage][half].arrive(); });
            }
        }
        keys.report_faults();
    }

    HK_DEVICE void gemm_qk(unsigned tile, accumulator &acc_s) {
        const hopper::descriptor q(&smem.loop.q), k(&smem.loop.k[tile % STAGES]);
        for_each<SLABS>([&](int slab) {
            if (slab == HALF_SLABS)
                smem.k_ready[tile % STAGES][1].wait(tile / STAGES);
            // Plain cp.async writes through the generic proxy, as stores do.
            if (slab == 0 || slab == HALF_SLABS) {
                hopper::fence_proxy_async();
                hopper::wgmma_fence();
            }
            for_each<SLAB_WIDTH / DEPTH>([&](int step) {
                const int bytes = slab * SLAB_BYTES + step * 2 * DEPTH;
                hopper::wgmma_ss<MMA_DTYPE>(acc_s, q.at(bytes), k.at(bytes), bytes > 0);
            });
        });
        hopper::wgmma_commit();
        wait_until_p_is_free(tile);
        hopper::wgmma_wait();
        hopper::fence_operand(acc_s);
    }

    // Returns the factors that rescale O.
    HK_DEVICE row_pair update_row_maxima(const accumulator &acc_s, hk_softmax (&state)[2]) {
        for_each<hopper::ACCUMULATORS / 2>([&](int pair) {
            float &max_score = state[pair % 2].max_score;
            max_score = float_max(max_score, float_max(acc_s.at[2 * pair], acc_s.at[2 * pair + 1]));
        });
        row_pair rescale = {{1, 1}};
        if (wave_any(outgrows(state[0], MMA_DTYPE, state[0].max_score) ||
                     outgrows(state[1], MMA_DTYPE, state[1].max_score)))
            for_each<2>([&](int r) {
                rescale.at[r] =
                    update_row_max(state[r], MMA_DTYPE, wave_max<4>(state[r].max_score));
            });
        return rescale;
    }

    // Each step's MMA runs while p_of(step) makes the next one's operand.
    template <typename MakeP>
    HK_DEVICE void gemm_pv(unsigned tile, int half, row_pair rescale,
                           accumulator (&acc_o)[HALF_SLABS], MakeP p_of) {
        if (wave_any(rescale.at[0] != 1 || rescale.at[1] != 1))
            for_each<HALF_SLABS, hopper::ACCUMULATORS>(
                [&](int slab, int i) { acc_o[slab].at[i] *= rescale.at[i / 2 % 2]; });
        const hopper::descriptor v(smem.loop.k[tile % STAGES].slabs[half * HALF_SLABS]);
        for_each<HALF_SLABS>([&](int slab) { hopper::fence_operand(acc_o[slab]); });
        for_each<KEY_STEPS>([&](int step) {
            // The right consumer has registers for three steps of P.
            if (half == 1 && step == 3)
                hopper::wgmma_wait<2>();
            const bytes16 p = p_of(step);
            hopper::wgmma_fence();
            for_each<HALF_SLABS>([&](int slab) {
                hopper::wgmma_rs<MMA_DTYPE, hopper::TRANSPOSED>(
                    acc_o[slab], p, v.at(slab * SLAB_BYTES + step * DEPTH * SLAB_ROW_BYTES));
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

    HK_DEVICE void attend_tile(unsigned tile, bool is_masked, float scale, hk_softmax (&state)[2],
                               accumulator (&acc_o)[HALF_SLABS]) {
        accumulator acc_s;
        gemm_qk(tile, acc_s);
        for_each<hopper::ACCUMULATORS>([&](int i) { acc_s.at[i] *= scale; });
        if (is_masked)
            for_each<hopper::ACCUMULATORS / 4>([&](int quad) {
                // Of two keys, from this warp's first run on.
                const unsigned masks =
                    load<uint16_t>(&smem.masks[tile % STAGES][hopper::column_of(4 * quad)]) >>
                    thread / WAVE_SIZE * 2;
                for_each<4>([&](int i) {
                    if (!(masks >> (i % 2 * 8 + i / 2) & 1))
                        acc_s.at[4 * quad + i] = -FLOAT_INFINITY;
                });
            });
        row_pair rescale = update_row_maxima(acc_s, state);
        // O is still zero, and the code that would rescale it is cold.
        if (tile == first_tile)
            rescale = {{1, 1}};
        smem.rescale[thread] = rescale;
        gemm_pv(tile, 0, rescale, acc_o, [&](int step) {
            bytes16 p;
            for_each<4>([&](int i) {
                const float *pair = &acc_s.at[8 * step + 2 * i];
                p.at[i] = add_weights(state[i % 2], MMA_DTYPE, pair[0], pair[1]);
            });
            smem.p[step][thread] = p;
            if (step == KEY_STEPS - 1)
                smem.p_ready.arrive();
            return p;
        });
    }

    HK_DEVICE void consume_left() {
        const float scale = score_scale(params);
        const int own_row = hopper::row_of(lane_index() % 2 * 2);
        const float sink = load_sink(params, query_row_of(params, split, own_row).head);
        accumulator acc_o[HALF_SLABS] = {};
        hk_softmax state[2] = {empty_softmax(), empty_softmax()};
        // Missing heads get weights of 0. Their MMAs then draw less power, which is what limits the
        // clock in a long call.
        for_each<2>([&](int r) {
            if (query_row_of(params, split, hopper::row_of(2 * r)).head >= params.heads)
                state[r].row_max = -state[r].row_max;
        });
        NO_UNROLL
        for (unsigned tile = first_tile; tile < end_tile; tile++) {
            const int stage = tile % STAGES;
            smem.k_ready[stage][0].wait(tile / STAGES);
            const uint16_t masks = load<uint16_t>(smem.masks[stage] + 2 * lane_index());
            if (wave_any(masks != 0)) {
                attend_tile(tile, wave_any(masks != ALL_RUNS * 0x0101), scale, state, acc_o);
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
        stage_o(0, acc_o);
        if (lane_index() % 4 < 2)
            smem.result.finish_row(params, split, own_row, whole, sink);
    }

    HK_DEVICE void consume_right() {
        accumulator acc_o[HALF_SLABS] = {};
        NO_UNROLL
        for (unsigned tile = first_tile; tile < end_tile; tile++) {
            smem.p_ready.wait(tile);
            const row_pair rescale = smem.rescale[thread];
            if (!wave_any(rescale.at[0] == NO_KEYS))
                gemm_pv(tile, 1, rescale, acc_o, [&](int step) { return smem.p[step][thread]; });
            smem.k_free[tile % STAGES][1].arrive();
        }
        stage_o(1, acc_o);
    }

    HK_DEVICE void prologue() {
        wait_for_previous_kernel();
        if (first_tile < end_tile)
            load_q<2 * GROUP, ROWS, codec::WIDTH>(params, codec::OUT_DTYPE, split, 0, smem.loop.q);
        commit_async_copies();
        wait_for_async_copies<0>();
        hopper::fence_proxy_async();
        consumer_barrier::sync();
    }

    HK_DEVICE void stage_o(int half, const accumulator (&acc_o)[HALF_SLABS]) {
        consumer_barrier::sync();
        for_each<HALF_SLABS, hopper::ACCUMULATORS / 2>([&](int slab, int pair) {
            store(&smem.result.o[hopper::row_of(2 * pair)][half * HALF_WIDTH + slab * SLAB_WIDTH +
                                                           hopper::column_of(2 * pair)],
                  packet<float, 2>{{acc_o[slab].at[2 * pair], acc_o[slab].at[2 * pair + 1]}});
        });
    }

    static HK_DEVICE void init_barriers(shared_storage &smem) {
        for_each<STAGES, 2>([&](int stage, int half) {
            smem.k_ready[stage][half].init(2 * GROUP);
            smem.k_free[stage][half].init(GROUP);
        });
        smem.p_ready.init(GROUP);
    }

    HK_DEVICE void attend() {
        const int warpgroup = hopper::warpgroup_index();
        if (warpgroup >= 2)
            return with_registers<THREADS, REGISTERS, PRODUCER_REGISTERS>([&] { produce(); });
        prologue();
        if (warpgroup == 0)
            with_registers<THREADS, REGISTERS, LEFT_REGISTERS>([&] { consume_left(); });
        else
            with_registers<THREADS, REGISTERS, RIGHT_REGISTERS>([&] { consume_right(); });
    }
};

} // namespace hipkv

#endif
