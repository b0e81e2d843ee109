// Choosing the k best of a part of a row, in the order of their positions. The best so far are kept
// in shared memory. They take the first slots of each segment, and new scores take the rest.
#ifndef HK_KERNELS_SELECT_CHOOSER_H
#define HK_KERNELS_SELECT_CHOOSER_H

#include <hipkv/topk.h>

#include "kernels/select/ranking.h"
#include "kernels/select/row_part.h"
#include "kernels/select/threshold.h"

namespace hipkv {

struct alignas(8) candidate {
    uint32_t score_bits;
    int32_t position;
};

constexpr int MOST_KEPT = HIPKV_MAX_TOPK;

template <int THREADS>
struct topk_memory {
    histogram_memory<THREADS> histogram;
    ranking_memory<THREADS> ranking;
    scan_memory<THREADS> scan;
    uint32_t block_counts;     // of the marks and the ties, for the cluster
    uint32_t kept_again;       // those that the latest search chose of the kept
    uint16_t slots[MOST_KEPT]; // of the chosen, in the segment
    candidate kept[MOST_KEPT];
};

// With IS_SHORT, the part is one segment.
template <int THREADS, bool IS_USUAL, bool IS_SHORT>
struct chooser {
    static constexpr int SLOTS = THREADS * THREAD_SCORES;

    topk_memory<THREADS> &memory;
    const row_part<IS_USUAL> &part;
    const team blocks;
    const int k = part.p.k, wave_slot = uniform_wave_index() * WAVE_SCORES;

    int count = 0;  // of the chosen in this block
    int before = 0; // and in the cluster's earlier blocks

    // Of the present segment. The kept take whole waves.
    int kept_slots = 0;
    int32_t position_of_slot_0 = part.first;

    HK_DEVICE void choose() {
        NO_UNROLL
        for (int32_t first = part.first;; first = position_of_slot_0 + SLOTS) {
            const int kept = count;
            kept_slots = (kept + WAVE_SCORES - 1) & -WAVE_SCORES;
            position_of_slot_0 = first - kept_slots;
            const int32_t end = IS_SHORT ? part.end : lesser(position_of_slot_0 + SLOTS, part.end);
            const bool is_last = IS_SHORT || end == part.end;
            const team searching = is_last ? blocks : team{0, 1};
            // The kept stand for all scores before them.
            const column_range competing = searching.is_cluster() ? column_range{0, part.length}
                                                                  : column_range{part.first, end};
            const uint32_t sample = fetch_sample(competing);
            segment own = load_segment(kept, end);
            // A later score with a lower id would win a tie.
            const bool is_appended = !part.has_caller_ids() && !is_last && list_better(own, kept);
            if (!is_appended)
                list_best(own, sample, competing.end - competing.start, searching);
            if (IS_SHORT || position_of_slot_0 + SLOTS >= part.end)
                return;
            keep_new(is_appended ? kept : close_gaps());
        }
    }

    HK_DEVICE int32_t position_at(int rank) const { return position_of(memory.slots[rank]); }

    HK_DEVICE uint32_t score_bits_at(int rank) const { return score_bits_in(memory.slots[rank]); }

    // Puts the chosen into memory.kept.
    HK_DEVICE void keep() const { keep_new(close_gaps()); }

  private:
    HK_DEVICE bool has_kept_slots() const { return !IS_SHORT && wave_slot < kept_slots; }

    HK_DEVICE int32_t position_of(int slot) const {
        if constexpr (IS_SHORT)
            return position_of_slot_0 + slot;
        return either(slot < kept_slots, memory.kept[slot % MOST_KEPT].position,
                      position_of_slot_0 + slot);
    }

    // A new score comes from the cache, since registers cannot be indexed. Both places are read,
    // because a choice of one would be a load from a flat address.
    HK_DEVICE uint32_t score_bits_in(int slot) const {
        const int32_t position = position_of_slot_0 + slot;
        const uint32_t fetched = part.score_bits(position, part.fetch(position));
        if constexpr (IS_SHORT)
            return fetched;
        return either(slot < kept_slots, memory.kept[slot % MOST_KEPT].score_bits, fetched);
    }

    // Moves the kept that were chosen again to the front, and returns their count.
    HK_DEVICE int close_gaps() const {
        const int again = wave_uniform((int)memory.kept_again);
        NO_UNROLL
        for (int first = 0; first < again; first += THREADS) {
            const int rank = first + thread_index();
            const candidate moved = rank < again ? memory.kept[memory.slots[rank]] : candidate{};
            block_barrier();
            if (rank < again)
                memory.kept[rank] = moved;
        }
        return again;
    }

    HK_DEVICE void keep_new(int first_rank) const {
        constexpr int AT_ONCE = 2;
        NO_UNROLL
        for (int first = first_rank + thread_index(); first < count; first += AT_ONCE * THREADS) {
            candidate fetched[AT_ONCE];
            for_each<AT_ONCE>([&](int i) {
                const int32_t position =
                    position_of_slot_0 + memory.slots[lesser(first + i * THREADS, count - 1)];
                fetched[i] = {part.fetch(position), position};
            });
            for_each<AT_ONCE>([&](int i) {
                const auto [bits, position] = fetched[i];
                if (first + i * THREADS < count)
                    memory.kept[first + i * THREADS] = {part.score_bits(position, bits), position};
            });
        }
        block_barrier();
    }

    // Steps of the golden ratio spread evenly, and follow no period of the scores.
    HK_DEVICE uint32_t fetch_sample(column_range from) const {
        if (!threshold_search<THREADS>::is_last_wave())
            return 0;
        const uint64_t fraction = (lane_index() % SAMPLES + 1) * 0x9E3779B9U;
        return part.fetch(from.start +
                          (int32_t)(fraction * (uint32_t)(from.end - from.start) >> 32));
    }

    HK_DEVICE segment load_segment(int kept, int32_t end) const {
        const int32_t wave_first = position_of_slot_0 + wave_slot;
        const int slot = segment::first_slot();
        segment own; // in a loop, unset words would hold registers all the way round
        if constexpr (!IS_SHORT)
            own = {};
        own.is_in_use = has_kept_slots() || wave_first < end;
        if (has_kept_slots())
            for_each<THREAD_SCORES>([&](int i) {
                own.words[i] =
                    slot + 32 * i < kept ? memory.kept[slot + 32 * i].score_bits : NAN_BITS;
            });
        else if (own.is_in_use)
            part.load_scores(own, position_of_slot_0 + slot, end, wave_first + WAVE_SCORES <= end);
        return own;
    }

    HK_DEVICE void order_ties_by_id(segment &own, const threshold &found) const {
        own.rewrite([&](uint32_t key, int slot) {
            return key > found.last    ? UINT32_MAX
                   : key < found.least ? 0
                                       : UINT32_MAX - 1 - part.id_at(position_of(slot));
        });
    }

    HK_DEVICE void list_slots(uint32_t marks, uint32_t first_rank) const {
        uint16_t *next = memory.slots + first_rank;
        const int first_slot = THREAD_SCORES * thread_index();
        // A round of the loop takes as long as five unrolled tests.
        if (wave_any(count_bits(marks) > 10)) {
            for_each<THREAD_SCORES>([&](int i) {
                if (marks >> i & 1)
                    *next++ = (uint16_t)(first_slot + i);
            });
        } else {
            NO_UNROLL
            for (; marks; marks &= marks - 1, next += 2) {
                next[0] = (uint16_t)(first_slot + lowest_bit(marks));
                marks &= marks - 1;
                if (marks)
                    next[1] = (uint16_t)(first_slot + lowest_bit(marks));
            }
        }
        block_barrier();
    }

    // Spares a search, if there is room for all that pass the latest search's threshold. Somewhat
    // more are expected than that search took in.
    HK_DEVICE bool list_better(const segment &own, int kept) {
        if (kept < k || kept + (k - (int)memory.kept_again) * 5 / 4 >= MOST_KEPT)
            return false;
        const float least = score_of(memory.histogram.narrowed.least | part.unused_bits());
        const uint32_t marks =
            has_kept_slots() ? 0
                             : own.in_order(own.mark([&](int i) { return own.score(i) > least; }));
        const prefix_sum sums = block_prefix_sum(memory.scan, count_bits(marks));
        if (kept + sums.total > MOST_KEPT)
            return false;
        count = kept + (int)sums.total;
        list_slots(marks, kept + sums.before);
        return true;
    }

    HK_DEVICE void list_best(segment &own, uint32_t sample, int32_t competing, team searching) {
        // Ranking needs entries that differ, and the caller's ids may repeat.
        const uint32_t most_ranked = part.has_caller_ids() ? 0 : MOST_RANKED;
        threshold_search<THREADS> search = {memory.histogram, own, searching, k, most_ranked};
        const ranking<THREADS> close = {memory.ranking, searching};
        close.prepare();
        threshold found = search.among_scores(bits_as<float>(part.widen(sample)), competing);
        const uint32_t unused_bits = part.unused_bits();
        uint32_t above, within;
        if (search.needs_round(found, unused_bits) || part.has_caller_ids()) {
            own.make_keys();
            found = search.among_keys(found, unused_bits);
            if (part.has_caller_ids() && found.exceeds(k)) {
                order_ties_by_id(own, found);
                found = search.among_keys(threshold::undecided(), 0);
            }
            above = own.mark([&](int i) { return own.words[i] > found.last; });
            within = own.mark([&](int i) { return own.words[i] >= found.least; }) ^ above;
        } else {
            const float last = score_of(found.last), least = score_of(found.least);
            above = own.mark([&](int i) { return own.score(i) > last; });
            within = own.mark([&](int i) { return own.score(i) >= least; }) ^ above;
        }
        const uint32_t open = k - found.above;
        if (found.found > most_ranked || found.found == 0)
            return list_with_ties(own.in_order(above), own.in_order(within), open, searching);
        close.list(above, within, [&](int slot) { return key_of(score_bits_in(slot)); });
        close.choose(found.found, open);
        uint32_t marks = own.in_order(above);
        block_barrier();
        marks |= memory.ranking.chosen[thread_index()];
        const prefix_sum sums = block_prefix_sum(memory.scan, count_bits(marks));
        count = (int)sums.total;
        before = searching.is_cluster() ? (int)memory.ranking.before : 0;
        list_chosen(marks, sums.before, searching);
    }

    // Of the ties, the first `open` are chosen.
    HK_DEVICE void list_with_ties(uint32_t marks, uint32_t ties, uint32_t open, team searching) {
        const prefix_sum sums =
            block_prefix_sum(memory.scan, count_bits(marks) | count_bits(ties) << 16);
        if constexpr (HAS_CLUSTERS)
            if (searching.is_cluster()) {
                if (thread_index() == 0)
                    memory.block_counts = sums.total;
                cluster_barrier_for_own_stores();
                const uint32_t theirs =
                    lane_index() < searching.rank
                        ? load_word_from_cluster(&memory.block_counts, lane_index())
                        : 0;
                const uint32_t tied = lesser(wave_total(theirs >> 16), open);
                before = (int)(wave_total(theirs & 0xFFFF) + tied);
                open -= tied;
            }
        count = (int)((sums.total & 0xFFFF) + lesser(sums.total >> 16, open));
        const uint32_t tied = lesser(sums.before >> 16, open);
        uint32_t left_out = tied + count_bits(ties) <= open ? 0 : ties;
        for (uint32_t i = tied; i < open && left_out; i++)
            left_out &= left_out - 1;
        list_chosen(marks | (ties ^ left_out), (sums.before & 0xFFFF) + tied, searching);
    }

    HK_DEVICE void list_chosen(uint32_t marks, uint32_t first_rank, team searching) const {
        if constexpr (HAS_CLUSTERS)
            if (searching.is_cluster())
                cluster_arrive();
        if (THREAD_SCORES * thread_index() == kept_slots)
            memory.kept_again = first_rank;
        list_slots(marks, first_rank);
    }
};

} // namespace hipkv

#endif
