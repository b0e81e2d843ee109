// The key source of sparse attention: each row lists its keys' slots, in one or two caches.
//
// A key source has:
//
//   row_keys, keys_of(params, row)  what a row's blocks must know, with its count of `tiles`
//   reader<KEYS>                    finds the keys of one split. It counts tiles from the split's
//   first
//     cache(tile)                   the cache that holds a tile
//     slot(tile, key)               a key's slot, or -1 for padding
//     look_ahead, advance           the same in two steps, so that other work hides the load
//     report_faults()               once, at the end
#ifndef HK_KERNELS_ATTENTION_SOURCES_LISTED_H
#define HK_KERNELS_ATTENTION_SOURCES_LISTED_H

#include "device/formats/row.h"
#include "device/indices.h"
#include "params/attention/kernels.h"

namespace hipkv {

struct key_location {
    const char *row; // null for padding
    const char *scales;
    uint8_t token_mask; // which of the query tile's tokens see the key
};

struct listed_source {
    static constexpr hk_key_source KIND = HK_LISTED_KEYS;

    // A row's entries in one list.
    struct key_range {
        int32_t start, length;
    };

    // A row's tiles are those of its first list, then those of its second.
    struct row_keys {
        key_range first, second;
        int32_t first_tiles, tiles;
    };

    static HK_DEVICE key_range range_of(const hk_key_list &list, const hk_rows &rows, int32_t row) {
        if (!list.bounds.data)
            return {0, list.width};
        const int64_t start = list.is_ragged ? load_index(list.bounds, row) : 0;
        const int64_t end = load_index(list.bounds, (int64_t)row + list.is_ragged);
        // A range that leaves its tensor is padding, whole. So is a negative length, but no fault.
        const bool is_valid = start >= 0 && start <= end && end <= list.width;
        if (!is_valid && (list.is_ragged || end > 0))
            report_fault(rows, HIPKV_FAULT_LENGTH, row);
        return is_valid ? key_range{(int32_t)start, (int32_t)(end - start)} : key_range{0, 0};
    }

    static HK_DEVICE row_keys keys_of(const hk_attention_params &params, int32_t row) {
        row_keys keys = {};
        if (row >= live_rows(params.rows))
            return keys;
        keys.first = range_of(params.lists[0], params.rows, row);
        if (params.num_lists > 1)
            keys.second = range_of(params.lists[1], params.rows, row);
        const int shift = params.schedule.log2_tile_keys;
        keys.first_tiles = ((keys.first.length - 1) >> shift) + 1;
        keys.tiles = keys.first_tiles + ((keys.second.length - 1) >> shift) + 1;
        return keys;
    }

    template <int KEYS>
    struct reader {
        // A slot as loaded. Even widening it would wait for the load.
        struct pending {
            int32_t low, high;
        };

        HK_DEVICE reader(const hk_attention_params &all, const hk_kv_split &mine,
                         const row_keys &of_row)
            : params(all), split(mine), keys(of_row) {}

        HK_DEVICE int tiles() const { return split.end_tile - split.first_tile; }

        HK_DEVICE const hk_cache_view &cache(int tile) const { return place_of(tile).list.cache; }

        HK_DEVICE pending look_ahead(int tile, unsigned key) const {
            return read(place_of(tile), tile, key);
        }

        HK_DEVICE int32_t slot(int tile, unsigned key) {
            return check(place_of(tile), key, look_ahead(tile, key));
        }

        // Turns `next` into `found`, and looks ahead by `distance` tiles. Lanes may be in different
        // lists. Going through the lists keeps what is known of each in scalar registers.
        HK_DEVICE void advance(int tile, unsigned key, int distance, pending &next,
                               key_location &found) {
            NO_UNROLL
            for (int list = 0; list < params.num_lists; list++) {
                const tile_place place = place_in(list, tile);
                const tile_place later = {place.list, place.range,
                                          place.first_position + distance * KEYS};
                if (list_of(tile) == list) {
                    const int32_t slot = check(place, key, next);
                    const char *start = row_at(place.list.cache, greater(slot, 0));
                    found = {slot < 0 ? nullptr : start,
                             scale_word_at(place.list.cache, greater(slot, 0), 0), slot >= 0};
                }
                if (list_of(tile + distance) == list)
                    next = read(later, tile + distance, key);
            }
        }

        HK_DEVICE void report_faults() const {
            if (lowest_fault != UINT32_MAX)
                report_fault(params.rows, HIPKV_FAULT_SLOT, split.row, lowest_fault);
        }

      private:
        const hk_attention_params &params;
        const hk_kv_split &split;
        const row_keys &keys;
        uint32_t lowest_fault = UINT32_MAX;

        struct tile_place {
            const hk_key_list &list;
            key_range range;
            uint32_t first_position; // in the range
        };

        HK_DEVICE int list_of(int tile) const {
            return params.num_lists > 1 && split.first_tile + tile >= keys.first_tiles;
        }

        HK_DEVICE tile_place place_in(int list, int tile) const {
            // A choice between the two structs would put them in memory.
            const auto choose = [list](int32_t first, int32_t second) {
                return first + list * (second - first);
            };
            const key_range range = {choose(keys.first.start, keys.second.start),
                                     choose(keys.first.length, keys.second.length)};
            const int in_row = split.first_tile + tile;
            return {params.lists[list], range,
                    (list ? in_row - keys.first_tiles : in_row) * (uint32_t)KEYS};
        }

        HK_DEVICE tile_place place_of(int tile) const { return place_in(list_of(tile), tile); }

        HK_DEVICE pending read(const tile_place &place, int tile, unsigned key) const {
            const uint32_t position = place.first_position + key;
            if (tile >= tiles() || position >= (uint32_t)place.range.length)
                return {-1, -1};
            const hk_view &slots = place.list.slots;
            const char *at = element_at(slots, (uint32_t)split.row, place.range.start + position);
            return {load<int32_t>(at), load<int32_t>(at + (slots.dtype == HIPKV_INT64 ? 4 : 0))};
        }

        HK_DEVICE int32_t check(const tile_place &place, unsigned key, pending raw) {
            const bool is_inside = (uint32_t)raw.low < (uint32_t)place.list.cache.num_slots &&
                                   (place.list.slots.dtype != HIPKV_INT64 || raw.high == 0);
            if (raw.high >= 0 && !is_inside)
                lowest_fault = lesser(lowest_fault, place.first_position + key);
            return is_inside ? raw.low : -1;
        }
    };
};

} // namespace hipkv

#endif
