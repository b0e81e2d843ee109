// The warp-specialised main loop for fp8 keys on Hopper. Tiles hold the cache's own bytes, so
// several fit, and each product decodes them in registers. Only a left operand can come from there,
// so both products are transposed: keys and columns are their rows, and heads their columns.
//
//   producer   copy(t+2)   .....wait.....   copy(t+3)
//   scores     gemm_qk(t+1)                 gemm_qk(t+2)
//   values     softmax(t)   gemm_pv(t)      softmax(t+1)   gemm_pv(t+1)
//
//   mbarrier         arrives                               waits
//   k_ready[stage]   producer, once its copies land        scores, before gemm_qk
//   s_ready          scores, once S and the keys'          values, before the softmax
//                    factors are stored
//   s_free           values, once they have read S         scores, before they overwrite it
//   k_free[stage]    values, after gemm_pv                 producer, before it refills the stage;
//                                                          values, before they overwrite P
//
// The scores wait at q_barrier for the values to prepare Q. The values meet at value_barrier after
// Q is loaded, after P is stored, and before O overwrites K.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_H

#include "kernels/attention/loops/hopper_fp8_scores.h"
#include "kernels/attention/loops/hopper_fp8_values.h"
#include "kernels/attention/prologue.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_loop {
    using codec = typename Config::codec;
    using shared_storage = typename Config::shared_storage;
    using gather = typename Config::gather;
    using values = hopper_fp8_values<Config>;
    static constexpr int ROWS = Config::ROWS, STAGES = Config::STAGES, GROUP = Config::GROUP;
    static constexpr int THREADS = Config::THREADS, VALUE_THREADS = Config::VALUE_THREADS;

    shared_storage &smem;
    const hk_attention_params &params;
    const kv_split &split;
    const unsigned first_tile, end_tile; // among the block's

    static HK_DEVICE void init_barriers(shared_storage &smem) {
        for_each<STAGES>([&](int stage) {
            smem.k_ready[stage].init(2 * GROUP);
            smem.k_free[stage].init(VALUE_THREADS);
        });
        smem.s_ready.init(GROUP);
        smem.s_free.init(VALUE_THREADS);
    }

    HK_DEVICE void produce() {
        gather keys(params, split);
        typename gather::in_flight unused;
        NO_UNROLL
        for (unsigned tile = first_tile; tile < end_tile; tile++) {
            const int stage = tile % STAGES;
            keys.find(tile - first_tile);
            smem.k_free[stage].wait(tile / STAGES - 1);
            // Behind a burst of loads from every unit, Q and the first tile would come late.
            if (tile == first_tile + 1)
                smem.k_ready[first_tile % STAGES].wait(first_tile / STAGES);
            keys.start(tile - first_tile, unused,
                       {smem.loop.k[stage], smem.masks[stage], smem.k_scales[stage]});
            smem.k_ready[stage].arrive_with_copies();
        }
        keys.report_faults();
    }

    template <typename Role>
    HK_DEVICE void attend_tiles(Role &role) {
        const unsigned second_list =
            first_tile + greater(split.keys.first_tiles - split.first_tile, 0);
        NO_UNROLL
        for (unsigned tile = first_tile; tile < end_tile; tile++)
            role.attend(params.lists[tile >= second_list].cache, tile);
    }

    HK_DEVICE void score() {
        hopper_fp8_scores<Config> scores{smem, params.out.dtype};
        wait_for_previous_kernel();
        Config::q_barrier::sync();
        attend_tiles(scores);
    }

    // A row becomes fp16 over a power of two, which is returned, with its columns in the order
    // that the keys' codes are decoded in. The part that meets a bf16 tail keeps its type.
    HK_DEVICE float convert_q(hipkv_dtype dtype) {
        constexpr int LANES = values::ROW_LANES, PAIRS = codec::WIDTH / 16;
        const int row = values::own_row(), lane = (unsigned)thread_index() % LANES;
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
        if (codec::HAS_TAIL && dtype == HIPKV_BF16)
            for (int chunk = codec::CODE_WIDTH / PIECE_WIDTH + lane; chunk < 2 * PAIRS;
                 chunk += LANES) {
                auto words = load<bytes16>(chunk_at(chunk));
                for (uint32_t &word : words.at)
                    word = multiply_bf16_pairs(word,
                                               pack_bf16(power.reciprocal(), power.reciprocal()));
                store(chunk_at(chunk), words);
            }
        return power.value();
    }

    // Returns what this thread's row of S must be multiplied by.
    HK_DEVICE float prepare_q() {
        if (first_tile == end_tile)
            return 1;
        if constexpr (HAS_FP8_PRODUCTS<codec>)
            load_q_codes<VALUE_THREADS, ROWS, codec::WIDTH>(params, split, 0, smem.loop.q);
        else
            load_q<VALUE_THREADS, ROWS, codec::WIDTH>(params, params.out.dtype, split, 0,
                                                      smem.loop.q);
        commit_async_copies();
        const float scale = score_scale(params) * values::code_scale(params);
        wait_for_async_copies<0>();
        if constexpr (HAS_FP8_PRODUCTS<codec>) {
            return scale;
        } else {
            Config::value_barrier::sync();
            return scale * convert_q(params.out.dtype);
        }
    }

    HK_DEVICE void add_values() {
        wait_for_previous_kernel();
        const float sink = load_sink(params, query_row_of(params, split, values::own_row()).head);
        const float scale = prepare_q();
        hopper::fence_proxy_async();
        Config::q_barrier::arrive();
        values own{smem, scale, first_tile};
        attend_tiles(own);
        own.stage_result(params, split, sink);
    }

    HK_DEVICE void attend() {
        constexpr int EQUAL = Config::REGISTERS;
        const int first_thread = hopper::warpgroup_index() * GROUP;
        if (first_thread > VALUE_THREADS)
            with_registers<THREADS, EQUAL, Config::PRODUCER_REGISTERS>([&] { produce(); });
        else if (first_thread == VALUE_THREADS)
            with_registers<THREADS, EQUAL, Config::SCORE_REGISTERS>([&] { score(); });
        else
            with_registers<THREADS, EQUAL, Config::VALUE_REGISTERS>([&] { add_values(); });
    }
};

} // namespace hipkv

#endif
