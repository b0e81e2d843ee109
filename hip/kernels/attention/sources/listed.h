// From a key's place in a span to its bytes in the cache.
#ifndef HK_KERNELS_ATTENTION_SOURCES_LISTED_H
#define HK_KERNELS_ATTENTION_SOURCES_LISTED_H

#include "device/formats/row.h"
#include "kernels/attention/split_kv.h"

namespace hipkv {

// As loaded. Even widening it would wait for the load.
struct raw_slot {
    int32_t low, high;
};

struct key_location {
    const char *row; // null for padding
    const char *scales;
    bool is_key;
};

// A key is a row of a tile, and tiles are counted from the span's first.
template <int KEYS>
struct key_locator {
    const hk_attention_params &p;
    const block_work &work;
    uint32_t lowest_fault = UINT32_MAX;

    HK_DEVICE int tiles() const { return work.span.end_tile - work.span.first_tile; }

    HK_DEVICE tile_source source(int tile) const {
        return source_of(p, work.keys, work.span.first_tile + tile, KEYS);
    }

    HK_DEVICE raw_slot read(const tile_source &from, int tile, unsigned row) const {
        const uint32_t position = from.first_position + row;
        if (tile >= tiles() || position >= (uint32_t)from.range.length)
            return {-1, -1};
        const hk_view &slots = from.list.slots;
        const char *at = element_at(slots, (uint32_t)work.span.row, from.range.start + position);
        return {load<int32_t>(at), load<int32_t>(at + (slots.dtype == HIPKV_INT64 ? 4 : 0))};
    }

    // The slot, or -1 for padding.
    HK_DEVICE int32_t check(const tile_source &from, unsigned row, raw_slot raw) {
        const bool is_inside = (uint32_t)raw.low < (uint32_t)from.list.cache.num_slots &&
                               (from.list.slots.dtype != HIPKV_INT64 || raw.high == 0);
        if (raw.high >= 0 && !is_inside)
            lowest_fault = lesser(lowest_fault, from.first_position + row);
        return is_inside ? raw.low : -1;
    }

    // Turns a tile's `raw` into `found`, and reads the next, `distance` tiles on. Lanes may be in
    // different lists. Going through the lists keeps what is known of each in scalar registers.
    HK_DEVICE void advance(int tile, unsigned row, int distance, raw_slot &raw,
                           key_location &found) {
        const int first = work.span.first_tile + tile;
        NO_UNROLL
        for (int list = 0; list < p.num_lists; list++) {
            const tile_source from = source_in(p, work.keys, list, first, KEYS);
            const tile_source later = {from.list, from.range,
                                       from.first_position + distance * KEYS};
            if (list_of(p, work.keys, first) == list) {
                const hk_cache_view &cache = from.list.cache;
                const int32_t slot = check(from, row, raw);
                const char *start = row_at(cache, greater(slot, 0));
                found = {slot < 0 ? nullptr : start, scale_word_at(cache, greater(slot, 0), 0),
                         slot >= 0};
            }
            if (list_of(p, work.keys, first + distance) == list)
                raw = read(later, tile + distance, row);
        }
    }

    HK_DEVICE void report_faults() const {
        if (lowest_fault != UINT32_MAX)
            report_fault(p.rows, HIPKV_FAULT_SLOT, work.span.row, lowest_fault);
    }
};

} // namespace hipkv

#endif
