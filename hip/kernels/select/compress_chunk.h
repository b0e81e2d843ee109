// The compressor's blocks for chunks of any length. A block takes a few consecutive rows: all its
// threads pool each group that ends among them, and it saves their states.
#ifndef HK_KERNELS_SELECT_COMPRESS_CHUNK_H
#define HK_KERNELS_SELECT_COMPRESS_CHUNK_H

#include "kernels/select/compress_tokens.h"
#include "kernels/select/pooling.h"

namespace hipkv {

// So many threads have 128 KiB of values and gates in flight, a quarter of V4's longest softmax.
constexpr int LARGE_THREADS = 512;
constexpr int CLUSTER_BLOCKS = 1 << HK_COMPRESS_LOG2_CLUSTER;

// A team of the block's threads covers a row in PASSES of COLUMNS each, BATCH tokens at a time. A
// long softmax is dealt to slices, batch by batch. Every block has as many, so all give the same
// bits. The blocks of a CLUSTER have the same rows: each pools a part of the columns, and the first
// writes the row.
template <int WIDTH, int BLOCK_THREADS, int BATCH, bool IS_USUAL, int BLOCKS, int CLUSTER = 1>
struct pooling_block {
    static constexpr int THREADS = BLOCK_THREADS, BLOCKS_PER_UNIT = BLOCKS;
    static constexpr bool IS_AVAILABLE = CLUSTER == 1 || HAS_CLUSTERS,
                          IS_LARGE = THREADS * CLUSTER == LARGE_THREADS;
    static constexpr int OWN_WIDTH = WIDTH / CLUSTER,
                         COLUMNS = IS_LARGE ? 4 : lesser(WIDTH / THREADS, 4);
    static constexpr int PARTS = OWN_WIDTH / COLUMNS, TEAMS = (THREADS + PARTS - 1) / PARTS,
                         PASSES = TEAMS * PARTS / THREADS;
    // A short softmax is one batch. The model that pools pairs has no bias.
    static constexpr bool IS_SHORT = IS_USUAL && !IS_LARGE, HAS_BIAS = BATCH > 2;
    static constexpr int SAVED_AT_ONCE = IS_SHORT && WIDTH == HIPKV_INDEXER_DIM ? 4 : 1;
    static constexpr int MOST_ROWS = CLUSTER > 1 ? (int)HK_COMPRESS_MOST_CLUSTER_ROWS
                                                 : HK_COMPRESS_MOST_BLOCK_ROWS(THREADS);
    static constexpr int MOST_SPAN = IS_SHORT ? BATCH : 2 * HIPKV_MAX_KPOOL_SIZE;
    static constexpr int SLICES = IS_SHORT || WIDTH == HIPKV_INDEXER_DIM ? 1 : 4;

    block_plan<MOST_SPAN, MOST_ROWS, THREADS> plan;
    source sources[MOST_SPAN];
    gated_sum partials[SLICES][SLICES > 1 ? OWN_WIDTH : 1];
    alignas(piece) float pooled[OWN_WIDTH];

    static HK_DEVICE int rank() { return (int)(block_index_in_launch() % CLUSTER); }

    template <typename AfterLoads>
    HK_DEVICE void pool_slice(const hk_compress_params &p, int slice, AfterLoads after_loads) {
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
                    rank() * OWN_WIDTH + column_of(0) + (index < p.ratio ? 0 : WIDTH));
            });
            after_loads();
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
        for_each<OWN_WIDTH / THREADS>([&](int pass) {
            const int column = pass * THREADS + thread_index();
            gated_sum total = partials[0][column];
            add_parts<SLICES - 1>(total, [&](int i) { return partials[i + 1][column]; });
            pooled[column] = quick_mean_of(total);
        });
        if constexpr (CLUSTER > 1)
            cluster_barrier_for_own_stores();
        else
            block_barrier();
    }

    HK_DEVICE row_share<WIDTH> pooled_row() const {
        row_share<WIDTH> row(thread_index_anew());
        for_each<row_share<WIDTH>::PIECES>([&](int i) {
            const float *from = &pooled[row.column(i) % OWN_WIDTH];
            const int owner = row.column(i) / OWN_WIDTH;
            row.pieces[i] =
                CLUSTER == 1
                    ? load<piece>(&pooled[row.column(i)])
                    : bits_as<piece>(packet<bytes16, 2>{
                          {load_from_cluster(from, owner), load_from_cluster(from + 4, owner)}});
        });
        return row;
    }

    HK_DEVICE void compress_group(const hk_compress_params &p, int32_t first_row, int own) {
        NO_UNROLL
        for (int index = thread_index(); index < greater(p.span, BATCH); index += THREADS) {
            sources[index] = plan.source_of(p, first_row, own, index);
            if (MOST_SPAN <= THREADS)
                break;
        }
        block_barrier();
        const bool is_writer = uniform_wave_index() == 0 && rank() == 0;
        pending_row<WIDTH, IS_USUAL> pending = {};
        // A short softmax leaves the registers to ask for this right after its tokens. Later it
        // would queue behind other blocks' tokens.
        const auto fetch = [&] {
            pending =
                fetch_row<WIDTH, IS_USUAL>(read_anew(p), first_row + own, plan.record(p, own));
        };
        NO_UNROLL
        for (int first = 0; first < SLICES; first += TEAMS)
            pool_slice(read_anew(p), first + (TEAMS > 1 ? thread_index() / PARTS : 0), [&] {
                if (IS_SHORT && is_writer)
                    fetch();
            });
        block_barrier();
        if constexpr (SLICES > 1)
            join_slices();
        if (is_writer) {
            if (!IS_SHORT)
                fetch();
            pending.write(read_anew(p).writer, pooled_row());
        }
        // No block may leave, or pool anew, before the first has read its part.
        if constexpr (CLUSTER > 1) {
            cluster_arrive();
            cluster_wait();
        }
    }

    HK_DEVICE void run(const hk_compress_params &p, int64_t block) {
        const int32_t first_row = (int32_t)(block / CLUSTER) * p.block_rows;
        plan.template read<true>(p, first_row, p.jobs);
        block_barrier();
        NO_UNROLL
        for (int first = 0; first < MOST_ROWS; first += 32) {
            const int own = first + lane_index();
            auto groups = (uint32_t)wave_ballot(p.jobs != HK_SAVE_STATES && own < p.block_rows &&
                                                plan.is_pooled(p, own));
            if (groups)
                wait_for_previous_kernel();
            NO_UNROLL
            for (; groups; groups &= groups - 1)
                compress_group(read_anew(p), first_row, first + lowest_bit(groups));
        }
        if (p.jobs & HK_SAVE_STATES)
            save_states<WIDTH, IS_USUAL, HAS_BIAS, SAVED_AT_ONCE>(
                read_anew(p), plan, first_row, CLUSTER * THREADS / WAVE_SIZE,
                rank() * THREADS / WAVE_SIZE + wave_index());
    }
};

// For a launch that only saves. Most rows need nothing, so each lane of a wave looks at one. A
// request's last rows go to different waves.
template <int WIDTH>
struct saving_block {
    static constexpr int THREADS = hk_traits_of(0).wave_size, BLOCKS_PER_UNIT = 1;
    static constexpr bool IS_AVAILABLE = true;

    HK_DEVICE void run(const hk_compress_params &p, int64_t block) {
        const int64_t blocks = (p.rows.count - 1) / p.block_rows + 1;
        const int64_t row =
            thread_index() < p.block_rows ? block + thread_index() * blocks : p.rows.count;
        const token own = record_of<true>(p, row).own;
        const int32_t slot = saved_slot(p, own, record_of<false>(p, row + p.page_size.value).own);
        NO_UNROLL
        for (auto lanes = (uint32_t)wave_ballot(slot >= 0); lanes; lanes &= lanes - 1) {
            const int lane = lowest_bit(lanes);
            NO_UNROLL
            for (int half = 0; half <= has_overlap(p); half++) {
                saved_half<WIDTH, true, true> saved;
                saved.fetch(p, wave_shuffle((int32_t)row, lane), wave_shuffle(own.position, lane),
                            wave_shuffle(slot, lane), half);
                saved.save(p);
            }
        }
    }
};

} // namespace hipkv

#endif
