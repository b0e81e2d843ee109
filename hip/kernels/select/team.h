// The blocks that share a row, if they are a cluster.
#ifndef HK_KERNELS_SELECT_TEAM_H
#define HK_KERNELS_SELECT_TEAM_H

#include "device/wave.h"

namespace hipkv {

// A cluster's blocks have a wave for each other.
template <int THREADS>
constexpr bool CAN_CLUSTER = THREADS == 32 * HK_WIDE_CLUSTER;

struct team {
    int rank, blocks; // a power of two

    HK_DEVICE bool is_cluster() const { return HAS_CLUSTERS && blocks > 1; }

    // Calls take() with this word of each block's shared memory. With no branch between the loads,
    // they are on their way together.
    template <int BLOCKS = HK_WIDE_CLUSTER, typename Take>
    HK_DEVICE void gather(const void *word, Take take) const {
        if (BLOCKS == 2 || blocks == BLOCKS)
            for_each<BLOCKS>([&](int i) { take(load_word_from_cluster(word, i)); });
        else if constexpr (BLOCKS > 2)
            gather<BLOCKS / 2>(word, take);
    }
};

} // namespace hipkv

#endif
