// The warp-specialised main loop for 16-bit keys on Hopper. O is too large for one warpgroup's
// accumulators, so two consumers have half of its columns each. They take turns to own a tile: the
// owner computes S and P, while the other still works on the tile before.
//
// Shared memory holds Q and only two tiles of K, so to keep loads in flight a tile is handed over
// in two parts. The first is the owner's half of the values, with RoPE. The second is the other
// half.
//
//   consumer 0   qk(t, first)   pv(t-1)   qk(t, second)   softmax(t) + pv(t)   ...wait...   qk(t+2,
//   first) consumer 1   softmax(t-1) + pv(t-1)   ...wait...   qk(t+1, first)   pv(t)   qk(t+1,
//   second)
//
//   mbarrier              arrives                            waits
//   k_ready[stage][part]  producer, once its copies land     owner, before gemm_qk reads that part
//   k_free[stage][part]   the consumer whose values those    producer, before it refills that part
//                         are, after gemm_pv
//   p_ready[owner]        owner, once P and the rows'        the other consumer, before gemm_pv
//                         maxima are stored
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
    static constexpr int GROUP = hopper::WARPGROUP_THREADS, THREADS = 3 * GROUP;
    static constexpr int REGISTERS = 168, CONSUMER_REGISTERS = 208, PRODUCER_REGISTERS = 88;
    static constexpr int DEPTH = 16, KEY_STEPS = KEYS / DEPTH;
    static constexpr int HALF_WIDTH = codec::VALUE_WIDTH / 2, HALF_SLABS = HALF_WIDTH / SLAB_WIDTH;
    static constexpr hipkv_dtype MMA_DTYPE = codec::MMA_DTYPE;

    using consumer_barrier = hopper::named_barrier<1, 2 * GROUP>;
    using accumulator = hopper::accumulator<>;
    // A consumer's thread has two rows, and the same two in both consumers.
    using row_pair = packet<float, 2>;
    using gather = key_gather<GROUP, KEYS, codec>;
    static constexpr int SLABS = gather::k_tile::SLABS, SLAB_BYTES = KEYS * SLAB_ROW_BYTES;

    struct shared_storage {
        union {
            struct {
                typename gather::k_tile q, k[STAGES];
            } loop;
            result_tile<ROWS, codec::VALUE_WIDTH, 8> result;
        };
        bytes16 p[KEY_STEPS][GROUP];
        row_pair row_maxima[GROUP];        // NaN if the tile had no keys
        hk_softmax second_softmaxes[ROWS]; // of consumer 1
        run_mask masks[STAGES][KEYS];
        hopper::mbarrier k_ready[STAGES][2], k_free[STAGES][2], p_ready[2];
        share_memory<THREADS> share;
    };

    shared_storage &smem;
    const hk_attention_params &params;
    const kv_split &split;
    const unsigned first_tile, end_tile; // among the block's
    const int thread = (unsigned)thread_index() % GROUP;
    const int half = hopper::warpgroup_index(); // of O; the producer has 2

    HK_DEVICE void produce() {
        gather keys(params, split);
        typename gather::in_flight unused;
        typename gather::k_scales none;
        NO_UNROLL
        for (unsigned tile = first_tile; tile < end_tile; tile++) {
            const int stage = tile % STAGES;
            keys.find(tile - first_tile);
            const auto fill = [&](int part, uint32_t slabs) {
                keys.start(tile - first_tile, unused, {smem.loop.k[stage], smem.masks[stage], none},
                           {slabs, part == 0});
            };
            for_each<2>([&](int part) {
                constexpr uint32_t LEFT = (1U << HALF_SLABS) - 1, RIGHT = LEFT << HALF_SLABS;
                smem.k_free[stage][part].wait(tile / STAGES - 1);
                if (tile % 2)
                    fill(part, part ? LEFT : ~LEFT);
                else
                    fill(part, part ? RIGHT : ~RIGHT);
                smem.k_ready[stage][part].arrive_with_copies();
            });
        }
        keys.report_faults();
        wait_for_async_copies<0>();
    }

    // Part 0 starts the sums.
    template <int PART>
    HK_DEVICE void gemm_qk(unsigned tile, accumulator &acc_s) {
        const hopper::descriptor q(&smem.loop.q), k(&smem.loop.k[tile % STAGES]);
        const int first_bytes = (PART ? 1 - half : half) * HALF_SLABS * SLAB_BYTES;
        // Plain cp.async writes through the generic proxy, as stores do.
        hopper::fence_proxy_async();
        hopper::wgmma_fence();
        for_each<PART ? HALF_SLABS : SLABS - HALF_SLABS, SLAB_WIDTH / DEPTH>(
            [&](int slab, int step) {
                const int bytes = (slab < HALF_SLABS ? first_bytes : HALF_SLABS * SLAB_BYTES) +
                                  slab * SLAB_BYTES + step * 2 * DEPTH;
                hopper::wgmma_ss<MMA_DTYPE>(acc_s, q.at(bytes), k.at(bytes), PART || slab || step);
            });
        hopper::wgmma_commit();
        hopper::wgmma_wait();
        hopper::fence_operand(acc_s);
    }

    // What one consumer has summed.
    struct sums {
        accumulator o[HALF_SLABS] = {};
        hk_softmax rows[2] = {empty_softmax(), empty_softmax()};

        HK_DEVICE void rescale_o(row_pair factors) {
            for_each<HALF_SLABS, hopper::ACCUMULATORS>(
                [&](int slab, int i) { o[slab].at[i] *= factors.at[i / 2 % 2]; });
        }
    };

    // Each step's MMA runs while p_of(step) makes the next one's operand.
    template <typename MakeP>
    HK_DEVICE void gemm_pv(unsigned tile, sums &own, MakeP p_of) {
        const hopper::descriptor v(smem.loop.k[tile % STAGES].slabs[half * HALF_SLABS]);
        for_each<HALF_SLABS>([&](int slab) { hopper::fence_operand(own.o[slab]); });
        for_each<KEY_STEPS>([&](int step) {
            const bytes16 p = p_of(step);
            hopper::wgmma_fence();
            for_each<HALF_SLABS>([&](int slab) {
                hopper::wgmma_rs<MMA_DTYPE, hopper::TRANSPOSED>(
                    own.o[slab], p, v.at(slab * SLAB_BYTES + step * DEPTH * SLAB_ROW_BYTES));
            });
            hopper::wgmma_commit();
        });
        hopper::wgmma_wait();
        for_each<HALF_SLABS>([&](int slab) { hopper::fence_operand(own.o[slab]); });
    }

    HK_DEVICE void add_others_tile(unsigned tile, sums &own) {
        smem.p_ready[tile % 2].wait(tile / 2);
        const row_pair maxima = smem.row_maxima[thread];
        bytes16 p[KEY_STEPS];
        for_each<KEY_STEPS>([&](int step) { p[step] = smem.p[step][thread]; });
        const bool has_moved =
            wave_any(maxima.at[0] != own.rows[0].row_max || maxima.at[1] != own.rows[1].row_max);
        const bool has_keys = !has_moved || !wave_any(maxima.at[0] != maxima.at[0]);
        if (__builtin_expect(has_moved && has_keys, 0))
            own.rescale_o({{move_row_max(own.rows[0], maxima.at[0]),
                            move_row_max(own.rows[1], maxima.at[1])}});
        if (__builtin_expect(has_keys, 1))
            gemm_pv(tile, own, [&](int step) { return p[step]; });
        smem.k_free[tile % STAGES][1].arrive();
    }

    HK_DEVICE void mask_scores(unsigned tile, accumulator &acc_s) const {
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
    }

    HK_DEVICE void add_own_tile(unsigned tile, const accumulator &acc_s, sums &own) {
        hk_softmax(&rows)[2] = own.rows;
        for_each<hopper::ACCUMULATORS / 2>([&](int pair) {
            float &max_score = rows[pair % 2].max_score;
            max_score = float_max(max_score, float_max(acc_s.at[2 * pair], acc_s.at[2 * pair + 1]));
        });
        const auto update = [](hk_softmax &row) {
            return update_row_max(row, MMA_DTYPE, wave_max<4>(row.max_score));
        };
        if (__builtin_expect(wave_any(outgrows(rows[0], MMA_DTYPE, rows[0].max_score) ||
                                      outgrows(rows[1], MMA_DTYPE, rows[1].max_score)),
                             0))
            own.rescale_o({{update(rows[0]), update(rows[1])}});
        smem.row_maxima[thread] = {{rows[0].row_max, rows[1].row_max}};
        gemm_pv(tile, own, [&](int step) {
            bytes16 p;
            for_each<4>([&](int i) {
                const float *pair = &acc_s.at[8 * step + 2 * i];
                p.at[i] = add_weights(rows[i % 2], MMA_DTYPE, pair[0], pair[1]);
            });
            smem.p[step][thread] = p;
            if (step == KEY_STEPS - 1)
                smem.p_ready[half].arrive();
            return p;
        });
    }

    // A turn has one tile of the other consumer, inside the next, which is this one's own.
    HK_DEVICE void take_turn(unsigned tile, float scale, sums &own) {
        const int stage = tile % STAGES;
        uint16_t masks = 0;
        if (tile < end_tile) {
            smem.k_ready[stage][0].wait(tile / STAGES);
            masks = load<uint16_t>(smem.masks[stage] + 2 * lane_index());
        }
        const bool has_keys = wave_any(masks != 0),
                   is_masked = wave_any(masks != ALL_RUNS * 0x0101);
        accumulator acc_s;
        if (__builtin_expect(has_keys, 1))
            gemm_qk<0>(tile, acc_s);
        if (tile > first_tile)
            add_others_tile(tile - 1, own);
        if (tile == end_tile)
            return;
        smem.k_ready[stage][1].wait(tile / STAGES);
        if (__builtin_expect(has_keys, 1)) {
            gemm_qk<1>(tile, acc_s);
            for_each<hopper::ACCUMULATORS>([&](int i) { acc_s.at[i] *= scale; });
            if (is_masked)
                mask_scores(tile, acc_s);
            add_own_tile(tile, acc_s, own);
        } else {
            smem.row_maxima[thread] = {{__builtin_nanf("")}};
            smem.p_ready[half].arrive();
        }
        smem.k_free[stage][0].arrive();
    }

    HK_DEVICE void consume() {
        wait_for_previous_kernel();
        const int own_row = hopper::row_of(lane_index() % 2 * 2);
        if (first_tile < end_tile)
            load_q<2 * GROUP, ROWS, codec::WIDTH>(params, codec::OUT_DTYPE, split, 0, smem.loop.q);
        commit_async_copies();
        const float scale = score_scale(params);
        const float sink = load_sink(params, query_row_of(params, split, own_row).head);
        sums own;
        // Missing heads get weights of 0. Their MMAs then draw less power, which is what limits the
        // clock in a long call.
        for_each<2>([&](int r) {
            if (query_row_of(params, split, hopper::row_of(2 * r)).head >= params.heads)
                own.rows[r].row_max = -own.rows[r].row_max;
        });
        wait_for_async_copies<0>();
        hopper::fence_proxy_async();
        consumer_barrier::sync();
        NO_UNROLL
        for (unsigned tile = first_tile + (first_tile + half) % 2; tile <= end_tile; tile += 2)
            take_turn(tile, scale, own);
        stage_result(own, own_row, sink);
    }

    HK_DEVICE void stage_result(const sums &own, int own_row, float sink) {
        hk_softmax whole = join_lanes<4>(own.rows[0]);
        const hk_softmax lower = join_lanes<4>(own.rows[1]);
        if (lane_index() % 2)
            whole = lower;
        const bool has_row = lane_index() % 4 < 2;
        if (has_row && half == 1)
            smem.second_softmaxes[own_row] = whole;
        consumer_barrier::sync();
        for_each<HALF_SLABS, hopper::ACCUMULATORS / 2>([&](int slab, int pair) {
            store(&smem.result.o[hopper::row_of(2 * pair)][half * HALF_WIDTH + slab * SLAB_WIDTH +
                                                           hopper::column_of(2 * pair)],
                  packet<float, 2>{{own.o[slab].at[2 * pair], own.o[slab].at[2 * pair + 1]}});
        });
        if (has_row && half == 0) {
            const hk_softmax more = smem.second_softmaxes[own_row];
            smem.result.finish_row(params, split, own_row,
                                   {whole.row_max, whole.row_sum + more.row_sum,
                                    whole.exact_sum + more.exact_sum,
                                    float_max(whole.max_score, more.max_score)},
                                   sink);
        }
    }

    static HK_DEVICE void init_barriers(shared_storage &smem) {
        for_each<STAGES, 2>([&](int stage, int half) {
            smem.k_ready[stage][half].init(2 * GROUP);
            smem.k_free[stage][half].init(GROUP);
        });
        for_each<2>([&](int owner) { smem.p_ready[owner].init(GROUP); });
    }

    HK_DEVICE void attend() {
        if (half == 2)
            with_registers<THREADS, REGISTERS, PRODUCER_REGISTERS>([&] { produce(); });
        else
            with_registers<THREADS, REGISTERS, CONSUMER_REGISTERS>([&] { consume(); });
    }
};

} // namespace hipkv

#endif
