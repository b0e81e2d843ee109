// The compressor. A block takes a few consecutive rows: all its threads pool each group that ends
// among them, and it saves their states. Tokens of the same call are read from its inputs, so no
// block waits for another.
#include "params/select/compress.h"

#include "device/entry.h"
#include "kernels/select/compress_plan.h"
#include "kernels/select/pooling.h"

namespace hipkv {
namespace {

// In fp32 a wave's quads, unlike its pieces, are one dense access.
constexpr int QUAD_WIDTH = 4;
using quad = packet<float, QUAD_WIDTH>;

template <bool IS_PACKED>
HK_DEVICE quad load_quad(const char *row, hipkv_dtype dtype, int64_t stride, int column) {
    if (IS_PACKED)
        return load<quad>(row + column * sizeof(float));
    const bool is_fp32 = dtype == HIPKV_FP32;
    quad loaded;
    for_each<QUAD_WIDTH>([&](int i) {
        const char *at = row + (column + i) * stride;
        const uint32_t bits = is_fp32 ? load<uint32_t>(at) : load<uint16_t>(at);
        loaded.at[i] = either(is_fp32, bits_as<float>(bits),
                              either(dtype == HIPKV_BF16, unpack_16bit(HIPKV_BF16, bits, 0),
                                     unpack_16bit(HIPKV_FP16, bits, 0)));
    });
    return loaded;
}

template <bool IS_PACKED>
HK_DEVICE void store_state(const hk_view &states, hk_division place, int column,
                           const quad &values) {
    char *row = state_at(states, place);
    if (IS_PACKED)
        return store(row + column * sizeof(float), values);
    for_each<QUAD_WIDTH>(
        [&](int i) { store(row + (column + i) * states.strides[2], values.at[i]); });
}

// The bias is added later, so that no load waits for another.
struct token_quads {
    quad values, gates, bias;

    HK_DEVICE float gate(int i) const { return gates.at[i] + bias.at[i]; }
};

template <bool IS_PACKED>
HK_DEVICE token_quads load_token(const hk_compress_params &p, const source &from, int position,
                                 int column) {
    token_quads loaded;
    for_each<QUAD_WIDTH>([&](int i) {
        loaded.values.at[i] = 0;
        loaded.gates.at[i] = -FLOAT_INFINITY;
        loaded.bias.at[i] = -0.0F;
    });
    const auto load_either = [&](const hk_view &rows, const hk_view &states, int64_t offset) {
        const bool is_saved = from.kind == IN_STATE;
        return load_quad<IS_PACKED>(p.values.data + offset,
                                    either(is_saved, states.dtype, rows.dtype),
                                    either(is_saved, states.strides[2], rows.strides[1]), column);
    };
    if (from.kind != NOWHERE) {
        loaded.values = load_either(p.values, p.value_states, from.values);
        loaded.gates = load_either(p.gates, p.gate_states, from.gates);
    }
    if (from.kind == IN_ROWS && p.gate_bias.data)
        loaded.bias = load_quad<IS_PACKED>(element_at(p.gate_bias, position & (p.ratio - 1)),
                                           p.gate_bias.dtype, p.gate_bias.strides[1], column);
    return loaded;
}

// So many threads have 128 KiB of values and gates in flight, a quarter of V4's longest softmax.
constexpr int LARGE_THREADS = 512;

// A slice of the block's threads covers a row with PASSES quads each, BATCH tokens at a time.
template <int WIDTH, int BLOCK_THREADS, int BATCH, bool IS_USUAL>
struct pooling_block {
    static constexpr int THREADS = BLOCK_THREADS, QUADS = WIDTH / QUAD_WIDTH;
    static constexpr int SLICES = (THREADS + QUADS - 1) / QUADS, PASSES = SLICES * QUADS / THREADS;

    static constexpr int MOST_SPAN =
        IS_USUAL && THREADS < LARGE_THREADS ? HK_COMPRESS_SHORT_SPAN : 2 * HIPKV_MAX_KPOOL_SIZE;

    block_plan<MOST_SPAN> plan;
    source sources[MOST_SPAN];
    gated_sum partials[SLICES][SLICES > 1 ? WIDTH : 1];
    alignas(piece) float pooled[WIDTH];

    // A wave has a stretch of one row at a time. The first wave comes last, since it writes the
    // pooled rows.
    HK_DEVICE void save_states(const hk_compress_params &p, int64_t first_row) const {
        constexpr int WAVES = THREADS / WAVE_SIZE, STEP = WAVE_SIZE * QUAD_WIDTH;
        // Each strided element has an address of its own, so fewer fit in the registers.
        constexpr int TOGETHER = lesser(((IS_USUAL ? 2 : 1) * WIDTH + STEP - 1) / STEP, 4);
        const int columns = p.span > p.ratio ? 2 * WIDTH : WIDTH;
        const int log2_stretches = columns > TOGETHER * STEP;
        NO_UNROLL
        for (int item = WAVES - 1 - wave_index(); item >> log2_stretches < p.block_rows;
             item += WAVES) {
            const int own = item >> log2_stretches;
            const int32_t slot = plan.saved_slot(p, own);
            if (slot < 0)
                continue;
            const int first = (item & log2_stretches) * TOGETHER * STEP + lane_index() * QUAD_WIDTH;
            const source from = source_in_rows(p, first_row + own);
            const hk_division place = hk_divide(slot, p.page_size);
            token_quads loaded[TOGETHER];
            for_each<TOGETHER>([&](int i) {
                loaded[i] = load_token<IS_USUAL>(p, from, plan.record(p, own).own.position,
                                                 (first + i * STEP) & (columns - 1));
            });
            for_each<TOGETHER>([&](int i) {
                if (first + i * STEP >= columns)
                    return;
                quad gates;
                for_each<QUAD_WIDTH>([&](int c) { gates.at[c] = loaded[i].gate(c); });
                store_state<IS_USUAL>(p.value_states, place, first + i * STEP, loaded[i].values);
                store_state<IS_USUAL>(p.gate_states, place, first + i * STEP, gates);
            });
        }
    }

    HK_DEVICE void pool_slice(const hk_compress_params &p) {
        const int slice = thread_index() / QUADS;
        const auto column_of = [](int pass) {
            return (thread_index() % QUADS + pass * THREADS) * QUAD_WIDTH;
        };
        gated_sum totals[PASSES][QUAD_WIDTH];
        for_each<PASSES, QUAD_WIDTH>([&](int pass, int c) { totals[pass][c] = no_tokens(); });
        NO_UNROLL
        for (int first = slice * BATCH; first < p.span; first += SLICES * BATCH) {
            token_quads loaded[PASSES][BATCH];
            for_each<PASSES, BATCH>([&](int pass, int i) {
                const int index = first + i;
                loaded[pass][i] = load_token<IS_USUAL>(
                    p, sources[index], index, column_of(pass) + (index < p.ratio ? 0 : WIDTH));
            });
            for_each<PASSES, QUAD_WIDTH>([&](int pass, int c) {
                add_parts<BATCH>(totals[pass][c], [&](int i) {
                    return gated_sum{loaded[pass][i].gate(c), 1, loaded[pass][i].values.at[c]};
                });
            });
        }
        for_each<PASSES, QUAD_WIDTH>([&](int pass, int c) {
            if constexpr (SLICES == 1)
                pooled[column_of(pass) + c] = mean_of(totals[pass][c]);
            else
                partials[slice][column_of(pass) + c] = totals[pass][c];
        });
    }

    HK_DEVICE void compress_group(const hk_compress_params &p, int64_t first_row, int own) {
        NO_UNROLL
        for (int index = thread_index(); index < greater(p.span, BATCH); index += THREADS)
            sources[index] = plan.source_of(p, first_row, own, index);
        block_barrier();
        pool_slice(p);
        block_barrier();
        if constexpr (SLICES > 1) {
            for_each<(WIDTH + THREADS - 1) / THREADS>([&](int pass) {
                const int column = thread_index() + pass * THREADS;
                if (column >= WIDTH)
                    return;
                gated_sum total = partials[0][column];
                add_parts<SLICES - 1>(total, [&](int i) { return partials[i + 1][column]; });
                pooled[column] = mean_of(total);
            });
            block_barrier();
        }
        if (wave_index() > 0)
            return;
        using share = row_share<WIDTH>;
        share row(thread_index_anew());
        for_each<share::PIECES>(
            [&](int i) { row.pieces[i] = load<piece>(&pooled[row.column(i)]); });
        const bool has_row = thread_index() < share::LANES;
        const row_target target = target_of(p, (int32_t)first_row + own, plan.record(p, own));
        write_row<IS_USUAL>(
            read_anew(p).writer,
            {has_row ? target.row : -1, has_row ? target.slot : -1, target.rope_position}, row);
    }
};

// Only one wave writes the row, so a block has no more threads than its loads need. For the
// indexer's width, the first two are the same block.
template <int WIDTH>
using pair_block = pooling_block<WIDTH, 64, WIDTH == HIPKV_INDEXER_DIM ? 4 : 2, true>;
template <int WIDTH, bool IS_USUAL>
using small_block = pooling_block<WIDTH, WIDTH == HIPKV_INDEXER_DIM ? 64 : 128, 4, IS_USUAL>;
template <int WIDTH>
using large_block = pooling_block<WIDTH, LARGE_THREADS, 8, true>;

template <int WIDTH>
constexpr int UNGATED_THREADS = HK_COMPRESS_UNGATED_ROWS * row_share<WIDTH>::LANES;

template <typename Block>
__global__ void HK_LAUNCH_BOUNDS(Block::THREADS, 1)
    compress(HK_KERNEL_ARGUMENT hk_compress_params p, int64_t first_block) {
    const int64_t first_row = begin_block(p, first_block) * p.block_rows;
    Block &block = shared_memory<Block>();
    block.plan.template read<Block::THREADS>(p, first_row);
    block_barrier();
    auto pooled =
        (uint32_t)wave_ballot(lane_index() < p.block_rows && block.plan.is_pooled(p, lane_index()));
    NO_UNROLL
    for (; pooled; pooled &= pooled - 1)
        block.compress_group(p, first_row, lowest_bit(pooled));
    if (p.jobs & HK_SAVE_STATES)
        block.save_states(p, first_row);
}

template <int WIDTH, bool IS_USUAL>
__global__ void HK_LAUNCH_BOUNDS(UNGATED_THREADS<WIDTH>, 1)
    compress_ungated(HK_KERNEL_ARGUMENT hk_compress_params p, int64_t first_block) {
    using share = row_share<WIDTH>;
    const int64_t index =
        begin_block(p, first_block) * HK_COMPRESS_UNGATED_ROWS + thread_index() / share::LANES;
    hk_view values = p.values;
    values.is_packed |= IS_USUAL;
    share row(thread_index());
    // With a ratio of 1 every row is wanted, so its loads need not wait for the record.
    raw_piece raws[share::PIECES];
    const auto load_row = [&](bool is_wanted) {
        for_each<share::PIECES>([&](int i) {
            raws[i] = load_raw<false>(place_in_row(values, 1, index * values.strides[0],
                                                   row.column(i), is_wanted ? PIECE_WIDTH : 0));
        });
    };
    if (p.ratio == 1)
        load_row(index < p.rows.count);
    const token_record record = record_of(p, index);
    const bool is_wanted = ends_group(p, record.own);
    if (!wave_any(is_wanted))
        return;
    if (p.ratio > 1)
        load_row(is_wanted);
    const row_target target =
        is_wanted ? target_of(p, (int32_t)index, record) : row_target{-1, -1, -1};
    for_each<share::PIECES>(
        [&](int i) { row.pieces[i] = decode_unscaled<false>(values.dtype, raws[i]); });
    write_row<IS_USUAL>(p.writer, target, row);
}

} // namespace
} // namespace hipkv

#define POOLING_KERNEL(name, ...)                                                                  \
    HK_KERNEL(name, (hipkv::__VA_ARGS__::THREADS), sizeof(hipkv::__VA_ARGS__),                     \
              hipkv::compress<hipkv::__VA_ARGS__>)
#define UNGATED_KERNEL(name, width, is_usual)                                                      \
    HK_KERNEL(name, hipkv::UNGATED_THREADS<width>, 0, hipkv::compress_ungated<width, is_usual>)
#define KERNELS_OF(width)                                                                          \
    {POOLING_KERNEL("compress_pairs", pair_block<width>),                                          \
     POOLING_KERNEL("compress", small_block<width, true>),                                         \
     POOLING_KERNEL("compress_long", large_block<width>),                                          \
     POOLING_KERNEL("compress_any", small_block<width, false>),                                    \
     UNGATED_KERNEL("compress_ungated", width, true),                                              \
     UNGATED_KERNEL("compress_ungated_any", width, false)}
hk_compress_kernels hk_compress_mla_kernels = KERNELS_OF(HK_COMPRESS_MLA_WIDTH);
hk_compress_kernels hk_compress_indexer_kernels = KERNELS_OF(HIPKV_INDEXER_DIM);
