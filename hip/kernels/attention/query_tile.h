// A query tile is the rows of Q that a block holds. A group's rows are its tokens by their heads,
// and each token's are padded to whole runs of eight. A tile is up to eight runs of them.
#ifndef HK_KERNELS_ATTENTION_QUERY_TILE_H
#define HK_KERNELS_ATTENTION_QUERY_TILE_H

#include "kernels/attention/sources/group.h"
#include "params/attention/attention.h"

namespace hipkv {

constexpr int RUN_ROWS = HK_RUN_ROWS;

// A bit for each run of the tile that sees a key.
using run_mask = uint8_t;
constexpr run_mask ALL_RUNS = 0xFF;

HK_DEVICE bool sees(run_mask mask, int row) {
    return mask >> (unsigned)row / RUN_ROWS & 1;
}

// Split-KV: a run of one group's tiles, which one block attends to for one query tile.
struct kv_split {
    group_keys keys;
    int32_t first_tile, end_tile;
    int32_t partial;      // where its result goes; negative if it has all of the group's tiles
    int32_t first_row;    // of the query tile, in its group
    int32_t is_first;     // of its block
    int32_t log2_cluster; // of the blocks that divide it
};

HK_DEVICE int cluster_rank(int log2_cluster) {
    return (int)block_index_in_launch() & ((1 << log2_cluster) - 1);
}

struct query_row {
    int32_t token;
    int head;        // past the call's last in a row of padding
    int32_t partial; // counted in tokens; negative if the row's result is final
};

HK_DEVICE query_row query_row_of(const hk_attention_params &params, const kv_split &split,
                                 int tile_row) {
    const unsigned row = split.first_row + tile_row;
    const auto [token, run] = hk_divide((int32_t)(row / RUN_ROWS), params.token_runs);
    const bool is_there = token < split.keys.tokens;
    return {split.keys.token + (is_there ? token : 0),
            is_there ? run * RUN_ROWS + (int)(row % RUN_ROWS) : params.heads,
            split.partial < 0 ? -1 : split.partial * params.group_tokens.value + token};
}

} // namespace hipkv

#endif
