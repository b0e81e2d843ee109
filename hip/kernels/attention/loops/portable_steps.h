// The arithmetic of the portable loop, on one tile of K in shared memory. V is K's first columns.
//
//   gemm_qk    S^T = K Q^T        Q stays in registers; partial sums of S meet in shared memory
//   softmax    P = 2^(S - max)    each thread has a few keys of one row
//   gemm_pv    O^T += V^T P^T     O stays in the accumulators
//
// The products are transposed because heads are few, and columns are the MMA's cheap dimension.
#ifndef HK_KERNELS_ATTENTION_LOOPS_PORTABLE_STEPS_H
#define HK_KERNELS_ATTENTION_LOOPS_PORTABLE_STEPS_H

#include "kernels/attention/loops/portable_config.h"
#include "kernels/attention/softmax.h"
#include "target/matrix.h"

namespace hipkv {

template <typename Config>
struct portable_steps {
    using codec = typename Config::codec;
    static constexpr hipkv_dtype MMA_DTYPE = codec::MMA_DTYPE;
    static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS,
                         DEPTH_PARTS = Config::DEPTH_PARTS;
    using k_tile = tile<KEYS, codec::TILE_WIDTH>;
    static constexpr hipkv_dtype QK_DTYPE = HAS_FP8_PRODUCTS<codec> ? NATIVE_FP8 : MMA_DTYPE;
    static constexpr int COLUMN_ELEMENTS = codec::COLUMN_ELEMENTS;

    // A wave's share.
    static constexpr int WAVE_ROWS = ROWS / Config::TEAMS;
    static constexpr int WAVE_KEYS = KEYS * DEPTH_PARTS / Config::TEAM_WAVES;
    static constexpr int WAVE_COLUMNS = codec::VALUE_WIDTH / COLUMN_ELEMENTS / Config::TEAM_WAVES;
    static constexpr int ROW_TILES = WAVE_ROWS / matrix::COLUMNS,
                         KEY_TILES = WAVE_KEYS / matrix::ROWS;
    static constexpr int RUN_TILES = lesser(matrix::TRANSPOSED_TILES, WAVE_COLUMNS / matrix::ROWS);
    static constexpr int RUN_COLUMNS = matrix::ROWS * RUN_TILES;
    static constexpr int RUN_PRODUCTS = RUN_TILES * COLUMN_ELEMENTS;
    static constexpr int COLUMN_RUNS = WAVE_COLUMNS / RUN_COLUMNS;
    static constexpr int STEP_PIECES = matrix::DEPTH / PIECE_WIDTH;
    // Depth parts interleave within each slab, so that a wave's addresses differ by constants.
    static constexpr int STEPS_PER_SLAB = SLAB_WIDTH / matrix::DEPTH / DEPTH_PARTS;
    static constexpr int DEPTH_STEPS = k_tile::SLABS * STEPS_PER_SLAB;
    static_assert(ROW_TILES && KEY_TILES && COLUMN_RUNS && STEPS_PER_SLAB);

    // A thread's share of the softmax.
    static constexpr int ROW_LANES = Config::THREADS / ROWS, THREAD_KEYS = KEYS / ROW_LANES;
    static_assert(ROW_LANES <= WAVE_SIZE && THREAD_KEYS >= 2);

    typename Config::shared_storage &smem = kept_shared_memory<typename Config::shared_storage>();
    const unsigned wave = wave_index();
    const int wave_row = wave / Config::TEAM_WAVES * WAVE_ROWS;
    const int depth_part = wave % DEPTH_PARTS;
    const int wave_key = wave % Config::TEAM_WAVES / DEPTH_PARTS * WAVE_KEYS;
    const int wave_column = wave % Config::TEAM_WAVES * WAVE_COLUMNS;
    const int thread_row = Config::row_of_lanes((unsigned)thread_index() / ROW_LANES);
    const int thread_key = (unsigned)thread_index() % ROW_LANES * THREAD_KEYS;

    matrix::right q[DEPTH_STEPS][ROW_TILES];
    matrix::accumulator acc_o[COLUMN_RUNS][RUN_PRODUCTS][ROW_TILES] = {};
    hk_softmax state = empty_softmax();

    HK_DEVICE auto depth_step_at(k_tile &rows, int first_row, int step) const {
        const int first = (step % STEPS_PER_SLAB * DEPTH_PARTS + depth_part) * STEP_PIECES;
        return [=, &rows](int row, int chunk) {
            return rows.at(step / STEPS_PER_SLAB, first_row, row, (first + chunk) & 7);
        };
    }

    // Takes this wave's share of COUNT rows of Q, from first_row on.
    template <int COUNT>
    HK_DEVICE void read_q(k_tile &staged, int first_row) {
        for_each<ROW_TILES>([&](int r) {
            const int row = wave_row + r * matrix::COLUMNS;
            if (row / COUNT * COUNT == first_row)
                for_each<DEPTH_STEPS>([&](int step) {
                    q[step][r] = matrix::load_right(depth_step_at(staged, row % COUNT, step));
                });
        });
    }

    // The compiler would read wide operands ahead until no register is left, and then spill.
    static HK_DEVICE void limit_reads_ahead() {
        if constexpr (Config::IS_TIGHT && Config::HAS_WIDE_OPERANDS)
            keep_instruction_order();
    }

    HK_DEVICE void gemm_qk(int stage) {
        // An MMA takes several times longer to end than to start, so they go in CHAINS.
        constexpr int CHAINS = KEY_TILES * ROW_TILES <= 2 && (TARGET & HK_NVIDIA) ? 2 : 1;
        matrix::accumulator acc_s[CHAINS][KEY_TILES][ROW_TILES] = {};
        for_each<DEPTH_STEPS, KEY_TILES>([&](int step, int k) {
            if (step % 3 == 0)
                limit_reads_ahead();
            const int key = wave_key + k * matrix::ROWS;
            const matrix::left keys = matrix::load_left(depth_step_at(smem.k[stage], key, step));
            for_each<ROW_TILES>([&](int r) {
                matrix::multiply_add<QK_DTYPE>(acc_s[step % CHAINS][k][r], keys, q[step][r]);
            });
            if constexpr (codec::HAS_MANTISSAS) {
                constexpr int GROUP_STEPS = GROUP_SLABS * STEPS_PER_SLAB;
                if ((step + 1) % GROUP_STEPS)
                    return;
                const float *ratios = &smem.loop.k_scales[stage].ratios(step / GROUP_STEPS)[key];
                for_each<matrix::ACCUMULATORS, CHAINS * ROW_TILES>([&](int i, int each) {
                    acc_s[each % CHAINS][k][each / CHAINS].at[i] *= ratios[matrix::row_of(i)];
                });
            }
        });
        for_each<KEY_TILES, ROW_TILES>([&](int k, int r) {
            if (CHAINS > 1)
                for_each<matrix::ACCUMULATORS>(
                    [&](int i) { acc_s[0][k][r].at[i] += acc_s[CHAINS - 1][k][r].at[i]; });
            matrix::store_transposed(acc_s[0][k][r], KEYS + 4,
                                     &smem.loop.s[depth_part][wave_row + r * matrix::COLUMNS]
                                                 [wave_key + k * matrix::ROWS]);
        });
    }

    HK_DEVICE void softmax(int stage, float scale) {
        using floats = packet<float, THREAD_KEYS>;
        floats s = load<floats>(&smem.loop.s[0][thread_row][thread_key]);
        UNROLL
        for (int part = 1; part < DEPTH_PARTS; part++) {
            const floats more = load<floats>(&smem.loop.s[part][thread_row][thread_key]);
            for_each<THREAD_KEYS>([&](int i) { s.at[i] += more.at[i]; });
        }
        const auto masks = load<packet<uint8_t, THREAD_KEYS>>(&smem.loop.masks[stage][thread_key]);
        floats factors, log2_factors, reciprocals;
        for_each<THREAD_KEYS>([&](int i) { factors.at[i] = reciprocals.at[i] = 1; });
        if constexpr (codec::HAS_FACTORS) {
            const auto &scales = smem.loop.k_scales[stage];
            factors = load<floats>(&scales.factors()[thread_key]);
            log2_factors = load<floats>(&scales.log2_factors()[thread_key]);
            reciprocals = load<floats>(&scales.reciprocals()[thread_key]);
        }
        float tile_max = -FLOAT_INFINITY;
        for_each<THREAD_KEYS>([&](int i) {
            s.at[i] =
                sees(masks.at[i], thread_row) ? s.at[i] * (factors.at[i] * scale) : -FLOAT_INFINITY;
            state.max_score = float_max(state.max_score, s.at[i]);
            if constexpr (codec::HAS_FACTORS)
                s.at[i] += log2_factors.at[i];
            tile_max = codec::HAS_FACTORS ? float_max(tile_max, s.at[i]) : state.max_score;
        });
        float rescale = 1;
        if (__builtin_expect(wave_any(outgrows(state, MMA_DTYPE, tile_max)), 0))
            rescale = update_row_max(state, MMA_DTYPE, wave_max<ROW_LANES>(tile_max));
        packet<uint32_t, THREAD_KEYS / 2> p;
        for_each<THREAD_KEYS / 2>([&](int i) {
            p.at[i] = codec::HAS_FACTORS
                          ? add_scaled_weights(state, s.at[2 * i], s.at[2 * i + 1],
                                               {{reciprocals.at[2 * i], reciprocals.at[2 * i + 1]}})
                          : add_weights(state, MMA_DTYPE, s.at[2 * i], s.at[2 * i + 1]);
        });
        store(&smem.loop.p[thread_row][thread_key], p);
        if (thread_key == 0)
            smem.loop.rescale[thread_row] = rescale;
    }

    HK_DEVICE void rescale_o() {
        float factors[ROW_TILES][matrix::ACCUMULATORS];
        bool has_moved = false;
        for_each<ROW_TILES, matrix::ACCUMULATORS>([&](int r, int i) {
            factors[r][i] =
                smem.loop.rescale[wave_row + r * matrix::COLUMNS + matrix::column_of(i)];
            has_moved |= factors[r][i] != 1;
        });
        if (__builtin_expect(!wave_any(has_moved), 1))
            return;
        for_each<COLUMN_RUNS, RUN_PRODUCTS>([&](int run, int t) {
            if constexpr (Config::IS_LARGE)
                for_each<ROW_TILES>(
                    [&](int r) { matrix::keep_in_accumulator_file(acc_o[run][t][r]); });
            for_each<ROW_TILES, matrix::ACCUMULATORS>(
                [&](int r, int i) { acc_o[run][t][r].at[i] *= factors[r][i]; });
        });
    }

    // Where a column holds two codes, this is one of them, decoded.
    static HK_DEVICE matrix::left element_of(matrix::left columns, int element) {
        if constexpr (COLUMN_ELEMENTS == 2)
            for_each<sizeof columns / 4>([&](int i) {
                columns.at[i] = transposed_fp8_as_fp16(NATIVE_FP8, columns.at[i]).at[element];
            });
        return columns;
    }

    HK_DEVICE void gemm_pv(int stage) {
        k_tile &v = smem.k[stage];
        UNROLL
        for (int key = 0; key < KEYS; key += matrix::DEPTH) {
            matrix::right p[ROW_TILES];
            for_each<ROW_TILES>([&](int r) {
                p[r] = matrix::load_right([&](int row, int chunk) {
                    return &smem.loop
                                .p[wave_row + r * matrix::COLUMNS + row][key + chunk * PIECE_WIDTH];
                });
            });
            if constexpr (codec::HAS_MANTISSAS) {
                static_assert(WAVE_COLUMNS <= GROUP_WIDTH);
                const uint16_t *row =
                    smem.loop.k_scales[stage].mantissas[wave_column / GROUP_WIDTH];
                const matrix::right mantissas = matrix::load_right(
                    [&](int, int chunk) { return row + key + chunk * PIECE_WIDTH; });
                for_each<ROW_TILES, sizeof mantissas / 4>([&](int r, int i) {
                    p[r].at[i] = multiply_fp16_pairs(p[r].at[i], mantissas.at[i]);
                });
            }
            for_each<COLUMN_RUNS>([&](int run) {
                const int slab = wave_column / SLAB_WIDTH + run * RUN_COLUMNS / SLAB_WIDTH;
                const int first =
                    WAVE_COLUMNS < SLAB_WIDTH ? wave_column % SLAB_WIDTH / PIECE_WIDTH : 0;
                limit_reads_ahead();
                matrix::left values[RUN_TILES];
                matrix::load_left_transposed(values, [&](int row, int chunk) {
                    // A wide operand has 16 rows in a lane. Rows 8 apart can share an address.
                    const int eights = Config::HAS_WIDE_OPERANDS ? row / 8 * 8 : 0;
                    return v.at(slab, key + eights, row - eights, first + chunk);
                });
                for_each<RUN_PRODUCTS>([&](int t) {
                    const matrix::left own =
                        element_of(values[t / COLUMN_ELEMENTS], t % COLUMN_ELEMENTS);
                    for_each<ROW_TILES>([&](int r) {
                        matrix::multiply_add<MMA_DTYPE>(acc_o[run][t][r], own, p[r]);
                    });
                });
            });
        }
    }

    // Puts STAGED_ROWS rows of O, from first_row on, in shared memory.
    HK_DEVICE void stage_o(int first_row, float value_scale) {
        constexpr int STAGED = Config::STAGED_ROWS;
        for_each<ROW_TILES>([&](int r) {
            const int row = wave_row + r * matrix::COLUMNS;
            if (row / STAGED * STAGED != first_row)
                return;
            for_each<COLUMN_RUNS * RUN_PRODUCTS, matrix::ACCUMULATORS>([&](int each, int i) {
                const int run = each / RUN_PRODUCTS, t = each % RUN_PRODUCTS;
                const int column =
                    wave_column + run * RUN_COLUMNS +
                    matrix::transposed_column<RUN_TILES>(t / COLUMN_ELEMENTS, matrix::row_of(i));
                smem.result.o[row % STAGED + matrix::column_of(i)]
                             [column * COLUMN_ELEMENTS + t % COLUMN_ELEMENTS] =
                    acc_o[run][t][r].at[i] * value_scale;
            });
        });
    }
};

} // namespace hipkv

#endif
