// A wave that computes only gemm_pv, for 128 columns of all 64 rows. So each value is read and
// transposed once in a block. It holds a tile's values in registers until their weights come, and
// the tile's shared memory is free by then. cdna_many_rows.h draws the order.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_VALUE_WAVE_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_VALUE_WAVE_H

#include "kernels/attention/loops/cdna_epilogue.h"
#include "kernels/attention/loops/cdna_steps.h"

namespace hipkv {

// keep_in_place for words that one read has filled. Pinned one by one, they would be copied.
template <typename Word, int N>
HK_DEVICE void keep_together(packet<Word, N> &words) {
    auto all = matrix::as_vector<Word>(words);
    keep_in_place(all);
    words = bits_as<packet<Word, N>>(all);
}

template <typename Steps, bool HAS_VALUE_WAVES = true>
struct wave_handover {};

// What the score waves pass to the value waves. There are four of each.
template <typename Steps>
struct wave_handover<Steps, true> {
    static constexpr int WAVES = 4, RUNS = Steps::HAS_SCALES ? WAVES : 1;
    // A weight stays in the lane that had its score.
    alignas(16) typename Steps::weights p[RUNS][WAVES][64];
    float factors[16 * WAVES]; // what O is multiplied by before it gains those
    row_target targets[16 * WAVES];
    int32_t positions[16 * WAVES / RUN_ROWS]; // of the RoPE to undo
    float last_factors[WAVES][16 * WAVES];

    static HK_DEVICE int score_wave() { return wave_index() - WAVES; }

    HK_DEVICE void set_weights(int run, const typename Steps::weights &own) {
        store(&p[run][score_wave()][lane_index()], bits_as<bytes16>(own));
    }

    HK_DEVICE void set_factor(float factor) {
        factors[16 * score_wave() + matrix::operand_row()] = factor;
    }

    // For the turn before the first tile.
    HK_DEVICE void clear() {
        for_each<RUNS>([&](int run) { set_weights(run, {}); });
        set_factor(1);
    }

    // A score wave's epilogue.
    HK_DEVICE void finish_rows(const hk_attention_params &params, const kv_split &split,
                               const Steps &steps, float code_scale) {
        const int own = 16 * score_wave() + matrix::operand_row();
        const query_row row = query_row_of(params, split, own);
        const float sink = load_sink(params, row.head);
        float of_runs[Steps::RUNS];
        const hk_softmax whole = steps.finish(code_scale, of_runs);
        if (matrix::operand_part() == 0) {
            store_softmax(params, row, whole);
            targets[own] = target_of(params, row, whole, sink);
            if (__builtin_expect(params.has_angles, 0) && own % RUN_ROWS == 0)
                positions[own / RUN_ROWS] = position_of_row(params, split, own);
            for_each<WAVES>([&](int run) { last_factors[run][own] = of_runs[run]; });
        }
        block_barrier();
    }
};

template <typename Steps>
struct cdna_value_wave {
    using handover = wave_handover<Steps>;
    using block = typename Steps::block;
    static constexpr int ROW_TILES = handover::WAVES, TILES = block::TILES, KEY_TILES = 2,
                         COLUMNS = Steps::RUN_COLUMNS;
    static_assert(Steps::RUNS == ROW_TILES && Steps::RUN_READS == KEY_TILES);
    // So many products wait for the next turn, and run while its reads are on their way.
    static constexpr int PRODUCTS = KEY_TILES * ROW_TILES * TILES, LATE = 24;

    HK_DEVICE explicit cdna_value_wave(const handover &scores) : from(scores) {}

    // One turn, from [K ready] on. It calls read_next(k) for each 16 keys, and then free_tile().
    template <bool IS_LAST = false, typename Read, typename Free>
    HK_DEVICE void gemm_pv(Read read_next, Free free_tile) {
        const float factor = from.factors[lane_index()];
        for_each<ROW_TILES - LATE / TILES>([&](int rows) { read_weights(rows); });
        keep_instruction_order();
        spell_out<LATE>([&](int i) {
            const int product = PRODUCTS - LATE + i;
            multiply(product);
            if (i == 2)
                read_next(0);
            if ((i + 1) % TILES == 0)
                read_weights(product / TILES % ROW_TILES);
            keep_instruction_order();
            if (i >= LATE - TILES)
                transpose(1, i % TILES);
            keep_instruction_order();
        });
        read_next(1);
        keep_instruction_order();
        if (__builtin_expect(wave_any(factor != 1), 0))
            rescale();
        for_each<ROW_TILES>([&](int rows) { keep_together(p[rows]); });
        free_tile();
        spell_out<PRODUCTS - LATE>([&](int product) {
            multiply(product);
            if (!IS_LAST && product >= PRODUCTS - LATE - TILES)
                transpose(0, product % TILES);
            keep_instruction_order();
        });
    }

    // The turn after the last tile.
    HK_DEVICE void finish() {
        gemm_pv<true>([](int) {}, [] {});
        for_each<LATE>([&](int i) { multiply(PRODUCTS - LATE + i); });
        for_each<ROW_TILES>([&](int rows) { keep_sums(rows); });
    }

    template <typename Tile>
    HK_DEVICE void read_values(Tile &keys, int k) {
        values[k] = Steps::read_values(keys, 2 * run, k).at[0];
    }

    HK_DEVICE void store_rows(const hk_attention_params &params, const kv_split &split,
                              wave_results &results) {
        constexpr int ROW_LANES = 8, STEP = 4 * ROW_LANES;
        const unsigned first_column = 4 * (lane_index() % ROW_LANES);
        auto &staged = results.o[run];
        block_barrier();
        for_each<ROW_TILES>([&](int rows) {
            const int own = 16 * rows + matrix::operand_row();
            if (!wave_any(from.targets[own].to != nullptr))
                return;
            keep_sums(rows);
            const float factor = from.last_factors[run][own];
            wave_barrier();
            sums.for_each_quad(rows, [&](int column, quad four) {
                for (float &sum : four.at)
                    sum *= factor;
                store(&staged[matrix::operand_row()][column - rows * COLUMNS], four);
            });
            wave_barrier();
            // Eight neighbouring lanes store a run of one row.
            NO_UNROLL
            for (int first = 0; first < 16; first += 64 / ROW_LANES) {
                if (__builtin_expect(params.has_angles, 0) && run == Steps::RUNS - 1) {
                    undo_rotation_of_run<COLUMNS>(read_anew(params).angles,
                                                  from.positions[(16 * rows + first) / RUN_ROWS],
                                                  staged + first);
                    wave_barrier();
                }
                const unsigned row = first + lane_index() / ROW_LANES;
                quad held[COLUMNS / STEP];
                for_each<COLUMNS / STEP>(
                    [&](int i) { held[i] = load<quad>(&staged[row][first_column + i * STEP]); });
                if (const row_target target = from.targets[16 * rows + row]; target.to)
                    store_o<STEP>(params, out_dtype_of<typename Steps::codec>(params),
                                  split.partial < 0, target, run * COLUMNS + first_column, held);
            }
        });
    }

  private:
    const handover &from;
    // As a scalar, it would give each address a second register.
    const int run = thread_index() / 64U;
    typename Steps::sums sums; // with 16 rows in the place of each run
    block values[KEY_TILES] = {};
    uint64_t operands[KEY_TILES][TILES] = {};
    bytes16 p[ROW_TILES] = {};

    // Or the compiler would move them into the order of O's columns, for which there is no room.
    HK_DEVICE void keep_sums(int rows) {
        for (matrix::accumulator &total : sums.acc_o[rows])
            keep_together(total);
    }

    HK_DEVICE void read_weights(int rows) {
        p[rows] = load<bytes16>(&from.p[run % handover::RUNS][rows][lane_index()]);
    }

    HK_DEVICE void multiply(int product) {
        const int k = product / (ROW_TILES * TILES), rows = product / TILES % ROW_TILES,
                  tile = product % TILES;
        matrix::multiply_add_half<Steps::DTYPE>(sums.acc_o[rows][tile],
                                                bits_as<bytes8>(operands[k][tile]),
                                                matrix::half_of(p[rows], k));
    }

    HK_DEVICE void transpose(int k, int tile) {
        // Or the compiler would transpose early, into other registers.
        if (tile == 0)
            for (bytes16 &row : values[k].rows)
                keep_together(row);
        operands[k][tile] = bits_as<uint64_t>(values[k].operand(tile));
        keep_in_place(operands[k][tile]);
    }

    HK_DEVICE void rescale() {
        for_each<ROW_TILES>([&](int rows) {
            const float factor = from.factors[16 * rows + matrix::operand_row()];
            for_each<TILES, 4>([&](int tile, int i) { sums.acc_o[rows][tile].at[i] *= factor; });
            keep_instruction_order();
        });
    }
};

} // namespace hipkv

#endif
