// The epilogue of the CDNA loops in which each of four waves has 16 rows of its own. A wave passes
// them through shared memory by itself, so that eight neighbouring lanes store a run of one row.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_EPILOGUE_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_EPILOGUE_H

#include "kernels/attention/loops/cdna_sums.h"

namespace hipkv {

struct wave_results {
    static constexpr int WAVES = 4, COLUMNS = 128;
    float o[WAVES][16][COLUMNS + 4];
};

template <typename Steps>
HK_DEVICE void store_wave_rows(const hk_attention_params &params, const kv_split &split,
                               const Steps &steps, float code_scale, wave_results &results) {
    constexpr int COLUMNS = wave_results::COLUMNS, PARTS = Steps::RUN_COLUMNS / COLUMNS;
    constexpr int ROW_LANES = 8, PASSES = 2, STEP = 4 * ROW_LANES;
    const query_row row = query_row_of(params, split, 16 * wave_index() + matrix::operand_row());
    const float sink = load_sink(params, row.head);
    float factors[Steps::RUNS];
    const hk_softmax whole = steps.finish(code_scale, factors);
    block_barrier();
    if (!wave_any(row.head < params.heads))
        return;
    if (matrix::operand_part() == 0)
        store_softmax(params, row, whole);

    const row_target own = target_of(params, row, whole, sink);
    const unsigned lane = lane_index(), first_column = 4 * (lane % ROW_LANES);
    const auto row_in = [&](int pass) { return 64 / ROW_LANES * pass + lane / ROW_LANES; };
    auto &staged = results.o[wave_index()];
    for_each<Steps::RUNS, PARTS>([&](int run, int part) {
        const int first = run * Steps::RUN_COLUMNS + part * COLUMNS;
        wave_barrier();
        steps.for_each_quad(run, [&](int column, quad four) {
            for (float &sum : four.at)
                sum *= factors[run];
            if (PARTS == 1 || (unsigned)(column - first) < COLUMNS)
                store(&staged[matrix::operand_row()][column - first], four);
        });
        wave_barrier();
        NO_UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            if (first + COLUMNS == HK_MAX_VALUE_WIDTH && __builtin_expect(params.has_angles, 0)) {
                undo_rotation_of_run<COLUMNS>(
                    params.angles,
                    position_of_row(params, split, 16 * wave_index() + RUN_ROWS * pass),
                    staged + RUN_ROWS * pass);
                wave_barrier();
            }
            const row_target target = {wave_shuffle(own.to, row_in(pass)),
                                       wave_shuffle(own.factor, row_in(pass))};
            quad held[COLUMNS / STEP];
            for_each<COLUMNS / STEP>([&](int i) {
                held[i] = load<quad>(&staged[row_in(pass)][first_column + i * STEP]);
            });
            if (target.to)
                store_o<STEP>(params, out_dtype_of<typename Steps::codec>(params),
                              split.partial < 0, target, first + first_column, held);
        }
    });
}

} // namespace hipkv

#endif
