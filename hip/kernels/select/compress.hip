// The compressor. A block takes a few consecutive rows: it saves their states, and then all its
// threads pool each group that ends among them. Tokens of the same call are read from its inputs,
// so no block waits for another.
#include "params/select/compress.h"

#include "device/block_table.h"
#include "device/entry.h"
#include "kernels/select/compressed_row.h"
#include "kernels/select/pending_index.h"
#include "kernels/select/pooling.h"

namespace hipkv {
namespace {

// In fp32 a wave's quads, unlike its pieces, are one dense access.
constexpr int QUAD_WIDTH = 4;
using quad = packet<float, QUAD_WIDTH>;

template <bool IS_PACKED>
HK_DEVICE quad load_quad(const hk_view &view, int last, int64_t offset, int column) {
    if (IS_PACKED)
        return load<quad>(view.data + offset + column * sizeof(float));
    const bool is_fp32 = view.dtype == HIPKV_FP32;
    quad loaded;
    for_each<QUAD_WIDTH>([&](int i) {
        const char *at = view.data + offset + (column + i) * view.strides[last];
        const uint32_t bits = is_fp32 ? load<uint32_t>(at) : load<uint16_t>(at);
        loaded.at[i] = either(is_fp32, bits_as<float>(bits),
                              either(view.dtype == HIPKV_BF16, unpack_16bit(HIPKV_BF16, bits, 0),
                                     unpack_16bit(HIPKV_FP16, bits, 0)));
    });
    return loaded;
}

HK_DEVICE int64_t state_offset(const hk_view &states, hk_division place) {
    return place.quotient * states.strides[0] + place.remainder * states.strides[1];
}

template <bool IS_PACKED>
HK_DEVICE void store_state(const hk_view &states, hk_division place, int column,
                           const quad &values) {
    char *row = states.data + state_offset(states, place);
    if (IS_PACKED)
        return store(row + column * sizeof(float), values);
    for_each<QUAD_WIDTH>(
        [&](int i) { store(row + (column + i) * states.strides[2], values.at[i]); });
}

struct token {
    int32_t position; // -1 for padding
    int32_t owner;    // its request, or its ring
    int32_t state_slot;
};

HK_DEVICE token token_of(const hk_compress_params &p, int64_t row) {
    if (row < 0 || row >= live_rows(p.rows))
        return {-1, -1, -1};
    const auto index = (uint32_t)row;
    const pending_index given_slot = fetch_index(p.state_slots.data, 0, p.state_slots, index);
    const pending_index given_position = fetch_index(true, 0, p.positions, index);
    const pending_index request = fetch_index(p.requests.data, (int32_t)row, p.requests, index);
    const int32_t slot = checked_index(read_index(p.state_slots, given_slot), p.num_state_slots,
                                       p.rows, HIPKV_FAULT_SLOT, row);
    const int32_t position = checked_index(slot < 0 ? -1 : read_index(p.positions, given_position),
                                           INT32_MAX, p.rows, HIPKV_FAULT_POSITION, row);
    if (position < 0)
        return {-1, -1, -1};
    if (!p.is_paged)
        return {position, hk_divide(slot, p.page_size).quotient, slot};
    const int32_t owner = checked_index(read_index(p.requests, request), p.state_table.num_requests,
                                        p.rows, HIPKV_FAULT_REQUEST, row);
    return {owner < 0 ? -1 : position, owner, slot};
}

// Whether the token that is `distance` from this one, at a position that is not negative, is that
// far from its row.
HK_DEVICE bool is_among_rows(const hk_compress_params &p, int64_t row, const token &own,
                             int64_t distance) {
    const token other = token_of(p, row + distance);
    return other.owner == own.owner && other.position == own.position + distance;
}

HK_DEVICE int32_t slot_in_ring(const hk_compress_params &p, int32_t ring, int32_t position) {
    return ring * p.page_size.value + hk_divide(position, p.page_size).remainder;
}

struct row_plan {
    token own;
    int32_t saved_slot; // -1 if this launch does not save the row's state
    row_target target;  // of row -1 if this launch pools no group that ends here
};

HK_DEVICE row_plan plan_row(const hk_compress_params &p, int64_t row) {
    const hk_slots &slots = p.writer.slots;
    const pending_index given_slot =
        fetch_index(slots.listed.data && row < live_rows(p.rows), -1, slots.listed, (uint32_t)row);
    const token own = token_of(p, row);
    row_plan plan = {own, -1, {-1, -1, -1}};
    if (own.position < 0)
        return plan;
    // Of the rows that share an entry of a ring, only the last is saved.
    if (p.jobs & HK_SAVE_STATES && (p.is_paged || !is_among_rows(p, row, own, p.page_size.value)))
        plan.saved_slot = p.is_paged ? own.state_slot : slot_in_ring(p, own.owner, own.position);
    if ((own.position + 1) & (p.ratio - 1))
        return plan;
    const bool is_fresh = is_among_rows(p, row, own, -lesser(p.span - 1, own.position));
    if (!(p.jobs & (is_fresh ? HK_POOL_FRESH : HK_POOL_RESUMED)))
        return plan;
    const int64_t listed = read_index(slots.listed, given_slot);
    const int32_t slot = checked_index(listed == slots.reserved ? -1 : listed, slots.bound, p.rows,
                                       HIPKV_FAULT_SLOT, row);
    const hk_angles &angles = p.writer.angles;
    const int32_t rope_position = position_of(angles, p.rows, row, angles.pairs, p.ratio);
    plan.target = {(int32_t)row, angles.pairs && rope_position < 0 ? -1 : slot, rope_position};
    return plan;
}

// Where one token of a softmax is.
enum source_kind { NOWHERE, IN_ROWS, IN_STATE };
struct source {
    int64_t value_offset, gate_offset;
    source_kind kind;
};

HK_DEVICE source source_in_rows(const hk_compress_params &p, int64_t row) {
    return {row * p.values.strides[0], row * p.gates.strides[0], IN_ROWS};
}

HK_DEVICE source find_source(const hk_compress_params &p, const row_plan &last, int index) {
    const int distance = index + 1 - p.span;
    const int32_t row = last.target.row, position = last.own.position + distance;
    if (distance > 0 || position < 0)
        return {};
    if (is_among_rows(p, row, last.own, distance))
        return source_in_rows(p, row + distance);
    const int32_t slot = p.is_paged
                             ? lookup_slot(p.state_table, last.own.owner, position, p.rows, row)
                             : slot_in_ring(p, last.own.owner, position);
    const hk_division place = hk_divide(greater(slot, 0), p.page_size);
    return {state_offset(p.value_states, place), state_offset(p.gate_states, place),
            slot < 0 ? NOWHERE : IN_STATE};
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
        const hk_view view = {either(is_saved, states.data, rows.data),
                              {either(is_saved, states.strides[2], rows.strides[1])},
                              either(is_saved, states.dtype, rows.dtype),
                              IS_PACKED};
        return load_quad<IS_PACKED>(view, 0, offset, column);
    };
    if (from.kind != NOWHERE) {
        loaded.values = load_either(p.values, p.value_states, from.value_offset);
        loaded.gates = load_either(p.gates, p.gate_states, from.gate_offset);
    }
    if (from.kind == IN_ROWS && p.gate_bias.data)
        loaded.bias = load_quad<IS_PACKED>(
            p.gate_bias, 1, (position & (p.ratio - 1)) * p.gate_bias.strides[0], column);
    return loaded;
}

// So many threads have 128 KiB of values and gates in flight, a quarter of V4's longest softmax.
constexpr int LARGE_THREADS = 512;

// A slice of the block's threads covers a row with PASSES quads each, BATCH tokens at a time.
template <int WIDTH, int BLOCK_THREADS, int BATCH, bool IS_USUAL>
struct pooling_block {
    static constexpr int THREADS = BLOCK_THREADS, QUADS = WIDTH / QUAD_WIDTH;
    static constexpr int SLICES = (THREADS + QUADS - 1) / QUADS, PASSES = SLICES * QUADS / THREADS;

    row_plan plans[HK_COMPRESS_MOST_BLOCK_ROWS];
    source sources[IS_USUAL && THREADS < LARGE_THREADS ? HK_COMPRESS_SHORT_SPAN
                                                       : 2 * HIPKV_MAX_KPOOL_SIZE];
    gated_sum partials[SLICES][WIDTH];
    alignas(piece) float pooled[WIDTH];

    HK_DEVICE void save_states(const hk_compress_params &p, int64_t first_row) const {
        constexpr int TOGETHER = 4;
        const int overlaps = p.span > p.ratio;
        const auto row_of = [&](int item) { return item / QUADS >> overlaps; };
        const auto column_of = [&](int item) {
            return item * QUAD_WIDTH & ((WIDTH << overlaps) - 1);
        };
        NO_UNROLL
        for (int first = thread_index(); row_of(first) < p.block_rows;
             first += TOGETHER * THREADS) {
            token_quads loaded[TOGETHER];
            int32_t slots[TOGETHER];
            for_each<TOGETHER>([&](int i) {
                const int item = first + i * THREADS, row = lesser(row_of(item), p.block_rows - 1);
                slots[i] = row == row_of(item) ? plans[row].saved_slot : -1;
                loaded[i] = load_token<IS_USUAL>(
                    p, slots[i] < 0 ? source{} : source_in_rows(p, first_row + row),
                    plans[row].own.position, column_of(item));
            });
            for_each<TOGETHER>([&](int i) {
                if (slots[i] < 0)
                    return;
                const hk_division place = hk_divide(slots[i], p.page_size);
                const int column = column_of(first + i * THREADS);
                quad gates;
                for_each<QUAD_WIDTH>([&](int c) { gates.at[c] = loaded[i].gate(c); });
                store_state<IS_USUAL>(p.value_states, place, column, loaded[i].values);
                store_state<IS_USUAL>(p.gate_states, place, column, gates);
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
        for_each<PASSES, QUAD_WIDTH>(
            [&](int pass, int c) { partials[slice][column_of(pass) + c] = totals[pass][c]; });
    }

    HK_DEVICE void compress_group(const hk_compress_params &p, const row_plan &last) {
        for (int index = thread_index(); index < greater(p.span, BATCH); index += THREADS)
            sources[index] = find_source(p, last, index);
        block_barrier();
        pool_slice(p);
        block_barrier();
        for (int column = thread_index(); column < WIDTH; column += THREADS) {
            gated_sum total = partials[0][column];
            if constexpr (SLICES > 1)
                add_parts<SLICES - 1>(total, [&](int i) { return partials[i + 1][column]; });
            pooled[column] = mean_of(total);
        }
        block_barrier();
        if (wave_index() > 0)
            return;
        using share = row_share<WIDTH>;
        share row(thread_index_anew());
        for_each<share::PIECES>(
            [&](int i) { row.pieces[i] = load<piece>(&pooled[row.column(i)]); });
        const bool has_row = thread_index() < share::LANES;
        write_row<IS_USUAL>(read_anew(p).writer,
                            {has_row ? last.target.row : -1, has_row ? last.target.slot : -1,
                             last.target.rope_position},
                            row);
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
    if (thread_index() < p.block_rows)
        block.plans[thread_index()] = plan_row(p, first_row + thread_index());
    block_barrier();
    if (p.jobs & HK_SAVE_STATES)
        block.save_states(p, first_row);
    NO_UNROLL
    for (int i = 0; i < p.block_rows; i++)
        if (wave_uniform(block.plans[i].target.row) >= 0)
            block.compress_group(p, block.plans[i]);
}

template <int WIDTH, bool IS_USUAL>
__global__ void HK_LAUNCH_BOUNDS(UNGATED_THREADS<WIDTH>, 1)
    compress_ungated(HK_KERNEL_ARGUMENT hk_compress_params p, int64_t first_block) {
    using share = row_share<WIDTH>;
    const int64_t index =
        begin_block(p, first_block) * HK_COMPRESS_UNGATED_ROWS + thread_index() / share::LANES;
    const row_target target = plan_row(p, index).target;
    if (!wave_any(target.row >= 0))
        return;
    hk_view values = p.values;
    values.is_packed |= IS_USUAL;
    share row(thread_index());
    for_each<share::PIECES>([&](int i) {
        row.pieces[i] =
            load_unscaled(place_in_row(values, 1, target.row * values.strides[0], row.column(i),
                                       target.row < 0 ? 0 : PIECE_WIDTH));
    });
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
