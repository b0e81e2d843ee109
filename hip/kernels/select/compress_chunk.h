// The compressor's blocks for chunks of any length. A block takes a few consecutive rows: all its
// threads pool each group that ends among them, and it saves their states.
#ifndef HK_KERNELS_SELECT_COMPRESS_CHUNK_H
#define HK_KERNELS_SELECT_COMPRESS_CHUNK_H

#include "kernels/select/compress_tokens.h"
#include "kernels/select/pooling.h"

namespace hipkv {

// So many threads have 128 KiB of values and gates in flight, a quarter of V4's longest softmax.
constexpr int LARGE_THREADS = 512;

// A team of the block's threads covers a row in PASSES of COLUMNS each, BATCH tokens at a time. A
// long softmax is dealt to slices, batch by batch. Every block has as many, so all give the same
// bits.
template <int WIDTH, int BLOCK_THREADS, int BATCH, bool IS_USUAL, int BLOCKS>
struct pooling_block {
    static constexpr int THREADS = BLOCK_THREADS, BLOCKS_PER_UNIT = BLOCKS;
    static constexpr int COLUMNS = THREADS == LARGE_THREADS ? 4 : lesser(WIDTH / THREADS, 4);
    static constexpr int PARTS = WIDTH / COLUMNS, TEAMS = (THREADS + PARTS - 1) / PARTS,
                         PASSES = TEAMS * PARTS / THREADS;
    // A short softmax is one batch. The model that pools pairs has no bias.
    static constexpr bool IS_SHORT = IS_USUAL && THREADS < LARGE_THREADS, HAS_BIAS = BATCH > 2;
    static constexpr int MOST_SPAN = IS_SHORT ? BATCH : 2 * HIPKV_MAX_KPOOL_SIZE;
    static constexpr int SLICES = IS_SHORT || WIDTH == HIPKV_INDEXER_DIM ? 1 : 4;

    block_plan<MOST_SPAN, THREADS> plan;
    source sources[MOST_SPAN];
    gated_sum partials[SLICES][SLICES > 1 ? WIDTH : 1];
    alignas(piece) float pooled[WIDTH];

    HK_DEVICE void pool_slice(const hk_compress_params &p, int slice) {
        const auto column_of = [](int pass) {
            return (thread_index() % PARTS + pass * THREADS) * COLUMNS;
        };
        gated_sum totals[PASSES][COLUMNS];
        for_each<PASSES, COLUMNS>([&](int pass, int c) { totals[pass][c] = no_tokens(); });
        NO_UNROLL
        for (int first = slice * BATCH; first < (IS_SHORT ? 1 : p.span); first += SLICES * BATCH) {
            token_columns<COLUMNS> loaded[BATCH][PASSES];
            for_each<BATCH>([&](int i) {
                const int index = first + i;
                load_token<IS_USUAL, HAS_BIAS, THREADS * COLUMNS>(
                    loaded[i], p, sources[index], index,
                    column_of(0) + (index < p.ratio ? 0 : WIDTH));
            });
            for_each<PASSES, COLUMNS>([&](int pass, int c) {
                add_parts<BATCH, IS_SHORT>(totals[pass][c], [&](int i) {
                    return gated_sum{loaded[i][pass].gate(c), 1, loaded[i][pass].values.at[c]};
                });
            });
        }
        for_each<PASSES>([&](int pass) {
            floats<COLUMNS> means;
            for_each<COLUMNS>([&](int c) {
                if constexpr (SLICES == 1)
                    means.at[c] = quick_mean_of(totals[pass][c]);
                else
                    partials[slice][column_of(pass) + c] = totals[pass][c];
            });
            if constexpr (SLICES == 1)
                store(&pooled[column_of(pass)], means);
        });
    }

    HK_DEVICE void join_slices() {
        for_each<WIDTH / THREADS>([&](int pass) {
            const int column = pass * THREADS + thread_index();
            gated_sum total = partials[0][column];
            add_parts<SLICES - 1>(total, [&](int i) { return partials[i + 1][column]; });
            pooled[column] = quick_mean_of(total);
        });
        block_barrier();
    }

    HK_DEVICE void compress_group(const hk_compress_params &p, int32_t first_row, int own) {
        NO_UNROLL
        for (int index = thread_index(); index < greater(p.span, BATCH); index += THREADS) {
            sources[index] = plan.source_of(p, first_row, own, index);
            if (MOST_SPAN <= THREADS)
                break;
        }
        block_barrier();
        NO_UNROLL
        for (int first = 0; first < SLICES; first += TEAMS)
            pool_slice(read_anew(p), first + (TEAMS > 1 ? thread_index() / PARTS : 0));
        block_barrier();
        if constexpr (SLICES > 1)
            join_slices();
        if (uniform_wave_index() == 0)
            fetch_row<WIDTH, IS_USUAL>(read_anew(p), first_row + own, plan.record(p, own))
                .write(read_anew(p).writer, pooled);
    }

    HK_DEVICE void run(const hk_compress_params &p, int64_t block) {
        const int32_t first_row = (int32_t)block * p.block_rows;
        plan.template read<true>(p, first_row, p.jobs);
        block_barrier();
        auto groups =
            (uint32_t)wave_ballot(p.jobs != HK_SAVE_STATES && lane_index() < p.block_rows &&
                                  plan.is_pooled(p, lane_index()));
        NO_UNROLL
        for (; groups; groups &= groups - 1)
            compress_group(read_anew(p), first_row, lowest_bit(groups));
        if (p.jobs & HK_SAVE_STATES)
            save_states<WIDTH, THREADS, IS_USUAL, HAS_BIAS>(read_anew(p), plan, first_row);
    }
};

// For a launch that only saves. Most of its blocks find nothing to do, so many must fit a unit.
template <int WIDTH>
struct saving_block {
    static constexpr int THREADS = 256, BLOCKS_PER_UNIT = 1;

    block_plan<2 * HIPKV_MAX_KPOOL_SIZE, THREADS> plan;

    HK_DEVICE void run(const hk_compress_params &p, int64_t block) {
        const int32_t first_row = (int32_t)block * p.block_rows;
        plan.template read<true>(p, first_row, HK_SAVE_STATES);
        block_barrier();
        save_states<WIDTH, THREADS, true, true>(p, plan, first_row);
    }
};

} // namespace hipkv

#endif
