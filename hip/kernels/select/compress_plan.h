// What the compressor does with each row of a block, and where the tokens of its softmax are.
#ifndef HK_KERNELS_SELECT_COMPRESS_PLAN_H
#define HK_KERNELS_SELECT_COMPRESS_PLAN_H

#include "device/block_table.h"
#include "kernels/select/compressed_row.h"
#include "kernels/select/pending_index.h"

namespace hipkv {

struct token {
    int32_t position; // -1 for padding
    int32_t owner;    // its request, or its ring
    int32_t state_slot;
};

// The last two are checked only in a row that ends a group.
struct token_record {
    token own;
    int64_t slot, rope_position;
};

// All of its loads are on their way together. Some block that REPORTS reads every row, so the
// others need not.
template <bool REPORTS, bool HAS_STATE = true>
HK_DEVICE token_record record_of(const hk_compress_params &p, int64_t row) {
    const hk_row_writer &writer = p.writer;
    const auto index = (uint32_t)((uint64_t)row < (uint64_t)p.rows.count ? row : 0);
    // The positions stand in for an absent tensor, so that no load has a condition.
    pending_index given[HK_COMPRESS_INDICES];
    for_each<HK_COMPRESS_INDICES>([&](int i) {
        const hk_index_vector &vector = p.indices[i];
        const char *at = vector.data + index * vector.stride;
        given[i] = {load<int32_t>(at), load<int32_t>(at + vector.high_offset)};
    });
    const bool is_live = row >= 0 && row < live_rows(p.rows);
    const auto read = [&](int i) {
        return p.indices[i].high_offset ? bits_as<int64_t>(given[i]) : given[i].low;
    };
    const hk_rows rows = {0, nullptr, REPORTS ? p.rows.fault : nullptr};
    const int32_t slot = checked_index(!is_live                         ? -1
                                       : HAS_STATE || p.has_state_slots ? read(HK_STATE_SLOTS)
                                                                        : 0,
                                       p.num_state_slots, rows, HIPKV_FAULT_SLOT, row);
    const int32_t position = checked_index(slot < 0 ? -1 : read(HK_POSITIONS), INT32_MAX, rows,
                                           HIPKV_FAULT_POSITION, row);
    const int64_t request = position < 0 || !p.is_paged ? -1
                            : p.has_requests            ? read(HK_REQUESTS)
                                                        : row;
    const int32_t owner = !HAS_STATE ? 0
                                     : either(p.is_paged,
                                              checked_index(request, p.state_table.num_requests,
                                                            rows, HIPKV_FAULT_REQUEST, row),
                                              hk_divide(greater(slot, 0), p.page_size).quotient);
    return {{owner < 0 ? -1 : position, owner, slot},
            writer.slots.listed.dtype ? read(HK_CACHE_SLOTS) : -1,
            writer.angles.pairs ? read(HK_ROPE_POSITIONS) : -1};
}

HK_DEVICE bool ends_group(const hk_compress_params &p, const token &own) {
    return own.position >= 0 && !((own.position + 1) & (p.ratio - 1));
}

// For a row that ends a group.
HK_DEVICE row_target target_of(const hk_compress_params &p, int32_t row,
                               const token_record &record) {
    const hk_slots &slots = p.writer.slots;
    const hk_angles &angles = p.writer.angles;
    const int32_t slot = checked_index(record.slot == slots.reserved ? -1 : record.slot,
                                       slots.bound, p.rows, HIPKV_FAULT_SLOT, row);
    const int32_t rope_position =
        checked_index(record.rope_position & -(int64_t)p.ratio, angles.num_positions, p.rows,
                      HIPKV_FAULT_POSITION, row);
    return {row, angles.pairs && rope_position < 0 ? -1 : slot, rope_position};
}

// The whole wave comes here, and its first lanes get the row.
template <int WIDTH, bool IS_USUAL>
HK_DEVICE auto fetch_row(const hk_compress_params &p, int32_t row, const token_record &record) {
    const row_target target = target_of(p, row, record);
    const bool has_row = lane_index() < row_share<WIDTH>::LANES;
    return pending_row<WIDTH, IS_USUAL>::fetch(
        p.writer, {has_row ? target.row : -1, has_row ? target.slot : -1, target.rope_position},
        row_share<WIDTH>(thread_index_anew()));
}

HK_DEVICE int32_t slot_in_ring(const hk_compress_params &p, int32_t ring, int32_t position) {
    return ring * p.page_size.value + hk_divide(position, p.page_size).remainder;
}

// Whether a token is that far from another of its request. The position there is not negative.
HK_DEVICE bool follows(const token &other, const token &own, int64_t distance) {
    return other.owner == own.owner && other.position == own.position + distance;
}

// Or -1. Of the rows that share an entry of a ring, only the last is saved, so `later` is the row
// that is a ring's size after this one.
HK_DEVICE int32_t saved_slot(const hk_compress_params &p, const token &own, const token &later) {
    if (own.position < 0 || p.is_paged)
        return own.position < 0 ? -1 : own.state_slot;
    return follows(later, own, p.page_size.value) ? -1 : slot_in_ring(p, own.owner, own.position);
}

HK_DEVICE char *state_at(const hk_view &states, hk_division place) {
    return element_at(states, (uint32_t)place.quotient, (uint32_t)place.remainder);
}

// Where the values and the gates of one token of a softmax start. Both count from the call's
// values, so that the compiler knows them to be in global memory.
enum source_kind { NOWHERE, IN_ROWS, IN_STATE };
struct alignas(16) source {
    int64_t values, gates;
    source_kind kind;
};

HK_DEVICE source source_at(const hk_compress_params &p, const char *values, const char *gates,
                           source_kind kind) {
    const auto offset_of = [&](const char *at) {
        return (int64_t)((uintptr_t)at - (uintptr_t)p.values.data);
    };
    return {offset_of(values), offset_of(gates), kind};
}

HK_DEVICE source source_in_rows(const hk_compress_params &p, uint32_t row) {
    return source_at(p, element_at(p.values, row), element_at(p.gates, row), IN_ROWS);
}

// A block reads all that it needs to know of any row in one trip to memory: the rows before its own
// that a softmax may reach, its own, and then those that are a ring's size later than its own.
template <int MOST_SPAN, int MOST_ROWS, int THREADS>
struct block_plan {
    static constexpr int RECORDS = MOST_SPAN - 1 + 2 * MOST_ROWS;
    token_record records[RECORDS];

    // A barrier must follow. From here on, `own` counts the block's rows.
    template <bool REPORTS>
    HK_DEVICE void read(const hk_compress_params &p, int32_t first_row, uint32_t jobs) {
        const int end_own = p.span - 1 + p.block_rows;
        const int end = end_own + (jobs & HK_SAVE_STATES && !p.is_paged ? p.block_rows : 0);
        NO_UNROLL
        for (int i = thread_index() + (jobs == HK_SAVE_STATES ? p.span - 1 : 0); i < end;
             i += THREADS) {
            const int64_t distance =
                i < end_own ? i + 1 - p.span : (int64_t)i - end_own + p.page_size.value;
            records[i] = record_of<REPORTS>(p, first_row + distance);
            if (RECORDS <= THREADS)
                break;
        }
    }

    HK_DEVICE const token_record &record(const hk_compress_params &p, int own) const {
        return records[p.span - 1 + own];
    }

    // Whether this launch pools a group that ends at the row.
    HK_DEVICE bool is_pooled(const hk_compress_params &p, int own) const {
        const token last = record(p, own).own;
        if (!ends_group(p, last))
            return false;
        const int distance = -lesser(p.span - 1, last.position);
        return p.jobs & (follows(record(p, own + distance).own, last, distance) ? HK_POOL_FRESH
                                                                                : HK_POOL_RESUMED);
    }

    HK_DEVICE source source_of(const hk_compress_params &p, int32_t first_row, int own,
                               int index) const {
        const token last = record(p, own).own;
        const int distance = index + 1 - p.span;
        const int32_t position = last.position + distance;
        if (distance > 0 || position < 0)
            return {};
        if (follows(record(p, own + distance).own, last, distance))
            return source_in_rows(p, first_row + own + distance);
        hk_table_view table = p.state_table; // which has one rank, as the host has seen
        table.round = {1, 1, 0};
        table.interleave = 1;
        table.first_owned = 0;
        const int32_t slot = p.is_paged
                                 ? lookup_slot(table, last.owner, position, p.rows, first_row + own)
                                 : slot_in_ring(p, last.owner, position);
        const hk_division place = hk_divide(greater(slot, 0), p.page_size);
        return source_at(p, state_at(p.value_states, place), state_at(p.gate_states, place),
                         slot < 0 ? NOWHERE : IN_STATE);
    }
};

} // namespace hipkv

#endif
