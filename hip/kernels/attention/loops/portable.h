// The main loop that runs on every target: a prologue, one of three pipelines, and an epilogue.
// portable_steps.h has the arithmetic.
//
// Every wave does every job, so each barrier is the whole block's: all threads arrive and all wait.
// The drawings show one pass of a loop, for tile t, with its barriers in brackets:
//
//   [K ready]  tile t is in shared memory, and every wave is past its gemm_pv of tile t - 1
//   [S ready]  every depth part of S is in shared memory
//   [P ready]  so are P and each row's rescale factor
//   [K free]   with one stage only: every wave is done with tile t - 1, whose place t takes
#ifndef HK_KERNELS_ATTENTION_LOOPS_PORTABLE_H
#define HK_KERNELS_ATTENTION_LOOPS_PORTABLE_H

#include "kernels/attention/gather.h"
#include "kernels/attention/loops/portable_steps.h"
#include "kernels/attention/prologue.h"

namespace hipkv {

template <typename Config>
struct portable_loop {
    using codec = typename Config::codec;
    static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS;
    static constexpr int THREADS = Config::THREADS, STAGES = Config::STAGES;
    using gather = key_gather<THREADS, KEYS, codec, Config::GATHERS_ANEW>;
    using in_flight = typename gather::in_flight;
    // So many tiles are on their way while one is attended to.
    static constexpr int AHEAD = gather::IS_ASYNC ? STAGES - 1 : 1;

    const hk_attention_params &params;
    const kv_split &split;
    portable_steps<Config> steps;
    typename Config::loop_memory &smem = steps.smem.loop;
    gather keys{params, split};
    in_flight held;
    const hipkv_dtype out_dtype = out_dtype_of<codec>(params);
    const bool converts_q = codec::HAS_FACTORS && out_dtype == HIPKV_BF16;
    const float code_scale = HAS_FP8_PRODUCTS<codec> ? load_tensor_scale(params.lists[0].cache) : 1;
    bool had_keys = false; // in the last tile

    HK_DEVICE typename gather::stage stage_at(int stage) const {
        return {steps.smem.k[stage], smem.masks[stage], smem.k_scales[stage]};
    }
    static HK_DEVICE int after(int stage) { return stage + 1 == STAGES ? 0 : stage + 1; }
    static HK_DEVICE int before(int stage) { return stage == 0 ? STAGES - 1 : stage - 1; }

    HK_DEVICE void start_tile(int tile, int stage) {
        keys.find(tile);
        keys.start(tile, held, stage_at(stage));
        if constexpr (gather::IS_ASYNC)
            commit_async_copies();
    }

    // Q passes through the last stage into registers, while the first tiles are on their way.
    HK_DEVICE void prologue() {
        constexpr int COUNT = ROWS < KEYS ? ROWS : KEYS;
        auto &staged = steps.smem.k[STAGES - 1];
        for_each<ROWS / COUNT>([&](int part) {
            const bool is_last = (part + 1) * COUNT == ROWS;
            if constexpr (HAS_FP8_PRODUCTS<codec>)
                load_q_codes<THREADS, COUNT, codec::WIDTH>(params, split, part * COUNT, staged);
            else
                load_q<THREADS, COUNT, codec::WIDTH, Config::IS_TIGHT>(params, out_dtype, split,
                                                                       part * COUNT, staged);
            if constexpr (HAS_ASYNC_COPY)
                commit_async_copies();
            if (is_last)
                for_each<AHEAD>([&](int tile) { start_tile(tile, tile); });
            if constexpr (HAS_ASYNC_COPY) {
                if (gather::IS_ASYNC && is_last)
                    wait_for_async_copies<AHEAD>();
                else
                    wait_for_async_copies<0>();
            }
            block_barrier();
            if (converts_q) {
                convert_q_to_fp16<THREADS, COUNT, codec::TILE_WIDTH, Config::IS_TIGHT>(
                    staged, smem.q_factors + part * COUNT);
                block_barrier();
            }
            steps.template read_q<COUNT>(staged, part * COUNT);
            block_barrier();
        });
    }

    // gemm_qk [S ready] softmax [P ready] rescale_o. Returns false if the tile is all padding.
    HK_DEVICE bool compute_p(int tile, int stage, float scale) {
        bool has_keys = false;
        UNROLL
        for (int key = 0; key < KEYS; key += WAVE_SIZE)
            has_keys |= smem.masks[stage][(key + lane_index()) % KEYS];
        // Padding comes in runs. After a tile with keys, this test would only be in the way.
        if (!had_keys && !wave_any(has_keys))
            return false;
        steps.gemm_qk(stage);
        had_keys = wave_any(has_keys);
        block_barrier();
        steps.softmax(stage, scale);
        block_barrier();
        if (tile > 0)
            steps.rescale_o();
        return true;
    }

    // For rows that asynchronous copies bring straight to shared memory.
    //
    //   copies   --- t lands ---|           |--- t + AHEAD, into the stage of t - 1 ------->
    //   waves          wait      [K ready]  start   compute_p(t)   gemm_pv(t)
    HK_DEVICE void run_async_pipeline(float scale) {
        NO_UNROLL
        for (int tile = 0, stage = 0; tile < keys.tiles(); tile++, stage = after(stage)) {
            wait_for_async_copies<AHEAD - 1>();
            block_barrier();
            start_tile(tile + AHEAD, before(stage));
            if (compute_p(tile, stage, scale))
                steps.gemm_pv(stage);
        }
    }

    // Moves a tile from registers to shared memory, and starts the loads of the next.
    HK_DEVICE void refill(int tile, int stage) {
        keys.finish(tile, held, stage_at(stage));
        start_tile(tile + 1, before(stage));
    }

    // For rows that must be decoded, and for targets with no asynchronous copy.
    //
    //   loads    --- t lands ---|          |--- t + 1, into registers ----------------->
    //   waves    [K free]        refill(t)  [K ready]   compute_p(t)   gemm_pv(t)
    HK_DEVICE void run_register_pipeline(float scale) {
        NO_UNROLL
        for (int tile = 0, stage = 0; tile < keys.tiles(); tile++, stage = after(stage)) {
            if (STAGES == 1)
                block_barrier();
            refill(tile, stage);
            block_barrier();
            if (compute_p(tile, stage, scale))
                steps.gemm_pv(stage);
        }
    }

    // The same where two waves share a SIMD. Half of the waves put off their gemm_pv, so that one
    // wave's decoding overlaps the other's MMAs.
    //
    //   low waves    gemm_pv(t - 1)   refill(t)        [K ready]   compute_p(t)
    //   high waves   refill(t)        gemm_pv(t - 1)   [K ready]   compute_p(t)
    HK_DEVICE void run_staggered_pipeline(float scale) {
        bool is_deferred = false;
        NO_UNROLL
        for (int tile = 0, stage = 0; tile < keys.tiles(); tile++, stage = after(stage)) {
            refill(tile, stage);
            if (is_deferred)
                steps.gemm_pv(before(stage));
            block_barrier();
            const bool has_p = compute_p(tile, stage, scale);
            // The vote keeps the compiler from making a copy of the loop for each half.
            is_deferred =
                has_p && tile + 1 < keys.tiles() && wave_any(thread_index() >= THREADS / 2);
            if (has_p && !is_deferred)
                steps.gemm_pv(stage);
        }
    }

    HK_DEVICE void attend() {
        float scale = score_scale(params) * code_scale;
        prologue();
        if (converts_q)
            scale *= smem.q_factors[steps.thread_row];
        if constexpr (gather::IS_ASYNC)
            run_async_pipeline(scale);
        else if constexpr (!codec::IS_COPY && STAGES > 1 && THREADS >= 8 * WAVE_SIZE)
            run_staggered_pipeline(scale);
        else
            run_register_pipeline(scale);
        keys.report_faults();
    }

    HK_DEVICE void epilogue(float sink) {
        auto &result = steps.smem.result;
        const hk_softmax whole = join_lanes<portable_steps<Config>::ROW_LANES>(steps.state);
        NO_UNROLL
        for (int first = 0;
             first < ROWS && (first == 0 || query_row_of(params, split, first).head < params.heads);
             first += Config::STAGED_ROWS) {
            block_barrier();
            steps.stage_o(first, code_scale);
            if (steps.thread_key == 0 && (unsigned)(steps.thread_row - first) < Config::STAGED_ROWS)
                result.finish_row(params, split, steps.thread_row, whole, sink);
            result.template store_rows<THREADS>(params, out_dtype, split, first);
        }
    }

    static HK_DEVICE void run(const hk_attention_params &all, int64_t first_block) {
        gather::warm();
        const scheduler<THREADS> schedule(all, first_block,
                                          shared_memory<typename Config::shared_storage>().share);
        schedule.for_each_split(ROWS, [&](const hk_attention_params &anew, const kv_split &mine) {
            if (!mine.is_first)
                block_barrier();
            portable_loop self(anew, mine);
            const float sink =
                load_sink(anew, query_row_of(anew, mine, self.steps.thread_row).head);
            if (mine.first_tile < mine.end_tile)
                self.attend();
            self.epilogue(sink);
        });
    }

    HK_DEVICE portable_loop(const hk_attention_params &all, const kv_split &mine)
        : params(all), split(mine) {}
};

} // namespace hipkv

#endif
