// A query tile is the rows of Q that a block holds: tokens by heads, with a mask.
//
//   ROWS, HEADS          of the tile, and of one of its tokens
//   row(i)               whose row i is. Each aligned run of eight rows is of one token
//   sees(token_mask, i)  whether row i attends to a key, from the mask that the key source gave it
//   ALL_TOKENS           the mask of a key that every row sees
#ifndef HK_KERNELS_ATTENTION_QUERY_TILE_H
#define HK_KERNELS_ATTENTION_QUERY_TILE_H

#include "params/attention/attention.h"
#include "target/target.h"

namespace hipkv {

struct query_row {
    int32_t token;
    int head;        // the tile is padded with heads past the call's last
    int32_t partial; // as in hk_kv_split
};

// In sparse attention each token has keys of its own, so a tile holds one.
template <int TILE_HEADS>
struct one_token_tile {
    static constexpr int HEADS = TILE_HEADS, ROWS = HEADS;
    static constexpr uint8_t ALL_TOKENS = 1;

    const hk_kv_split &split;
    int first_head;

    HK_DEVICE query_row row(int i) const { return {split.row, first_head + i, split.partial}; }
    static HK_DEVICE bool sees(uint8_t token_mask, int /* row */) { return token_mask != 0; }
};

} // namespace hipkv

#endif
