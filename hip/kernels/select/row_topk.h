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
template <int THREADS, bool HAS_CALLER_IDS>
struct block_result {
    const hk_topk_params &p;
    const chooser<THREADS, HAS_CALLER_IDS> &best;
    const bool is_final;  // and not for a second level
    const bool is_listed; // every position is chosen, and `best` has not run
    const int count = is_listed ? best.part.length : best.count;
    const bool is_sorted = is_final && p.is_sorted && !is_listed;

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

    HK_DEVICE void write(const hk_candidates &to, int32_t row, int32_t first_column) const {
        const int first = first_rank() + thread_index(), end = is_last() ? p.k : end_rank();
        if (ids_are_positions() && is_dense_int32(to.ids)) {
            auto *ids = (int32_t *)element_at(to.ids, row) + first_column;
            UNROLL_BY(2)
            for (int rank = first; rank < end; rank += THREADS)
                ids[rank] = position_at(rank);
        } else {
            NO_UNROLL
            for (int rank = first; to.ids.data && rank < end; rank += THREADS)
                store_index(to.ids, row, first_column + rank, id_at(rank));
        }

        NO_UNROLL
        for (int rank = first; to.scores.data && rank < end; rank += THREADS)
            store(element_at(to.scores, row, first_column + rank), score_bits_at(rank));
    }

    HK_DEVICE void expand() const {
        constexpr int AT_ONCE = 2048 / THREADS;
        const row_expansion expansion(p.expansion, best.part.row);
        const int log2_pool = p.expansion.ranges.log2_pool_size;
        const int32_t first = (first_rank() << log2_pool) + thread_index();
        const int32_t end =
            lesser(is_last() ? INT32_MAX : end_rank() << log2_pool, greater(p.expansion.width, 1));
        const auto position_of = [&](int rank) { return position_at(rank); };
        bool is_written = ids_are_positions() && expansion.is_usual();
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

    // Nearly every call has these, and they take few instructions.
    HK_DEVICE bool ids_are_positions() const { return !is_sorted && !p.given.ids.data; }

    HK_DEVICE int32_t position_at(int rank) const {
        const int own = rank - first_rank();
        return own >= count ? -1 : is_listed ? own : best.position_at(own);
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

// After threshold_search::prepare and a barrier. Another must come before `memory` is used again.
template <int THREADS, bool HAS_CALLER_IDS>
HK_DEVICE void run_topk(const hk_topk_params &p, topk_memory<THREADS> &memory,
                        const hk_chunk &chunk, int32_t row_in_chunk, int32_t index,
                        bool is_cluster) {
    const auto part = row_part::of<THREADS * THREAD_SCORES>(p, chunk, row_in_chunk, index);
    if (index >= part.parts)
        return;
    const team blocks = is_cluster ? team{index, part.parts} : team{0, 1};
    const bool is_final = is_cluster || part.parts == 1;
    const bool is_listed = part.length <= (p.lists_short_rows ? p.k : 0);
    chooser<THREADS, HAS_CALLER_IDS> best = {memory, part, blocks};
    if (!is_listed)
        best.choose();

    const block_result<THREADS, HAS_CALLER_IDS> result = {p, best, is_final, is_listed};
    if (result.is_sorted)
        result.sort();
    result.write(is_final ? p.chosen : p.parts, is_final ? part.row : row_in_chunk,
                 is_final ? 0 : index * p.k);
    if (!HAS_CALLER_IDS && p.expansion.k && is_final)
        result.expand();
    if constexpr (HAS_CLUSTERS)
        if (blocks.is_cluster())
            cluster_wait();
}

} // namespace hipkv

#endif
