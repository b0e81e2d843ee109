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

// Writes the columns of a block's ranks. After the last block's come the tail and the padding.
template <int THREADS, typename IdOf, typename UsualIdOf>
HK_DEVICE void expand(const hk_expand_params &p, int32_t row, int first_rank, int end_rank,
                      bool is_last, IdOf id_of, bool has_usual_ids, UsualIdOf usual_id_of) {
    constexpr int AT_ONCE = 2048 / THREADS;
    const row_expansion expansion(p, row);
    const int32_t first = (first_rank << p.ranges.log2_pool_size) + thread_index();
    const int32_t end =
        lesser(is_last ? INT32_MAX : end_rank << p.ranges.log2_pool_size, greater(p.width, 1));
    bool is_written = has_usual_ids && expansion.is_usual();
    NO_UNROLL
    for (int32_t column = first; is_written && column < end; column += AT_ONCE * THREADS)
        is_written = column + THREADS < end
                         ? expansion.write_usual<AT_ONCE>(column, THREADS, end, usual_id_of)
                         : expansion.write_usual<1>(column, THREADS, end, usual_id_of);
    NO_UNROLL
    for (int32_t column = first; !is_written && column < end; column += THREADS)
        expansion.write(column, id_of);
}

// After threshold_search::prepare and a barrier. Another must come before `memory` is used again.
template <int THREADS, bool HAS_CALLER_IDS>
HK_DEVICE void run_topk(const hk_topk_params &p, topk_memory<THREADS> &memory,
                        const hk_chunk &chunk, int32_t row_in_chunk, int32_t index) {
    const auto part = row_part::of<THREADS * THREAD_SCORES>(p, chunk, row_in_chunk, index);
    if (index >= part.parts)
        return;
    const team blocks = p.is_cluster ? team{index, part.parts} : team{0, 1};
    const bool is_final = p.is_cluster || part.parts == 1;
    const bool is_listed = part.length <= (p.lists_short_rows ? p.k : 0);
    chooser<THREADS, HAS_CALLER_IDS> best = {memory, part, blocks};
    if (!is_listed)
        best.choose();
    const int count = is_listed ? part.length : best.count;

    const bool is_sorted = is_final && p.is_sorted && !is_listed;
    if (is_sorted) {
        best.keep();
        NO_UNROLL
        for (int rank = thread_index(); rank < count; rank += THREADS) {
            const auto [score_bits, position] = memory.kept[rank];
            memory.kept[rank] =
                sort_entry_of(p.is_by_score, {key_of(score_bits), part.id_at(position)});
        }
        block_barrier();
        sort_ascending<THREADS>(memory.kept, count);
    }
    // Nearly every call has these, and they take few instructions.
    const bool has_positions = !is_sorted && !p.given.ids.data;
    const auto position_at = [&](int rank) {
        const int own = rank - best.before;
        return own >= count ? -1 : is_listed ? own : best.position_at(own);
    };
    const auto id_at = [&](int rank) {
        if (is_sorted)
            return rank < count ? winner_of(p.is_by_score, memory.kept[rank]).id : -1;
        const int32_t position = position_at(rank);
        return position < 0 ? -1 : part.id_at(position);
    };
    // The second level must not choose padding.
    const auto score_bits_at = [&](int rank) {
        const int own = rank - best.before;
        if (own >= count)
            return is_final ? score_bits_of(LEAST_KEY) : NAN_BITS;
        return score_bits_of(is_sorted ? winner_of(p.is_by_score, memory.kept[own]).key
                                       : key_of(best.score_bits_at(own)));
    };
    const bool is_last = blocks.rank == blocks.blocks - 1;
    const int end = is_last ? p.k : best.before + count;
    const hk_candidates &to = is_final ? p.chosen : p.parts;
    const int32_t row = is_final ? part.row : row_in_chunk, column = is_final ? 0 : index * p.k;
    const int first = best.before + thread_index();
    if (has_positions && to.ids.dtype == HIPKV_INT32 && to.ids.strides[1] == sizeof(int32_t)) {
        auto *ids = (int32_t *)element_at(to.ids, row) + column;
        UNROLL_BY(2)
        for (int rank = first; rank < end; rank += THREADS)
            ids[rank] = position_at(rank);
    } else if (to.ids.data) {
        NO_UNROLL
        for (int rank = first; rank < end; rank += THREADS)
            store_index(to.ids, row, column + rank, id_at(rank));
    } NO_UNROLL
    for (int rank = first; to.scores.data && rank < end; rank += THREADS)
        store(element_at(to.scores, row, column + rank), score_bits_at(rank));
    if (!HAS_CALLER_IDS && p.expansion.k && is_final)
        expand<THREADS>(p.expansion, row, best.before, end, is_last, id_at, has_positions,
                        position_at);
    if constexpr (HAS_CLUSTERS)
        if (blocks.is_cluster())
            cluster_wait();
}

} // namespace hipkv

#endif
