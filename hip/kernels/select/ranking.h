// Choosing among a few scores of a segment, or of a cluster's segments, by comparing each with all
// the others.
#ifndef HK_KERNELS_SELECT_RANKING_H
#define HK_KERNELS_SELECT_RANKING_H

#include "kernels/select/segment.h"
#include "kernels/select/team.h"

namespace hipkv {

constexpr uint32_t MOST_RANKED = 128;

// An entry is a key, above the inverted block and slot. So the better is the greater.
template <int THREADS>
struct ranking_memory {
    alignas(16) uint64_t entries[2][MOST_RANKED]; // the block's, and the cluster's; the rest are 0
    uint32_t listed;                              // the block's entries
    uint32_t above;                               // its scores that are chosen anyway
    uint32_t before;                              // the chosen of the earlier blocks
    uint32_t chosen[THREADS];                     // marks, in the slots' order
};

template <int THREADS>
struct ranking {
    ranking_memory<THREADS> &memory;
    const team blocks;

    // A barrier must come before list().
    HK_DEVICE void prepare() const {
        memory.chosen[thread_index()] = 0;
        if (thread_index() < 2 * (int)MOST_RANKED)
            memory.entries[thread_index() / MOST_RANKED][thread_index() % MOST_RANKED] = 0;
        if (thread_index() == 0)
            memory.listed = memory.above = memory.before = 0;
    }

    // The marks are a segment's own. key_in() takes a slot.
    template <typename KeyIn>
    HK_DEVICE void list(uint32_t above, uint32_t marks, KeyIn key_in) const {
        NO_UNROLL
        for (; marks; marks &= marks - 1) {
            const int slot = segment::first_slot() + 32 * lowest_bit(marks);
            const uint64_t key = key_in(slot);
            memory.entries[0][add_to_shared(&memory.listed, 1)] =
                key << 32 | ~(uint32_t)(blocks.rank << 16 | slot);
        }
        if constexpr (HAS_CLUSTERS)
            if (blocks.is_cluster())
                gather(wave_total(count_bits(above)));
        block_barrier();
    }

    // Marks the best `wanted` of all entries in memory.chosen, for after the next barrier. The last
    // waves do it, since they are the likeliest to have no scores.
    HK_DEVICE void choose(uint32_t total, uint32_t wanted) const {
        constexpr int LANES = THREADS / MOST_RANKED, PAIRS = 16 / LANES; // of 32 entries
        const uint32_t thread = THREADS - 1 - thread_index();
        if (wave_uniform((int)(thread / WAVE_SIZE)) * (WAVE_SIZE / LANES) >= (int)total)
            return;
        const uint64_t *entries = memory.entries[blocks.is_cluster()];
        const uint64_t entry = entries[thread / LANES];
        uint32_t better = 0;
        NO_UNROLL
        for (uint32_t first = 0; first < total; first += 32)
            for_each<PAIRS>([&](int i) {
                const auto others =
                    load<packet<uint64_t, 2>>(&entries[first + 2 * (i * LANES + thread % LANES)]);
                better += (others.at[0] > entry) + (others.at[1] > entry);
            });
        if (wave_sum<LANES>(better) >= wanted || thread % LANES)
            return;
        const uint32_t block = ~(uint32_t)entry >> 16, slot = ~(uint32_t)entry & 0xFFFF;
        if (!blocks.is_cluster() || block == (uint32_t)blocks.rank)
            or_in_shared(&memory.chosen[slot / 32], 1U << slot % 32);
        else if (block < (uint32_t)blocks.rank)
            add_to_shared(&memory.before, 1);
    }

  private:
    // A wave copies a block's entries.
    HK_DEVICE void gather(uint32_t wave_above) const {
        if (lane_index() == 0)
            add_to_shared(&memory.above, wave_above);
        cluster_barrier_for_own_stores();
        const int block = uniform_wave_index();
        if (block >= blocks.blocks)
            return;
        const auto pair_at = [&](uint32_t i) {
            return load_from_cluster(&memory.entries[0][i], block);
        };
        const uint32_t listed = load_word_from_cluster(&memory.listed, lesser(lane_index(), block));
        const uint32_t above = load_word_from_cluster(&memory.above, block);
        // Blocks pass each other few bytes a cycle, so only a fair share comes ahead of the count.
        const uint32_t share = MOST_RANKED >> lowest_bit(blocks.blocks);
        bytes16 pair = 2 * (uint32_t)lane_index() < share ? pair_at(2 * lane_index()) : bytes16{};
        uint64_t *to = memory.entries[1] + wave_total(lane_index() < block ? listed : 0);
        const uint32_t end = wave_broadcast_bits(listed, block);
        NO_UNROLL
        for (uint32_t i = 2 * lane_index(); i < end; i += 2 * WAVE_SIZE) {
            if (i >= share)
                pair = pair_at(i);
            const auto [first, second] = bits_as<packet<uint64_t, 2>>(pair).at;
            to[i] = first;
            if (i + 1 < end)
                to[i + 1] = second;
        }
        if (block < blocks.rank && lane_index() == 0)
            add_to_shared(&memory.before, above);
    }
};

} // namespace hipkv

#endif
