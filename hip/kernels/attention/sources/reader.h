// Finds the cache rows of a split's keys, whichever their source. That is a run-time choice: it
// costs a branch for several tiles, and a template would double the kernels.
#ifndef HK_KERNELS_ATTENTION_SOURCES_READER_H
#define HK_KERNELS_ATTENTION_SOURCES_READER_H

#include "device/formats/row.h"
#include "kernels/attention/scheduler.h"

namespace hipkv {

struct key_location {
    const char *row; // null for padding
    const char *scales;
    run_mask mask;
};

struct key_slot {
    int32_t slot; // -1 for padding
    run_mask mask;
};

// It counts tiles from the split's first.
template <int KEYS, bool HAS_ONE_LIST = false>
struct key_reader {
    // A slot or a page as loaded, or a slot and its mask. Even widening it would wait for the load.
    struct pending {
        int32_t low, high;
    };

    HK_DEVICE key_reader(const hk_attention_params &all, const kv_split &mine)
        : params(all), split(mine) {}

    HK_DEVICE int tiles() const { return split.end_tile - split.first_tile; }

    HK_DEVICE const hk_cache_view &cache(int tile) const { return place_of(tile).list.cache; }

    HK_DEVICE key_slot find(int tile, unsigned key) {
        return check(place_of(tile), key, read(place_of(tile), tile, key));
    }

    // This and `advance` are `find` in two steps, so that other work hides the load.
    // It is a block's first use of global memory, so it waits for the previous kernel.
    HK_DEVICE pending look_ahead(int tile, unsigned key) const {
        const pending entry = read<true>(place_of(tile), tile, key);
        wait_for_previous_kernel();
        return entry;
    }

    // Turns `next` into `found`, and looks ahead by `distance` tiles. Lanes may be in different
    // lists. Going through the lists keeps what is known of each in scalar registers.
    HK_DEVICE void advance(int tile, unsigned key, int distance, pending &next,
                           key_location &found) {
        NO_UNROLL
        for (int list = 0; list < lists(); list++) {
            const tile_place place = place_in(list, tile);
            const tile_place later = {place.list, place.range,
                                      place.first_position + distance * KEYS};
            if (list_of(tile) == list) {
                const auto [slot, mask] = check(place, key, next);
                const char *start = row_at(place.list.cache, greater(slot, 0));
                found = {slot < 0 ? nullptr : start,
                         scale_word_at(place.list.cache, greater(slot, 0), 0), mask};
            }
            if (list_of(tile + distance) == list)
                next = read(later, tile + distance, key);
        }
    }

    // Once, at the end.
    HK_DEVICE void report_faults() const {
        if (lowest_fault != UINT32_MAX)
            report_fault(params.rows, is_paged() ? HIPKV_FAULT_PAGE : HIPKV_FAULT_SLOT,
                         split.keys.list_row, entry_of(lowest_fault).quotient);
    }

  private:
    const hk_attention_params &params;
    const kv_split &split;
    uint32_t lowest_fault = UINT32_MAX;

    struct tile_place {
        const hk_key_list &list;
        key_range range;
        uint32_t first_position; // in the range
    };

    HK_DEVICE bool is_paged() const { return params.source == HK_PAGED_KEYS; }

    HK_DEVICE bool is_united() const { return params.source == HK_UNITED_KEYS; }

    HK_DEVICE int lists() const { return HAS_ONE_LIST ? 1 : params.num_lists; }

    HK_DEVICE int list_of(int tile) const {
        return lists() > 1 && split.first_tile + tile >= split.keys.first_tiles;
    }

    HK_DEVICE tile_place place_in(int list, int tile) const {
        // A choice between the two structs would put them in memory.
        const auto choose = [list](uint32_t first, uint32_t second) {
            return (int32_t)(first + list * (second - first));
        };
        const group_keys &keys = split.keys;
        const key_range range = {choose(keys.first.start, keys.second.start),
                                 choose(keys.first.length, keys.second.length)};
        const int in_row = split.first_tile + tile;
        return {params.lists[list], range,
                (list ? in_row - keys.first_tiles : in_row) * (uint32_t)KEYS};
    }

    HK_DEVICE tile_place place_of(int tile) const { return place_in(list_of(tile), tile); }

    HK_DEVICE int32_t paged_key(uint32_t position) const {
        return (int32_t)((split.keys.paged.first_key + position) & INT32_MAX);
    }

    // The entry of the list that has a key, and the key's row in that page.
    HK_DEVICE hk_division entry_of(uint32_t position) const {
        return is_paged()
                   ? hk_divide(paged_key(position), params.paged.table.page_size)
                   : hk_division{(int32_t)(is_united() ? union_slot_word(position) : position), 0};
    }

    template <bool WAITS = false>
    HK_DEVICE pending read(const tile_place &place, int tile, unsigned key) const {
        const uint32_t position = place.first_position + key;
        if (tile >= tiles() || position >= (uint32_t)place.range.length)
            return {-1, -1};
        const hk_view &entries = place.list.entries;
        const char *at = element_at(entries, (uint32_t)split.keys.list_row,
                                    (uint32_t)(place.range.start + entry_of(position).quotient));
        const unsigned words =
            is_united() ? slot_to_mask_words(position) : entries.dtype == HIPKV_INT64;
        if (WAITS) {
            settle((uintptr_t)at + words);
            wait_for_previous_kernel();
        }
        return {load<int32_t>(at), load<int32_t>(at + 4 * words)};
    }

    HK_DEVICE key_slot check(const tile_place &place, unsigned key, pending raw) {
        const uint32_t position = place.first_position + key;
        const bool is_inside = (uint32_t)raw.low < (uint32_t)place.list.entry_bound &&
                               (place.list.entries.dtype != HIPKV_INT64 || raw.high == 0);
        if (raw.high >= 0 && !is_inside && !is_united())
            lowest_fault = lesser(lowest_fault, position);
        key_slot found = {is_inside ? raw.low : 0, ALL_RUNS};
        if (is_united())
            found.mask =
                (run_mask)((raw.high >> position % 4 * 8 & ALL_RUNS) >> split.first_row / RUN_ROWS);
        if (is_paged())
            found = {found.slot * params.paged.table.page_size.value + entry_of(position).remainder,
                     paged_mask_of(params, split.keys, split.first_row / RUN_ROWS,
                                   paged_key(is_inside ? position : 0))};
        return is_inside && found.mask ? found : key_slot{-1, 0};
    }
};

} // namespace hipkv

#endif
