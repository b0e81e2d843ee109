// The warp-specialised main loop for fp8 keys on Hopper. Tiles hold the cache's own bytes, so
// several fit, and each product decodes them in registers. Only a left operand can come from there,
// so both products are transposed: keys and columns are their rows, and heads their columns.
//
//   producer   copy(t+2)   .....wait.....   copy(t+3)
//   scores     gemm_qk(t+1)  softmax(t+1)   gemm_qk(t+2)  softmax(t+2)
//   values     gemm_pv(t)    ....wait....   gemm_pv(t+1)
//
//   mbarrier         arrives                               waits
//   k_ready[stage]   producer, once its copies land        scores, before gemm_qk
//   p_ready[stage]   scores, once P, the task and the      values, before gemm_pv
//                    values' multipliers are stored
//   k_free[stage]    values, after gemm_pv                 producer, before it refills the stage
//
// The scores also load Q, and prepare the next split's while the values store O.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_H

#include "kernels/attention/loops/hopper_fp8_softmax.h"
#include "kernels/attention/loops/hopper_fp8_values.h"
#include "kernels/attention/prologue.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_loop {
    using codec = typename Config::codec;
    using shared_storage = typename Config::shared_storage;
    using gather = typename Config::gather;
    using softmax = hopper_fp8_softmax<Config>;
    using score_barrier = typename Config::score_barrier;
    static constexpr int ROWS = Config::ROWS, STAGES = Config::STAGES, GROUP = Config::GROUP;
    static constexpr int THREADS = Config::THREADS, CONSUMER_THREADS = Config::CONSUMER_THREADS,
                         VALUE_THREADS = Config::VALUE_THREADS;

    shared_storage &smem;
    const hk_attention_params &params;
    const hopper_block<Config> block = {smem, params};

    static HK_DEVICE void init_barriers(shared_storage &smem) {
        for_each<STAGES>([&](int stage) {
            smem.k_ready[stage].init(2 * GROUP);
            smem.p_ready[stage].init(GROUP);
            smem.k_free[stage].init(VALUE_THREADS);
        });
    }

    HK_DEVICE void load_tiles(const kv_split &split, split_cursor at) {
        gather keys(params, split);
        typename gather::in_flight unused;
        NO_UNROLL
        for (unsigned tile = at.first_tile; tile < at.end_tile; tile++) {
            const int stage = tile % STAGES;
            keys.find(tile - at.first_tile);
            smem.k_free[stage].wait(tile / STAGES - 1);
            // Behind a burst of loads from every unit, Q and the first tile would come late.
            if (ROWS > 16 && tile == 1)
                smem.k_ready[0].wait(0);
            keys.start(tile - at.first_tile, unused,
                       {smem.loop.k[stage], smem.masks[stage], smem.k_scales[stage]});
            smem.k_ready[stage].arrive_with_copies();
        }
        keys.report_faults();
    }

    // Calls body(cache, tile).
    template <typename Body>
    HK_DEVICE void for_each_tile(split_cursor at, Body body) const {
        const kv_split &split = block.split_at(at);
        const unsigned second_list =
            split.keys.first_tiles < split.keys.tiles
                ? at.first_tile + greater(split.keys.first_tiles - split.first_tile, 0)
                : at.end_tile;
        NO_UNROLL
        for (unsigned tile = at.first_tile; tile < at.end_tile; tile++)
            body(params.lists[tile >= second_list].cache, tile);
    }

    // Without factors, the scale of the one cache waits for S and O.
    HK_DEVICE float code_scale() const {
        return HAS_FP8_PRODUCTS<codec> ? load_tensor_scale(params.lists[0].cache) : 1;
    }

    // A row becomes fp16 over a power of two, which is returned, with its columns in the order
    // that the keys' codes are decoded in. The part that meets a bf16 tail keeps its type.
    template <int LANES>
    HK_DEVICE float convert_q(hipkv_dtype dtype, int row) {
        constexpr int PAIRS = codec::WIDTH / 16;
        const int lane = (unsigned)thread_index() % LANES;
        const auto chunk_at = [&](int chunk) { return smem.loop.q.at(0, 0, row, chunk); };
        power_of_two power = {127};
        if (dtype == HIPKV_BF16) {
            uint32_t largest = 0;
            for_each<(2 * PAIRS + LANES - 1) / LANES>([&](int i) {
                const auto words = load<bytes16>(chunk_at(lesser(lane + i * LANES, 2 * PAIRS - 1)));
                for_each<4>([&](int word) {
                    largest = hopper::max_abs_bf16_pairs(largest, words.at[word]);
                });
            });
            power = {wave_greatest<LANES>(greater(exponent_for_fp16({{largest}}), 1))};
        }
        _Pragma("unroll 2") for (int pair = lane; pair < codec::CODE_WIDTH / 16; pair += LANES) {
            bytes16 chunks[2];
            for_each<2>([&](int half) { chunks[half] = load<bytes16>(chunk_at(2 * pair + half)); });
            if (dtype == HIPKV_BF16)
                for_each<2>([&](int half) { chunks[half] = bf16_as_fp16(chunks[half], power); });
            for_each<2>([&](int odd) {
                store(chunk_at(2 * pair + odd),
                      bytes16{{chunks[0].at[odd], chunks[0].at[2 + odd], chunks[1].at[odd],
                               chunks[1].at[2 + odd]}});
            });
        }
        if (codec::HAS_OWN_SCALES && dtype == HIPKV_BF16)
            for (int chunk = codec::CODE_WIDTH / PIECE_WIDTH + lane; chunk < 2 * PAIRS;
                 chunk += LANES) {
                auto words = load<bytes16>(chunk_at(chunk));
                for (uint32_t &word : words.at)
                    word = hopper::multiply_bf16_pairs(
                        word, pack_bf16(power.reciprocal(), power.reciprocal()));
                store(chunk_at(chunk), words);
            }
        return power.value();
    }

    // Also leaves what each row of S must be multiplied by.
    HK_DEVICE void prepare_q(const kv_split &split) {
        if constexpr (HAS_FP8_PRODUCTS<codec>)
            load_q_codes<GROUP, ROWS, codec::WIDTH>(params, split, 0, smem.loop.q);
        else
            load_q<GROUP, ROWS, codec::WIDTH>(params, params.out.dtype, split, 0, smem.loop.q);
        commit_async_copies();
        const float scale = score_scale(params) * code_scale();
        wait_for_async_copies<0>();
        if constexpr (!HAS_FP8_PRODUCTS<codec>)
            score_barrier::sync();
        // With fewer lanes a row, they would meet in the banks.
        constexpr int LANES = greater(softmax::ROW_LANES, HAS_FP8_PRODUCTS<codec> ? 1 : 4);
        NO_UNROLL
        for (int row = softmax::thread() / LANES; row < ROWS; row += GROUP / LANES) {
            float own_scale = scale;
            if constexpr (!HAS_FP8_PRODUCTS<codec>)
                own_scale *= convert_q<LANES>(params.out.dtype, row);
            if (softmax::thread() % LANES == 0)
                smem.row_pairs[row / 2].scale.at[row % 2] = own_scale;
        }
        hopper::fence_proxy_async();
    }

    HK_DEVICE void score_tile(const hk_cache_view &cache, unsigned tile, softmax &weights) {
        const int stage = tile % STAGES;
        const bool has_tensor_scale = !codec::HAS_OWN_SCALES && !HAS_FP8_PRODUCTS<codec>;
        const hopper_fp8_scores<Config> scores = {smem, params.out.dtype, stage, cache.code_dtype,
                                                  has_tensor_scale ? load_tensor_scale(cache) : 1};
        smem.k_ready[stage].wait(tile / STAGES);
        tile_task task = SKIP_TILE;
        if (__builtin_expect(wave_any(load<uint16_t>(smem.masks[stage] + 2 * lane_index())), 1)) {
            hopper::accumulator<ROWS> acc_s;
            key_facts keys[2];
            scores.gemm_qk(acc_s, keys);
            task = weights.weigh(stage, acc_s, keys);
        }
        if (softmax::thread() == 0)
            smem.tasks[stage] = task;
        smem.p_ready[stage].arrive();
    }

    HK_DEVICE void score() {
        wait_for_previous_kernel();
        NO_UNROLL
        for (split_cursor at; (at = block.next(at)).has_split(); block.pop(at)) {
            const kv_split &split = block.split_at(at);
            if (wave_any(split.keys.tiles))
                prepare_q(split);
            const float sink =
                load_sink(params, query_row_of(params, split, softmax::own_row()).head);
            softmax weights = {smem, params.max_logit.data != nullptr};
            weights.publish_row_max();
            score_barrier::sync();
            for_each_tile(at, [&](const hk_cache_view &cache, unsigned tile) {
                score_tile(cache, tile, weights);
            });
            block.finish_rows(at, softmax::leads_row(), softmax::own_row(), weights.finish(), sink);
            if (block.is_in_cluster())
                block.stand_by_join();
            else
                score_barrier::sync();
        }
    }

    HK_DEVICE void add_values() {
        wait_for_previous_kernel();
        NO_UNROLL
        for (split_cursor at; (at = block.next(at)).has_split(); block.pop(at)) {
            hopper_fp8_values<Config> values{smem};
            for_each_tile(at, [&](const hk_cache_view &cache, unsigned tile) {
                values.attend(cache, tile);
                if (tile + 1 < at.end_tile)
                    smem.k_free[tile % STAGES].arrive();
            });
            values.store_result(block, at, code_scale());
            smem.k_free[(at.end_tile - 1) % STAGES].arrive();
        }
    }

    HK_DEVICE void run(const scheduler<THREADS> &schedule) {
        constexpr int EQUAL = Config::REGISTERS;
        const int first_thread = hopper::warpgroup_index() * GROUP;
        if (first_thread > VALUE_THREADS) {
            hopper::setmaxnreg<EQUAL, Config::PRODUCER_REGISTERS>();
            block.produce(schedule,
                          [&](const kv_split &split, split_cursor at) { load_tiles(split, at); });
        } else if (first_thread == VALUE_THREADS) {
            hopper::setmaxnreg<EQUAL, Config::SCORE_REGISTERS>();
            score();
        } else {
            hopper::setmaxnreg<EQUAL, Config::VALUE_REGISTERS>();
            add_values();
        }
    }
};

} // namespace hipkv

#endif
