// The main loop that runs on every target. For each tile of keys:
//
//   scores^T = keys * query^T     partial sums over the key width meet in shared memory
//   softmax                       each thread has a few keys of one head
//   sums^T += values^T * weights^T
//
// Heads are the matrix step's columns, which are its cheap dimension.
#ifndef HK_KERNELS_ATTENTION_LOOPS_PORTABLE_H
#define HK_KERNELS_ATTENTION_LOOPS_PORTABLE_H

#include "device/entry.h"
#include "kernels/attention/epilogue.h"
#include "kernels/attention/gather.h"
#include "kernels/attention/loops/portable_config.h"
#include "kernels/attention/prologue.h"
#include "target/matrix.h"

namespace hipkv {

template <typename Shape, hipkv_dtype DTYPE, hk_codec CODEC>
struct portable_loop {
    static constexpr bool IS_SCALED = CODEC == HK_SCALED_FP8;
    static constexpr int HEADS = Shape::HEADS, KEYS = Shape::KEYS, WIDTH = Shape::WIDTH;
    static constexpr int THREADS = Shape::THREADS, STAGES = Shape::STAGES;
    static constexpr int DEPTH_PARTS = Shape::DEPTH_PARTS;

    // A wave's share.
    static constexpr int WAVE_HEADS = HEADS / Shape::HEAD_GROUPS;
    static constexpr int WAVE_KEYS = KEYS * DEPTH_PARTS / Shape::TEAM_WAVES;
    static constexpr int WAVE_COLUMNS = HK_VALUE_WIDTH / Shape::TEAM_WAVES;
    static constexpr int HEAD_TILES = WAVE_HEADS / matrix::COLUMNS;
    static constexpr int KEY_TILES = WAVE_KEYS / matrix::ROWS;
    static constexpr int RUN_COLUMNS = matrix::ROWS * matrix::TRANSPOSED_TILES;
    static constexpr int COLUMN_RUNS = WAVE_COLUMNS / RUN_COLUMNS;
    static constexpr int STEP_PIECES = matrix::DEPTH / PIECE_WIDTH;
    // Depth parts interleave within each slab, so that a wave's addresses differ by constants.
    static constexpr int STEPS_PER_SLAB = SLAB_WIDTH / matrix::DEPTH / DEPTH_PARTS;
    static constexpr int DEPTH_STEPS = WIDTH / SLAB_WIDTH * STEPS_PER_SLAB;
    static_assert(HEAD_TILES && KEY_TILES && COLUMN_RUNS && STEPS_PER_SLAB);

    // A thread's share of the softmax.
    static constexpr int HEAD_LANES = THREADS / HEADS, THREAD_KEYS = KEYS / HEAD_LANES;
    static_assert(HEAD_LANES <= WAVE_SIZE && THREAD_KEYS >= 2);

    using gather = key_gather<THREADS, KEYS, WIDTH, CODEC>;
    using key_tile = typename gather::key_tile;
    using key_scales = typename gather::scales;
    static constexpr hipkv_dtype OPERAND = operand_dtype(DTYPE, CODEC);
    // So many tiles are on their way while one is attended to.
    static constexpr int AHEAD = gather::IS_ASYNC ? STAGES - 1 : 1;
    // Where two waves share a scheduler, one fills the next tile before it accumulates, so that
    // decoding and products overlap.
    static constexpr bool IS_STAGGERED =
        CODEC != HK_WIDE_ROWS && STAGES > 1 && THREADS >= 8 * WAVE_SIZE;

    typename Shape::memory &memory = kept_shared_memory<typename Shape::memory>();
    const unsigned wave = wave_index();
    const int wave_head = wave / Shape::TEAM_WAVES * WAVE_HEADS;
    const int depth_part = wave % DEPTH_PARTS;
    const int wave_key = wave % Shape::TEAM_WAVES / DEPTH_PARTS * WAVE_KEYS;
    const int wave_column = wave % Shape::TEAM_WAVES * WAVE_COLUMNS;
    const int thread_head = Shape::head_of_lanes((unsigned)thread_index() / HEAD_LANES);
    const int thread_key = (unsigned)thread_index() % HEAD_LANES * THREAD_KEYS;

    matrix::right query[DEPTH_STEPS][HEAD_TILES];
    matrix::accumulator sums[COLUMN_RUNS][matrix::TRANSPOSED_TILES][HEAD_TILES] = {};
    hk_softmax softmax = empty_softmax();
    bool had_keys = false; // in the last tile

    HK_DEVICE auto depth_step_at(key_tile &rows, int first_row, int step) const {
        const int first = (step % STEPS_PER_SLAB * DEPTH_PARTS + depth_part) * STEP_PIECES;
        return [=, &rows](int row, int chunk) {
            return rows.at(step / STEPS_PER_SLAB, first_row, row, (first + chunk) & 7);
        };
    }

    // The query passes through the last stage, while the first tiles are on their way.
    template <typename Start>
    HK_DEVICE void load_query(const hk_attention_params &p, const block_work &work,
                              Start start_first_tiles) {
        constexpr int ROWS = HEADS < KEYS ? HEADS : KEYS;
        key_tile &staged = memory.loop.tiles[STAGES - 1];
        UNROLL
        for (int first = 0; first < HEADS; first += ROWS) {
            const bool is_last = first + ROWS == HEADS;
            stage_query<THREADS, ROWS, WIDTH>(p, DTYPE, work.span.row, work.first_head + first,
                                              staged);
            if constexpr (HAS_ASYNC_COPY)
                commit_async_copies();
            if (is_last)
                start_first_tiles();
            if constexpr (HAS_ASYNC_COPY)
                is_last &&gather::IS_ASYNC ? wait_for_async_copies<AHEAD>()
                                           : wait_for_async_copies<0>();
            block_barrier();
            if constexpr (OPERAND != DTYPE) {
                narrow_query<THREADS, ROWS, WIDTH>(staged, memory.loop.query_factors + first);
                block_barrier();
            }
            for_each<HEAD_TILES>([&](int h) {
                const int head = wave_head + h * matrix::COLUMNS;
                if (head / ROWS * ROWS == first)
                    for_each<DEPTH_STEPS>([&](int step) {
                        query[step][h] =
                            matrix::load_right(depth_step_at(staged, head % ROWS, step));
                    });
            });
            block_barrier();
        }
    }

    HK_DEVICE void score(key_tile &keys, const key_scales &scales) {
        // A matrix step takes several times longer to end than to start, so they go in CHAINS.
        constexpr int CHAINS = KEY_TILES * HEAD_TILES <= 2 && (TARGET & HK_NVIDIA) ? 2 : 1;
        matrix::accumulator scores[CHAINS][KEY_TILES][HEAD_TILES] = {};
        for_each<DEPTH_STEPS, KEY_TILES>([&](int step, int k) {
            const matrix::left rows =
                matrix::load_left(depth_step_at(keys, wave_key + k * matrix::ROWS, step));
            UNROLL
            for (int h = 0; h < HEAD_TILES; h++)
                matrix::multiply_add<OPERAND>(scores[step % CHAINS][k][h], rows, query[step][h]);
            if constexpr (key_scales::HAS_MANTISSAS) {
                constexpr int GROUP_STEPS = GROUP_SLABS * STEPS_PER_SLAB;
                if ((step + 1) % GROUP_STEPS)
                    return;
                const float *ratios =
                    &scales.ratios(step / GROUP_STEPS)[wave_key + k * matrix::ROWS];
                for_each<matrix::ACCUMULATORS, CHAINS * HEAD_TILES>([&](int i, int each) {
                    scores[each % CHAINS][k][each / CHAINS].at[i] *= ratios[matrix::row_of(i)];
                });
            }
        });
        for_each<KEY_TILES, HEAD_TILES>([&](int k, int h) {
            if (CHAINS > 1)
                for_each<matrix::ACCUMULATORS>(
                    [&](int i) { scores[0][k][h].at[i] += scores[CHAINS - 1][k][h].at[i]; });
            matrix::store_transposed(
                scores[0][k][h], KEYS + 4,
                &memory.loop.scores[depth_part][wave_head + h * matrix::COLUMNS]
                                   [wave_key + k * matrix::ROWS]);
        });
    }

    HK_DEVICE void weigh(const uint8_t *is_key, const key_scales &scales, float scale) {
        using floats = packet<float, THREAD_KEYS>;
        floats scores = load<floats>(&memory.loop.scores[0][thread_head][thread_key]);
        UNROLL
        for (int part = 1; part < DEPTH_PARTS; part++) {
            const floats more = load<floats>(&memory.loop.scores[part][thread_head][thread_key]);
            UNROLL
            for (int i = 0; i < THREAD_KEYS; i++)
                scores.at[i] += more.at[i];
        }
        const auto flags = load<packet<uint8_t, THREAD_KEYS>>(is_key + thread_key);
        floats factors, log2_factors, reciprocals;
        for_each<THREAD_KEYS>([&](int i) { factors.at[i] = reciprocals.at[i] = 1; });
        if constexpr (IS_SCALED) {
            factors = load<floats>(&scales.factors()[thread_key]);
            log2_factors = load<floats>(&scales.log2_factors()[thread_key]);
            reciprocals = load<floats>(&scales.reciprocals()[thread_key]);
        }
        float top = -FLOAT_INFINITY;
        UNROLL
        for (int i = 0; i < THREAD_KEYS; i++) {
            scores.at[i] = flags.at[i] ? scores.at[i] * (factors.at[i] * scale) : -FLOAT_INFINITY;
            softmax.top = float_max(softmax.top, scores.at[i]);
            if constexpr (IS_SCALED)
                scores.at[i] += log2_factors.at[i];
            top = IS_SCALED ? float_max(top, scores.at[i]) : softmax.top;
        }
        float factor = 1;
        if (__builtin_expect(wave_any(outgrows(softmax, OPERAND, top)), 0))
            factor = move_reference(softmax, OPERAND, wave_max<HEAD_LANES>(top));
        packet<uint32_t, THREAD_KEYS / 2> weights;
        UNROLL
        for (int i = 0; i < THREAD_KEYS / 2; i++)
            weights.at[i] =
                IS_SCALED ? add_scaled_weights(softmax, scores.at[2 * i], scores.at[2 * i + 1],
                                               {{reciprocals.at[2 * i], reciprocals.at[2 * i + 1]}})
                          : add_weights(softmax, DTYPE, scores.at[2 * i], scores.at[2 * i + 1]);
        store(&memory.loop.weights[thread_head][thread_key], weights);
        if (thread_key == 0)
            memory.loop.rescale[thread_head] = factor;
    }

    HK_DEVICE void rescale() {
        float factors[HEAD_TILES][matrix::ACCUMULATORS];
        bool has_moved = false;
        for_each<HEAD_TILES, matrix::ACCUMULATORS>([&](int h, int i) {
            factors[h][i] =
                memory.loop.rescale[wave_head + h * matrix::COLUMNS + matrix::column_of(i)];
            has_moved |= factors[h][i] != 1;
        });
        if (__builtin_expect(!wave_any(has_moved), 1))
            return;
        for_each<COLUMN_RUNS, matrix::TRANSPOSED_TILES>([&](int run, int t) {
            for_each<HEAD_TILES, matrix::ACCUMULATORS>(
                [&](int h, int i) { sums[run][t][h].at[i] *= factors[h][i]; });
        });
    }

    HK_DEVICE void accumulate(int stage) {
        key_tile &keys = memory.loop.tiles[stage];
        UNROLL
        for (int key = 0; key < KEYS; key += matrix::DEPTH) {
            matrix::right weights[HEAD_TILES];
            UNROLL
            for (int h = 0; h < HEAD_TILES; h++)
                weights[h] = matrix::load_right([&](int row, int chunk) {
                    return &memory.loop.weights[wave_head + h * matrix::COLUMNS + row]
                                               [key + chunk * PIECE_WIDTH];
                });
            if constexpr (key_scales::HAS_MANTISSAS) {
                static_assert(WAVE_COLUMNS <= GROUP_WIDTH);
                const uint16_t *row =
                    memory.loop.scales[stage].mantissas[wave_column / GROUP_WIDTH];
                const matrix::right mantissas = matrix::load_right(
                    [&](int, int chunk) { return row + key + chunk * PIECE_WIDTH; });
                for_each<HEAD_TILES, sizeof mantissas / 4>([&](int h, int i) {
                    weights[h].at[i] = multiply_fp16_pairs(weights[h].at[i], mantissas.at[i]);
                });
            } UNROLL
            for (int run = 0; run < COLUMN_RUNS; run++) {
                const int slab = wave_column / SLAB_WIDTH + run * RUN_COLUMNS / SLAB_WIDTH;
                matrix::left values[matrix::TRANSPOSED_TILES];
                matrix::load_left_transposed(
                    values, [&](int row, int chunk) { return keys.at(slab, key, row, chunk); });
                for_each<matrix::TRANSPOSED_TILES, HEAD_TILES>([&](int t, int h) {
                    matrix::multiply_add<OPERAND>(sums[run][t][h], values[t], weights[h]);
                });
            }
        }
    }

    // Returns whether there is anything to accumulate.
    HK_DEVICE bool score_and_weigh(int stage, float scale) {
        const uint8_t *is_key = memory.loop.is_key[stage];
        bool has_keys = false;
        UNROLL
        for (int key = 0; key < KEYS; key += WAVE_SIZE)
            has_keys |= is_key[(key + lane_index()) % KEYS];
        // Padding comes in runs. After a tile with keys, this test would only be in the way.
        if (!had_keys && !wave_any(has_keys))
            return false;
        score(memory.loop.tiles[stage], memory.loop.scales[stage]);
        had_keys = wave_any(has_keys);
        block_barrier();
        weigh(is_key, memory.loop.scales[stage], scale);
        block_barrier();
        rescale();
        return true;
    }

    HK_DEVICE void attend_span(const hk_attention_params &p, const block_work &work) {
        auto &loop = memory.loop;
        gather keys(p, work);
        typename gather::in_flight held;
        const auto start = [&](int tile, int stage) {
            keys.start(tile, held, loop.tiles[stage], loop.is_key[stage]);
            if constexpr (gather::IS_ASYNC)
                commit_async_copies();
        };

        float scale = score_scale(p);
        load_query(p, work, [&] { for_each<AHEAD>([&](int tile) { start(tile, tile); }); });
        if constexpr (OPERAND != DTYPE)
            scale *= loop.query_factors[thread_head];
        const int tiles = keys.locator.tiles();
        bool is_deferred = false;
        NO_UNROLL
        for (int tile = 0, stage = 0; tile < tiles; tile++) {
            const int last = stage == 0 ? STAGES - 1 : stage - 1;
            if constexpr (gather::IS_ASYNC) {
                wait_for_async_copies<AHEAD - 1>();
                block_barrier();
                start(tile + AHEAD, last);
            } else {
                if (STAGES == 1)
                    block_barrier();
                keys.finish(keys.is_direct(), tile, held, loop.tiles[stage], loop.is_key[stage],
                            loop.scales[stage]);
                start(tile + 1, last);
                if (is_deferred)
                    accumulate(last);
                block_barrier();
            }
            const bool is_weighed = score_and_weigh(stage, scale);
            // The vote keeps the compiler from making a copy of the loop for each half.
            is_deferred = IS_STAGGERED && is_weighed && tile + 1 < tiles &&
                          wave_any(thread_index() >= THREADS / 2);
            if (is_weighed && !is_deferred)
                accumulate(stage);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        keys.locator.report_faults();
    }

    HK_DEVICE void stage_sums(int first_head) {
        constexpr int STAGED = Shape::STAGED_HEADS;
        UNROLL
        for (int h = 0; h < HEAD_TILES; h++) {
            const int head = wave_head + h * matrix::COLUMNS;
            if (head / STAGED * STAGED != first_head)
                continue;
            for_each<COLUMN_RUNS * matrix::TRANSPOSED_TILES, matrix::ACCUMULATORS>(
                [&](int each, int i) {
                    const int run = each / matrix::TRANSPOSED_TILES,
                              t = each % matrix::TRANSPOSED_TILES;
                    memory.results.sums[head % STAGED + matrix::column_of(i)]
                                       [wave_column + run * RUN_COLUMNS +
                                        matrix::transposed_column(t, matrix::row_of(i))] =
                        sums[run][t][h].at[i];
                });
        }
    }

    HK_DEVICE void write_results(const hk_attention_params &p, const block_work &work, float sink) {
        constexpr int HEAD_QUADS = HK_VALUE_WIDTH / 4,
                      AT_ONCE = HEADS <= 16 && THREADS <= 256 ? 8 : 4;
        auto &results = memory.results;
        const hk_softmax whole = join_lanes<HEAD_LANES>(softmax);
        NO_UNROLL
        for (int first = 0; first < HEADS && work.first_head + first < p.heads;
             first += Shape::STAGED_HEADS) {
            block_barrier();
            if (first == 0 && thread_key == 0)
                results.factors[thread_head] =
                    finish_head(p, work.span, work.first_head + thread_head, whole, sink);
            stage_sums(first);
            block_barrier();
            NO_UNROLL
            for (int head = (unsigned)thread_index() / HEAD_QUADS * AT_ONCE;
                 head < Shape::STAGED_HEADS; head += THREADS / HEAD_QUADS * AT_ONCE)
                store_staged<AT_ONCE>(p, DTYPE, work.span, work.first_head + first + head,
                                      (unsigned)thread_index() % HEAD_QUADS * 4,
                                      &results.sums[head], &results.factors[first + head]);
        }
    }

    static HK_DEVICE void run(const hk_attention_params &p, int64_t first_block) {
        gather::warm();
        const block_work work = work_of(p, begin_block<BEFORE_WAIT>(p, first_block), HEADS);
        if (work.span.row < 0)
            return;
        portable_loop self;
        const float sink = load_sink(p, work.first_head + self.thread_head);
        if (work.span.first_tile < work.span.end_tile)
            self.attend_span(p, work);
        self.write_results(p, work, sink);
    }
};

} // namespace hipkv

#endif
