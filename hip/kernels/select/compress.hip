// The compressor. A block takes a few consecutive rows: all its threads pool each group that ends
// among them, and it saves their states. Tokens of the same call are read from its inputs, so no
// block waits for another.
#include "params/select/compress.h"

#include "device/entry.h"
#include "kernels/select/compress_tokens.h"
#include "kernels/select/pooling.h"

namespace hipkv {
namespace {

// So many threads have 128 KiB of values and gates in flight, a quarter of V4's longest softmax.
constexpr int LARGE_THREADS = 512;

// A slice of the block's threads covers a row in PASSES of COLUMNS each, BATCH tokens at a time.
template <int WIDTH, int BLOCK_THREADS, int BATCH, bool IS_USUAL>
struct pooling_block {
    static constexpr int THREADS = BLOCK_THREADS;
    static constexpr int COLUMNS =
        IS_USUAL && THREADS == LARGE_THREADS ? 4 : lesser(WIDTH / THREADS, 4);
    static constexpr int PARTS = WIDTH / COLUMNS, SLICES = (THREADS + PARTS - 1) / PARTS,
                         PASSES = SLICES * PARTS / THREADS;
    static constexpr bool IS_SHORT = IS_USUAL && THREADS < LARGE_THREADS, HAS_BIAS = BATCH > 2;
    static constexpr int MOST_SPAN = IS_SHORT ? BATCH : 2 * HIPKV_MAX_KPOOL_SIZE;

    // A unit has as many blocks as leave each thread the registers for its loads.
    static constexpr int BLOCKS_PER_UNIT = (!IS_SHORT              ? 512
                                            : BATCH * COLUMNS > 16 ? 384
                                                                   : 768) /
                                           THREADS;

    block_plan<MOST_SPAN, THREADS> plan;
    source sources[MOST_SPAN];
    gated_sum partials[SLICES][SLICES > 1 ? WIDTH : 1];
    alignas(piece) float pooled[WIDTH];

    HK_DEVICE void pool_slice(const hk_compress_params &p) {
        const int slice = SLICES > 1 ? thread_index() / PARTS : 0;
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
        if (const int column = thread_index(); column < WIDTH) {
            gated_sum total = partials[0][column];
            add_parts<SLICES - 1>(total, [&](int i) { return partials[i + 1][column]; });
            pooled[column] = quick_mean_of(total);
        }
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
        pool_slice(p);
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
            compress_group(p, first_row, lowest_bit(groups));
        if (p.jobs & HK_SAVE_STATES)
            save_states<WIDTH, THREADS, IS_USUAL, HAS_BIAS>(p, plan, first_row);
    }
};

// A decode step takes as long as its longest chain of instructions. So each row has two blocks, of
// which the second saves it. In the first, each token has a wave, and one more writes the row.
template <int WIDTH>
struct step_block {
    static constexpr int SPAN = HK_COMPRESS_SHORT_SPAN, TOKEN_THREADS = SPAN * WAVE_SIZE;
    static constexpr int THREADS = (SPAN + 1) * hk_traits_of(0).wave_size, BLOCKS_PER_UNIT = 2;

    block_plan<SPAN, THREADS> plan;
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

    HK_DEVICE void run(const hk_compress_params &given, int64_t block) {
        hk_compress_params p = given;
        p.block_rows = 1;
        const auto row = (int32_t)(block / 2);
        if (block % 2) {
            plan.template read<true>(p, row, HK_SAVE_STATES);
            block_barrier();
            return save_states<WIDTH, THREADS, true, true>(p, plan, row);
        }
        plan.template read<false>(p, row, HK_POOL_FRESH);
        block_barrier();
        if (!ends_group(p, plan.record(p, 0).own))
            return;
        const int wave = uniform_wave_index();
        pending_row<WIDTH, true> pending = {};
        if (wave < SPAN)
            stage_token(p, row, wave);
        else
            pending = fetch_row<WIDTH, true>(p, row, plan.record(p, 0));
        block_barrier();
        pool();
        block_barrier();
        if (wave == SPAN)
            pending.write(p.writer, pooled);
    }
};

// Only one wave writes the row, so a block has no more threads than its loads need.
using pair_block = pooling_block<HK_COMPRESS_MLA_WIDTH, hk_traits_of(0).wave_size, 2, true>;
template <int WIDTH, bool IS_USUAL>
using small_block = pooling_block<WIDTH, WIDTH == HIPKV_INDEXER_DIM ? 64 : 128,
                                  IS_USUAL ? HK_COMPRESS_SHORT_SPAN : 4, IS_USUAL>;
using large_block = pooling_block<HK_COMPRESS_MLA_WIDTH, LARGE_THREADS, 8, true>;

template <int WIDTH>
constexpr int UNGATED_THREADS = HK_COMPRESS_UNGATED_ROWS * row_share<WIDTH>::LANES;

template <typename Block>
__global__ void HK_LAUNCH_BOUNDS(Block::THREADS, Block::BLOCKS_PER_UNIT)
    compress(HK_KERNEL_ARGUMENT hk_compress_params p, int64_t first_block) {
    shared_memory<Block>().run(p, begin_block(p, first_block));
}

template <int WIDTH, bool IS_USUAL>
__global__ void HK_LAUNCH_BOUNDS(UNGATED_THREADS<WIDTH>,
                                 IS_USUAL ? 1024 / UNGATED_THREADS<WIDTH> : 1)
    compress_ungated(HK_KERNEL_ARGUMENT hk_compress_params p, int64_t first_block) {
    using share = row_share<WIDTH>;
    const int64_t index =
        begin_block(p, first_block) * HK_COMPRESS_UNGATED_ROWS + thread_index() / share::LANES;
    hk_view values = p.values;
    if constexpr (IS_USUAL) {
        values.is_packed = true;
        values.dtype = values.dtype == HIPKV_FP32 ? HIPKV_FP32 : HIPKV_BF16;
    }
    share row(thread_index());
    // Models want every row or every second, so the loads do not wait for the record.
    raw_piece raws[share::PIECES];
    for_each<share::PIECES>([&](int i) {
        raws[i] = load_raw<false>(place_in_row(values, 1,
                                               lesser(index, p.rows.count - 1) * values.strides[0],
                                               row.column(i), PIECE_WIDTH));
    });
    const token_record record = record_of<true, false>(p, index);
    const bool is_wanted = ends_group(p, record.own);
    if (!wave_any(is_wanted))
        return;
    const row_target target =
        is_wanted ? target_of(p, (int32_t)index, record) : row_target{-1, -1, -1};
    const auto pending = pending_row<WIDTH, IS_USUAL>::fetch(p.writer, target, row);
    for_each<share::PIECES>(
        [&](int i) { row.pieces[i] = decode_unscaled<false>(values.dtype, raws[i]); });
    pending.write(p.writer, row);
}

} // namespace
} // namespace hipkv

#define POOLING_KERNEL(name, ...)                                                                  \
    HK_KERNEL(name, (hipkv::__VA_ARGS__::THREADS), sizeof(hipkv::__VA_ARGS__),                     \
              hipkv::compress<hipkv::__VA_ARGS__>)
#define UNGATED_KERNEL(name, width, is_usual)                                                      \
    HK_KERNEL(name, hipkv::UNGATED_THREADS<width>, 0, hipkv::compress_ungated<width, is_usual>)
#define KERNELS_OF(width, ...)                                                                     \
    {POOLING_KERNEL("compress_step", step_block<width>),                                           \
     POOLING_KERNEL("compress", small_block<width, true>),                                         \
     POOLING_KERNEL("compress_any", small_block<width, false>),                                    \
     UNGATED_KERNEL("compress_ungated", width, true),                                              \
     UNGATED_KERNEL("compress_ungated_any", width, false),                                         \
     __VA_ARGS__}
hk_compress_kernels hk_compress_mla_kernels =
    KERNELS_OF(HK_COMPRESS_MLA_WIDTH, POOLING_KERNEL("compress_pairs", pair_block),
               POOLING_KERNEL("compress_long", large_block));
hk_compress_kernels hk_compress_indexer_kernels = KERNELS_OF(HIPKV_INDEXER_DIM, {}, {});
