// The epilogue of the CDNA loops in which each of four waves has 16 rows of its own.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_EPILOGUE_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_EPILOGUE_H

#include "kernels/attention/loops/cdna_sums.h"
#include "kernels/attention/result_tile.h"

namespace hipkv {

template <typename Codec>
using wave_result = result_tile<16, Codec::VALUE_WIDTH, 4>;

template <typename Steps>
HK_DEVICE void store_wave_rows(const hk_attention_params &params, const kv_split &split,
                               const Steps &steps, float code_scale,
                               wave_result<typename Steps::codec> &result) {
    constexpr int WAVES = 4, THREADS = 64 * WAVES;
    const int wave = wave_index(), row = 16 * wave + matrix::operand_row();
    const float sink = load_sink(params, query_row_of(params, split, row).head);
    float factors[Steps::RUNS];
    const hk_softmax whole = steps.finish(code_scale, factors);
    NO_UNROLL
    for (int turn = 0;
         turn < WAVES && (turn == 0 || query_row_of(params, split, 16 * turn).head < params.heads);
         turn++) {
        block_barrier();
        if (wave == turn) {
            for_each<Steps::RUNS>([&](int run) {
                steps.for_each_quad(run, [&](int column, quad four) {
                    for (float &sum : four.at)
                        sum *= factors[run];
                    store(&result.o[matrix::operand_row()][column], four);
                });
            });
            if (lane_index() < 16)
                result.finish_row(params, split, row, whole, sink);
        }
        result.template store_rows<THREADS>(params, out_dtype_of<typename Steps::codec>(params),
                                            split, 16 * turn);
    }
}

} // namespace hipkv

#endif
