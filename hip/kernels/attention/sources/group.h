// What a key source knows of a group: consecutive query rows, or tokens, that read their keys
// together.
#ifndef HK_KERNELS_ATTENTION_SOURCES_GROUP_H
#define HK_KERNELS_ATTENTION_SOURCES_GROUP_H

#include "target/target.h"

namespace hipkv {

// Where a group's entries start in one list, and how many keys they hold.
struct key_range {
    int32_t start, length;
};

struct group_keys {
    int32_t token, tokens; // with no tokens there is nothing to do
    int32_t list_row;
    key_range first;
    union {
        key_range second;
        struct {
            int32_t first_key; // among this rank's
            int32_t first_end; // the first token sees the positions below it
        } paged;
    };
    // The tiles are those of the first list, then those of the second.
    int32_t first_tiles, tiles;
};

HK_DEVICE group_keys without_keys(int32_t token, int32_t tokens, int32_t list_row) {
    return {token, tokens, list_row, {}, {}, 0, 0};
}

HK_DEVICE int32_t tiles_of(key_range range, int log2_tile_keys) {
    return ((range.length - 1) >> log2_tile_keys) + 1;
}

HK_DEVICE group_keys with_tiles(group_keys keys, int log2_tile_keys) {
    keys.first_tiles = tiles_of(keys.first, log2_tile_keys);
    keys.tiles = keys.first_tiles + tiles_of(keys.second, log2_tile_keys);
    return keys;
}

} // namespace hipkv

#endif
