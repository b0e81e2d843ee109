// The warp-specialised main loop for fp8 keys on Hopper. Tiles hold the cache's own bytes, so
// several fit, and each product decodes them in registers. Only a left operand can come from there,
// so both products are transposed: keys and columns are their rows, and heads their columns.
//
//   producer   copy(t+2)   copy(t+3)  ...wait...     and on into the block's next split
//   scores     gemm_qk(t+1)   softmax(t+1)   gemm_qk(t+2)
//   values     gemm_pv(t)  ......wait......  gemm_pv(t+1)
//
//   mbarrier         arrives                               waits
//   k_ready[stage]   producer, once its copies land        scores, before gemm_qk
//   p_ready[buffer]  scores, once P, the multipliers and   values, before gemm_pv
//                    `rescale` are stored
//   k_free[stage]    values, after gemm_pv                 producer, before it refills the stage;
//                                                          scores, before they reuse the buffer
//
// Scores and values meet at q_barrier before and after Q is converted, and at end_barrier before O
// overwrites P.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_H

#include "device/entry.h"
#include "kernels/attention/loops/hopper_fp8_scores.h"
#include "kernels/attention/loops/hopper_fp8_values.h"
#include "kernels/attention/prologue.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_loop {
    using codec = typename Config::codec;
    static constexpr int ROWS = Config::ROWS, STAGES = Config::STAGES, GROUP = Config::GROUP;

    typename Config::shared_storage &smem = shared_memory<typename Config::shared_storage>();
    const hk_attention_params &params;
    unsigned count = 0; // of tiles, over all splits

    HK_DEVICE explicit hopper_fp8_loop(const hk_attention_params &all) : params(all) {}

    HK_DEVICE void init_barriers() {
        const int index = thread_index();
        if (index < STAGES) {
            smem.k_ready[index].init(2 * GROUP);
            smem.k_free[index].init(Config::VALUE_THREADS);
        }
        if (index < 2)
            smem.p_ready[index].init(GROUP);
        block_barrier();
    }

    HK_DEVICE void produce(const kv_split &split) {
        typename Config::gather keys(params, split);
        typename Config::gather::in_flight unused;
        NO_UNROLL
        for (int tile = 0; tile < keys.tiles(); tile++, count++) {
            const int stage = count % STAGES;
            smem.k_free[stage].wait(count / STAGES - 1);
            keys.start(tile, unused, {smem.k[stage], smem.masks[stage], smem.k_scales[stage]});
            smem.k_ready[stage].arrive_with_copies();
        }
        keys.report_faults();
    }

    template <typename Role>
    HK_DEVICE void attend(const kv_split &split, Role &role) {
        NO_UNROLL
        for (int tile = split.first_tile; tile < split.end_tile; tile++, count++)
            role.attend(Config::cache_of(params, split, tile), count);
    }

    HK_DEVICE void score(const kv_split &split) {
        if (split.first_tile < split.end_tile) {
            if constexpr (HAS_FP8_PRODUCTS<codec>)
                load_q_codes<GROUP, ROWS, codec::WIDTH>(params, split, 0, smem.q);
            else
                load_q<GROUP, ROWS, codec::WIDTH>(params, params.out.dtype, split, 0, smem.q);
        }
        const float sink =
            load_sink(params, query_row_of(params, split, thread_index() % ROWS).head);
        commit_async_copies();
        wait_for_async_copies<0>();
        hopper::fence_proxy_async();
        Config::q_barrier::sync();
        hopper_fp8_scores<Config> scores(params);
        Config::q_barrier::sync();
        attend(split, scores);
        scores.finish(split, sink);
        Config::end_barrier::arrive();
    }

    // Each head becomes fp16 over a power of two, which is returned, with its columns in the order
    // that the keys' codes are decoded in. Its tail becomes the sum of two bf16 slabs.
    template <int LANES>
    HK_DEVICE float convert_q(hipkv_dtype dtype, int head, int lane) {
        constexpr int PAIRS = codec::WIDTH / 16, OWN = (PAIRS + LANES - 1) / LANES;
        const auto chunk_at = [&](int pair, int half) {
            return smem.q.at(0, 0, head, 2 * pair + half);
        };
        bytes16 chunks[OWN][2] = {};
        int exponent = dtype == HIPKV_BF16 ? 1 : 127;
        for_each<OWN, 2>([&](int i, int half) {
            if (lane + i * LANES < PAIRS)
                chunks[i][half] = load<bytes16>(chunk_at(lane + i * LANES, half));
        });
        if (dtype == HIPKV_BF16) {
            uint32_t largest = 0;
            for_each<OWN, 8>([&](int i, int word) {
                largest = hopper::max_abs_bf16_pairs(largest, chunks[i][word / 4].at[word % 4]);
            });
            exponent = wave_greatest<LANES>(greater(exponent_for_fp16({{largest}}), 1));
        }
        const power_of_two power = {exponent};
        for_each<OWN>([&](int i) {
            const int pair = lane + i * LANES;
            if (pair < codec::CODE_WIDTH / 16) {
                if (dtype == HIPKV_BF16)
                    for_each<2>(
                        [&](int half) { chunks[i][half] = bf16_as_fp16(chunks[i][half], power); });
                for_each<2>([&](int odd) {
                    store(chunk_at(pair, odd),
                          bytes16{{chunks[i][0].at[odd], chunks[i][0].at[2 + odd],
                                   chunks[i][1].at[odd], chunks[i][1].at[2 + odd]}});
                });
            } else if (codec::HAS_OWN_SCALES && pair < PAIRS) {
                for_each<2>([&](int half) {
                    piece values = decode_16bit(dtype, chunks[i][half]);
                    for_each<PIECE_WIDTH>([&](int e) { values.at[e] *= power.reciprocal(); });
                    const bytes16 rounded = encode_16bit(HIPKV_BF16, values);
                    store(chunk_at(pair, half), rounded);
                    for_each<PIECE_WIDTH>(
                        [&](int e) { values.at[e] -= decode_16bit(HIPKV_BF16, rounded).at[e]; });
                    store(chunk_at(pair + SLAB_WIDTH / 16, half), encode_16bit(HIPKV_BF16, values));
                });
            }
        });
        hopper::fence_proxy_async();
        return power.value();
    }

    HK_DEVICE void add_values(const kv_split &split) {
        constexpr unsigned LANES = Config::VALUE_THREADS / ROWS;
        const int head = thread_index() / LANES, lane = thread_index() % LANES;
        float scale = score_scale(params);
        Config::q_barrier::sync();
        if constexpr (!HAS_FP8_PRODUCTS<codec>)
            if (split.first_tile < split.end_tile)
                scale *= convert_q<LANES>(params.out.dtype, head, lane);
        if (lane == 0)
            smem.heads[head / 2].scales[head % 2] = scale;
        Config::q_barrier::sync();
        hopper_fp8_values<Config> values;
        attend(split, values);
        Config::end_barrier::sync();
        values.epilogue(params, split);
    }
};

template <typename Config>
HK_DEVICE void run_hopper_fp8_loop(const hk_attention_params &params, int64_t first_block) {
    hopper_fp8_loop<Config> loop(params);
    loop.init_barriers();
    const scheduler<Config::THREADS> schedule(params, begin_block<BEFORE_WAIT>(params, first_block),
                                              loop.smem.share);
    const int first_thread = hopper::warpgroup_index() * Config::GROUP;
    if (first_thread < Config::VALUE_THREADS) {
        hopper::setmaxnreg<Config::REGISTERS, Config::VALUE_REGISTERS>();
        schedule.for_each_split(Config::ROWS,
                                [&](const kv_split &split) { loop.add_values(split); });
    } else if (first_thread == Config::VALUE_THREADS) {
        hopper::setmaxnreg<Config::REGISTERS, Config::SCORE_REGISTERS>();
        schedule.for_each_split(Config::ROWS, [&](const kv_split &split) { loop.score(split); });
    } else {
        hopper::setmaxnreg<Config::REGISTERS, Config::PRODUCER_REGISTERS>();
        schedule.for_each_split(Config::ROWS, [&](const kv_split &split) { loop.produce(split); });
        commit_async_copies();
        wait_for_async_copies<0>();
    }
}

} // namespace hipkv

#endif
