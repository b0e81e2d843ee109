// Pooling keys as their pools complete, and expanding chosen pools to tokens and slots.
#include "params/select/kpool.h"

#include "device/block_table.h"
#include "device/entry.h"
#include "kernels/select/expansion.h"
#include "kernels/select/key_transforms.h"
#include "kernels/select/pooling.h"

namespace hipkv {
namespace {

constexpr int THREADS = HK_INDEXER_BLOCK_ROWS * ROW_LANES;

struct new_token {
    int32_t request, position;
    int32_t state; // -1 for padding
};

HK_DEVICE new_token token_of(const hk_kpool_set_params &p, int64_t row) {
    if (row >= live_rows(p.rows))
        return {-1, -1, -1};
    const pending_index given = fetch_index(true, 0, p.positions, (uint32_t)row);
    const int32_t request = request_of(p.table, p.requests, p.rows, row);
    const int32_t position = checked_index(request < 0 ? -1 : read_index(p.positions, given),
                                           INT32_MAX, p.rows, HIPKV_FAULT_POSITION, row);
    const int64_t state = position < 0    ? -1
                          : p.states.data ? load_index(p.states, request)
                                          : request;
    return {request, position,
            checked_index(state, p.num_states, p.rows, HIPKV_FAULT_REQUEST, row)};
}

// Whether the token that is `distance` from this one is that far from its row.
HK_DEVICE bool has_neighbour(const hk_kpool_set_params &p, int64_t row, const new_token &token,
                             int64_t distance) {
    const int64_t other = row + distance;
    if (distance == 0 || !p.requests.data || other < 0 || other >= live_rows(p.rows))
        return distance == 0;
    const pending_index request = fetch_index(true, 0, p.requests, (uint32_t)other);
    const int64_t position = load_index(p.positions, other);
    return read_index(p.requests, request) == token.request &&
           position == token.position + distance && position < INT32_MAX;
}

// Of the pool that ends with this token.
HK_DEVICE piece pool_piece(const hk_kpool_set_params &p, int64_t row, const new_token &last) {
    gated_sum totals[PIECE_WIDTH];
    for_each<PIECE_WIDTH>([&](int d) { totals[d] = no_tokens(); });
    NO_UNROLL
    for (int i = 0; i < p.pool_size; i++) {
        const int distance = i + 1 - p.pool_size;
        const bool is_new = has_neighbour(p, row, last, distance);
        const int32_t entry = hk_divide(last.position + distance, p.ring_size).remainder;
        const raw_piece raw_keys = load_raw<false>(
            is_new ? own_piece(p.keys, row + distance) : own_piece(p.key_rings, last.state, entry));
        const raw_piece raw_gates =
            load_raw<false>(is_new ? own_piece(p.gates, row + distance)
                                   : own_piece(p.gate_rings, last.state, entry));
        const piece bias = load_unscaled(own_piece(p.gate_bias, i));
        const piece keys = decode_unscaled<false>(p.keys.dtype, raw_keys);
        const piece gates = decode_unscaled<false>(p.keys.dtype, raw_gates);
        for_each<PIECE_WIDTH>([&](int d) {
            add_parts<1>(totals[d],
                         [&](int) { return gated_sum{gates.at[d] + bias.at[d], 1, keys.at[d]}; });
        });
    }
    piece means;
    for_each<PIECE_WIDTH>([&](int d) { means.at[d] = mean_of(totals[d]); });
    return round_to(p.keys.dtype, means);
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    kpool_pool(HK_KERNEL_ARGUMENT hk_kpool_set_params p, int64_t first_block) {
    const int64_t row = row_of_lanes<THREADS>(begin_block(p, first_block));
    const new_token token = token_of(p, row);
    const bool completes = token.state >= 0 && ((token.position + 1) & (p.pool_size - 1)) == 0;
    if (!wave_any(completes))
        return;
    int32_t slot = lookup_slot(p.table, completes ? token.request : -1,
                               token.position >> p.log2_pool_size, p.rows, row);
    piece key = completes ? pool_piece(p, row, token) : piece{};
    if (p.norm.width)
        key = normalized(p.norm, p.keys.dtype, key);
    if (p.angles.pairs) {
        const int32_t position = position_of(p.angles, p.rows, row, completes, p.pool_size);
        key = rotated(p.angles, position, p.keys.dtype, key);
        slot = position < 0 ? -1 : slot;
    }
    store_key(p.cache, p.scaling, slot, hadamard(p.keys.dtype, key));
}

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    kpool_ring(HK_KERNEL_ARGUMENT hk_kpool_set_params p, int64_t first_block) {
    const int64_t row = row_of_lanes<THREADS>(begin_block(p, first_block));
    const new_token token = token_of(p, row);
    if (token.state < 0 || has_neighbour(p, row, token, p.ring_size.value))
        return;
    const int32_t entry = hk_divide(token.position, p.ring_size).remainder;
    const raw_piece keys = load_raw<false>(own_piece(p.keys, row));
    const raw_piece gates = load_raw<false>(own_piece(p.gates, row));
    store_raw<false>(own_piece(p.key_rings, token.state, entry), keys);
    store_raw<false>(own_piece(p.gate_rings, token.state, entry), gates);
}

__global__ void HK_LAUNCH_BOUNDS(HK_EXPAND_COLUMNS, 1)
    kpool_expand(HK_KERNEL_ARGUMENT hk_kpool_expand_params p, int64_t first_block) {
    const auto [row, block] = hk_divide((int32_t)begin_block(p, first_block), p.blocks);
    const hk_expand_params &expansion = p.expansion;
    const int32_t column = block * HK_EXPAND_COLUMNS + thread_index();
    const int32_t rank = column >> expansion.ranges.log2_pool_size;
    const bool is_live = row < live_rows(expansion.rows);
    const pending_index chosen = fetch_index(is_live && rank < expansion.k, -1, p.pools, row, rank);
    const row_expansion own =
        p.extents ? row_expansion(expansion, row, p.extents)
                  : row_expansion(expansion, row,
                                  is_live ? unchecked_range(expansion.ranges, row).end : 0);
    own.write(column, [&](int32_t) { return read_index(p.pools, chosen); });
}

} // namespace hipkv

hk_kernel hk_kpool_pool_kernel = HK_KERNEL("kpool_pool", hipkv::THREADS, 0, hipkv::kpool_pool);
hk_kernel hk_kpool_ring_kernel = HK_KERNEL("kpool_ring", hipkv::THREADS, 0, hipkv::kpool_ring);
hk_kernel hk_kpool_expand_kernel =
    HK_KERNEL("kpool_expand", HK_EXPAND_COLUMNS, 0, hipkv::kpool_expand);
