// A block's whole work in top-k: it chooses from its part of a row, orders the chosen, and writes.
#ifndef HK_KERNELS_SELECT_ROW_TOPK_H
#define HK_KERNELS_SELECT_ROW_TOPK_H

#include "kernels/select/chooser.h"
#include "kernels/select/expansion.h"

namespace hipkv {

// A bitonic sort in which every exchange ascends, so that the count need be no power of two.
template <int THREADS>
HK_DEVICE void sort_ascending(candidate *entries, int count) {
    for (int run = 1; run < count; run *= 2)
        for (int distance = run; distance > 0; distance /= 2) {
            for (int pair = thread_index();; pair += THREADS) {
                const int low = 2 * pair - (pair & (distance - 1));
                const int high = low ^ (distance == run ? 2 * run - 1 : distance);
                if (low >= count)
                    break;
                if (high >= count)
                    continue;
                const auto a = bits_as<uint64_t>(entries[low]),
                           b = bits_as<uint64_t>(entries[high]);
                entries[low] = bits_as<candidate>(lesser(a, b));
                entries[high] = bits_as<candidate>(greater(a, b));
            }
            block_barrier();
        }
}

struct winner {
    uint32_t key;
    int32_t id;
};

// The two words of a candidate, as a number that ascends in the order of the result.
HK_DEVICE candidate sort_entry_of(bool is_by_score, winner chosen) {
    const uint64_t rank = ~chosen.key, id = (uint32_t)chosen.id;
    return bits_as<candidate>(is_by_score ? rank << 32 | id : id << 32 | rank);
}

HK_DEVICE winner winner_of(bool is_by_score, candidate entry) {
    const auto [low, high] = bits_as<bytes8>(entry).at;
    return {~(is_by_score ? high : low), (int32_t)(is_by_score ? low : high)};
}

// What a block has chosen: ranks first_rank() to end_rank() of its row. The last block of a cluster
// also has the padding.
template <int THREADS, bool IS_USUAL, bool IS_SHORT>
struct block_result {
    static constexpr int AT_ONCE = THREADS > 512 ? 2048 / THREADS : 4;

    const hk_topk_params &p;
    const chooser<THREADS, IS_USUAL, IS_SHORT> &best;
    const bool is_final;  // and not for a second level
    const bool is_listed; // every position is chosen, and `best` has not run
    const int count = is_listed ? best.part.length : best.count;
    const bool is_sorted = !IS_USUAL && is_final && p.is_sorted && !is_listed;

    HK_DEVICE void sort() const {
        candidate *entries = best.memory.kept;
        best.keep();
        NO_UNROLL
        for (int rank = thread_index(); rank < count; rank += THREADS) {
            const auto [score_bits, position] = entries[rank];
            entries[rank] =
                sort_entry_of(p.is_by_score, {key_of(score_bits), best.part.id_at(position)});
        }
        block_barrier();
        sort_ascending<THREADS>(entries, count);
    }

    // Nearly every call wants only these, and they take few instructions.
    HK_DEVICE void write_positions() const {
        auto *ids = (int32_t *)element_at(p.chosen.ids, best.part.row) + first_rank();
        const int end = is_last() ? p.k - first_rank() : count;
        NO_UNROLL
        for (int first = thread_index(); first < end; first += AT_ONCE * THREADS)
            for_each<AT_ONCE>([&](int i) {
                const int own = first + i * THREADS;
                const int32_t position = position_at(first_rank() + own);
                if (own < end)
                    ids[own] = position;
            });
    }

    HK_DEVICE void write(const hk_candidates &to, int32_t row, int32_t first_column) const {
        const int end = is_last() ? p.k : end_rank();
        NO_UNROLL
        for (int rank = first_rank() + thread_index(); rank < end; rank += THREADS) {
            if (to.ids.data)
                store_index(to.ids, row, first_column + rank, id_at(rank));
            if (to.scores.data)
                store(element_at(to.scores, row, first_column + rank), score_bits_at(rank));
        }
    }

    HK_DEVICE void expand() const {
        const row_expansion expansion(p.expansion, best.part.row, p.extents);
        const int log2_pool = p.expansion.ranges.log2_pool_size;
        const int32_t first = (first_rank() << log2_pool) + thread_index();
        const int32_t end =
            lesser(is_last() ? INT32_MAX : end_rank() << log2_pool, greater(p.expansion.width, 1));
        const auto position_of = [&](int rank) { return position_at(rank); };
        bool is_written = !is_sorted && !best.part.has_ids() && expansion.is_usual();
        NO_UNROLL
        for (int32_t column = first; is_written && column < end; column += AT_ONCE * THREADS)
            is_written = column + THREADS < end
                             ? expansion.write_usual<AT_ONCE>(column, THREADS, end, position_of)
                             : expansion.write_usual<1>(column, THREADS, end, position_of);
        NO_UNROLL
        for (int32_t column = first; !is_written && column < end; column += THREADS)
            expansion.write(column, [&](int rank) { return id_at(rank); });
    }

  private:
    HK_DEVICE int first_rank() const { return best.before; }
    HK_DEVICE int end_rank() const { return best.before + count; }
    HK_DEVICE bool is_last() const { return best.blocks.rank == best.blocks.blocks - 1; }

    // With no branch, several are on their way together.
    HK_DEVICE int32_t position_at(int rank) const {
        const int own = rank - first_rank();
        const int32_t chosen = best.position_at(own & (MOST_KEPT - 1));
        return either(own >= count, -1, either(is_listed, own, chosen));
    }

    HK_DEVICE int32_t id_at(int rank) const {
        if (is_sorted)
            return rank < count ? winner_of(p.is_by_score, best.memory.kept[rank]).id : -1;
        const int32_t position = position_at(rank);
        return position < 0 ? -1 : best.part.id_at(position);
    }

    // The second level must not choose padding. The way through a key gives both zeros one sign.
    HK_DEVICE uint32_t score_bits_at(int rank) const {
        const int own = rank - first_rank();
        if (own >= count)
            return is_final ? score_bits_of(LEAST_KEY) : NAN_BITS;
        return score_bits_of(is_sorted ? winner_of(p.is_by_score, best.memory.kept[own]).key
                                       : key_of(best.score_bits_at(own)));
    }
};

template <int THREADS, bool IS_SHORT, bool IS_USUAL>
HK_DEVICE void choose_and_write(topk_memory<THREADS> &memory, const row_part<IS_USUAL> &part,
                                bool is_cluster) {
    const hk_topk_params &p = part.p;
    const team blocks = is_cluster ? team{part.index, part.parts} : team{0, 1};
    const bool is_final = is_cluster || part.parts == 1;
    const bool is_listed = part.length <= (p.lists_short_rows ? p.k : 0);
    const bool expands = !part.has_caller_ids() && p.expansion.k && is_final;
    // The last wave has the sample to see to.
    if (expands && uniform_wave_index() == THREADS / WAVE_SIZE - 2)
        row_expansion(p.expansion, part.row, p.extents).prefetch(part.first, part.end);
    chooser<THREADS, IS_USUAL, IS_SHORT> best = {memory, part, blocks};
    if (!is_listed)
        best.choose();

    const block_result<THREADS, IS_USUAL, IS_SHORT> result = {p, best, is_final, is_listed};
    if (result.is_sorted)
        result.sort();
    if (is_final && !part.has_ids() && p.wants_only_positions)
        result.write_positions();
    else if (!is_final || p.chosen.ids.data || p.chosen.scores.data)
        result.write(is_final ? p.chosen : p.parts, is_final ? part.row : part.row_in_chunk,
                     is_final ? 0 : part.index * p.k);
    if (expands)
        result.expand();
    if constexpr (HAS_CLUSTERS)
        if (blocks.is_cluster())
            cluster_wait();
}

// After threshold_search::prepare and a barrier. Another must come before `memory` is used again.
template <int THREADS, bool IS_USUAL, bool IS_LONE = false>
HK_DEVICE void run_topk(const hk_topk_params &p, topk_memory<THREADS> &memory,
                        const hk_chunk &chunk, int32_t row_in_chunk, int32_t index,
                        sharing shared) {
    constexpr int SLOTS = THREADS * THREAD_SCORES;
    const auto part = row_part<IS_USUAL>::template of<SLOTS>(p, chunk, row_in_chunk, index, shared);
    if (index >= part.parts)
        return;
    // A short part's time is mostly that of its chain of instructions, so it has shorter ones. A
    // third copy of the code makes the others spill, unless a block has a whole unit's registers.
    if constexpr (IS_USUAL)
        if (part.end - part.first <= SLOTS)
            return IS_LONE && part.parts == 1
                       ? choose_and_write<THREADS, true>(memory, part, false)
                       : choose_and_write<THREADS, true>(memory, part, shared.is_cluster);
    choose_and_write<THREADS, false>(memory, part, shared.is_cluster);
}

} // namespace hipkv

#endif
