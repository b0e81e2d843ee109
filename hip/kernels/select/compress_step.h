// The compressor's blocks for a small decode step, which takes as long as its longest chain of
// instructions. So each row has two blocks, of which the second saves it. In the first, each token
// has a wave, and one more writes the row.
#ifndef HK_KERNELS_SELECT_COMPRESS_STEP_H
#define HK_KERNELS_SELECT_COMPRESS_STEP_H

#include "kernels/select/compress_tokens.h"
#include "kernels/select/pooling.h"

namespace hipkv {

template <int WIDTH>
struct step_block {
    static constexpr int SPAN = HK_COMPRESS_SHORT_SPAN, TOKEN_THREADS = SPAN * WAVE_SIZE;
    static constexpr int THREADS = (SPAN + 1) * hk_traits_of(0).wave_size, BLOCKS_PER_UNIT = 2;
    static constexpr bool IS_AVAILABLE = true;

    block_plan<SPAN, 1, THREADS> plan;
    alignas(16) float values[SPAN][WIDTH], gates[SPAN][WIDTH];
    alignas(piece) float pooled[WIDTH];

    HK_DEVICE void stage_token(const hk_compress_params &p, int32_t row, int index) {
        constexpr int COLUMNS = lesser(WIDTH / WAVE_SIZE, 4), STEP = COLUMNS * WAVE_SIZE;
        const source from = plan.source_of(p, row, 0, index);
        const int first = lane_index() * COLUMNS;
        token_columns<COLUMNS> loaded[WIDTH / STEP];
        load_token<true, true, STEP>(loaded, p, from, index, (index < p.ratio ? 0 : WIDTH) + first);
        for_each<WIDTH / STEP>([&](int i) {
            store(&values[index][first + i * STEP], loaded[i].values);
            store(&gates[index][first + i * STEP], loaded[i].biased_gates());
        });
    }

    HK_DEVICE void pool() {
        constexpr int COLUMNS = (WIDTH + TOKEN_THREADS - 1) / TOKEN_THREADS;
        const int first = thread_index() * COLUMNS;
        if (first >= WIDTH)
            return;
        for_each<COLUMNS>([&](int c) {
            gated_sum total = no_tokens();
            add_parts<SPAN, true>(total, [&](int i) {
                return gated_sum{gates[i][first + c], 1, values[i][first + c]};
            });
            pooled[first + c] = quick_mean_of(total);
        });
    }

    HK_DEVICE void run(const hk_compress_params &p, int64_t block) {
        const auto row = (int32_t)(block / 2);
        if (block % 2) {
            plan.template read<true>(p, row, HK_SAVE_STATES);
            block_barrier();
            return save_states<WIDTH, true, true>(read_anew(p), plan, row, THREADS / WAVE_SIZE,
                                                  wave_index());
        }
        plan.template read<false>(p, row, HK_POOL_FRESH);
        block_barrier();
        if (!ends_group(p, plan.record(p, 0).own))
            return;
        const int wave = uniform_wave_index();
        pending_row<WIDTH, true> pending = {};
        if (wave < SPAN)
            stage_token(read_anew(p), row, wave);
        else
            pending = fetch_row<WIDTH, true>(read_anew(p), row, plan.record(p, 0));
        block_barrier();
        pool();
        block_barrier();
        if (wave == SPAN)
            pending.write(read_anew(p).writer, pooled);
    }
};

} // namespace hipkv

#endif
