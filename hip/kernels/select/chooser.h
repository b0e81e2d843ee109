// Choosing the k best of a part of a row, in the order of their positions. The best so far are kept
// in shared memory. They take the first slots of each segment, and new scores take the rest.
#ifndef HK_KERNELS_SELECT_CHOOSER_H
#define HK_KERNELS_SELECT_CHOOSER_H

#include <hipkv/topk.h>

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
    histogram_memory histogram;
    scan_memory<THREADS> scan;
    uint32_t block_counts;     // of the marks and the ties, for the cluster
    uint32_t kept_again;       // those that the latest search chose of the kept
    uint16_t slots[MOST_KEPT]; // of the chosen, in the segment
    candidate kept[MOST_KEPT];
};

template <int THREADS, bool HAS_CALLER_IDS>
struct chooser {
    static constexpr int SLOTS = THREADS * THREAD_SCORES;

    topk_memory<THREADS> &memory;
    const row_part &part;
    const team blocks;
    const int k = part.p.k, wave_slot = uniform_wave_index() * WAVE_SCORES;

    int count = 0;  // of the chosen in this block
    int before = 0; // and in the cluster's earlier blocks

    // Of the present segment. The kept take whole waves.
    int kept_slots = 0;
    int32_t position_of_slot_0 = 0;

    HK_DEVICE void choose() {
        NO_UNROLL
        for (int32_t first = part.first;; first = position_of_slot_0 + SLOTS) {
            const int kept = count;
            kept_slots = (kept + WAVE_SCORES - 1) & -WAVE_SCORES;
            position_of_slot_0 = first - kept_slots;
            const int32_t end = lesser(position_of_slot_0 + SLOTS, part.end);
            const bool is_last = end == part.end;
            const team searching = is_last ? blocks : team{0, 1};
            const uint32_t sample = fetch_sample(searching.is_cluster() ? 0 : first,
                                                 searching.is_cluster() ? part.length : end);
            segment own = load_segment(kept, end);
            // A later score with a lower id would win a tie.
            const bool is_appended = !HAS_CALLER_IDS && !is_last && list_better(own, kept);
            if (!is_appended)
                list_best(own, sample, searching);
            if (position_of_slot_0 + SLOTS >= part.end)
                return;
            keep_new(is_appended ? kept : close_gaps());
        }
    }

    HK_DEVICE int32_t position_at(int rank) const { return position_of(memory.slots[rank]); }

    HK_DEVICE uint32_t score_bits_at(int rank) const {
        const int slot = memory.slots[rank], position = position_of_slot_0 + slot;
        return slot < kept_slots ? memory.kept[slot].score_bits
                                 : part.score_bits(position, part.fetch(position));
    }

    // Puts the chosen into memory.kept.
    HK_DEVICE void keep() const { keep_new(close_gaps()); }

  private:
    HK_DEVICE bool has_kept_slots() const { return wave_slot < kept_slots; }

    HK_DEVICE int32_t position_of(int slot) const {
        return slot < kept_slots ? memory.kept[slot].position : position_of_slot_0 + slot;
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

    // Their scores come from the cache, since registers cannot be indexed.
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

    // A few scores from the middle, the same in each wave.
    HK_DEVICE uint32_t fetch_sample(int32_t first, int32_t end) const {
        return part.fetch(lesser(((first + end) >> 1) + lane_index(), end - 1));
    }

    HK_DEVICE segment load_segment(int kept, int32_t end) const {
        const int32_t wave_first = position_of_slot_0 + wave_slot;
        const int slot = segment::first_slot();
        segment own = {};
        own.is_in_use = has_kept_slots() || wave_first < end;
        if (has_kept_slots())
            for_each<THREAD_SCORES>([&](int i) {
                own.words[i] =
                    slot + 32 * i < kept ? memory.kept[slot + 32 * i].score_bits : NAN_BITS;
            });
        else if (own.is_in_use)
            part.load_scores<HAS_CALLER_IDS>(own, position_of_slot_0 + slot, end,
                                             wave_first + WAVE_SCORES <= end);
        return own;
    }

    HK_DEVICE void order_ties_by_id(segment &own, const threshold &found) const {
        own.for_each([&](int i) {
            uint32_t &key = own.words[i];
            key = key > found.last ? UINT32_MAX
                  : key < found.least
                      ? 0
                      : UINT32_MAX - 1 - part.id_at(position_of(segment::first_slot() + 32 * i));
        });
    }

    HK_DEVICE void list_slots(uint32_t marks, uint32_t first_rank) const {
        for (uint16_t *next = memory.slots + first_rank; marks; marks &= marks - 1)
            *next++ = (uint16_t)(THREAD_SCORES * thread_index() + lowest_bit(marks));
        block_barrier();
    }

    // Spares a search, if there is room for all that pass the latest search's threshold. Somewhat
    // more are expected than that search took in.
    HK_DEVICE bool list_better(const segment &own, int kept) {
        if (kept < k || kept + (k - (int)memory.kept_again) * 5 / 4 >= MOST_KEPT)
            return false;
        const auto least =
            bits_as<float>(score_bits_of(memory.histogram.narrowed.least | part.unused_bits()));
        const uint32_t marks =
            has_kept_slots() ? 0 : own.mark([&](int i) { return own.score(i) > least; });
        const prefix_sum sums = block_prefix_sum(memory.scan, count_bits(marks));
        if (kept + sums.total > MOST_KEPT)
            return false;
        count = kept + (int)sums.total;
        list_slots(marks, kept + sums.before);
        return true;
    }

    HK_DEVICE void list_best(segment &own, uint32_t sample, team searching) {
        threshold_search<THREADS> search = {memory.histogram, own, searching, k};
        threshold found =
            search.among_scores(score_bins::around(part.widen(sample)), part.unused_bits());
        if (HAS_CALLER_IDS && found.exceeds(k)) {
            order_ties_by_id(own, found);
            found = search.among_keys(threshold::undecided(), 0);
        }
        list_chosen(own, found, searching);
    }

    // Of a tie, the first are chosen.
    HK_DEVICE void list_chosen(const segment &own, const threshold &found, team searching) {
        const bool has_tie = found.exceeds(k);
        const uint32_t last_left_out = has_tie ? found.last : found.least - 1;
        uint32_t marks = own.mark([&](int i) { return own.words[i] > last_left_out; });
        uint32_t ties = 0;
        if (has_tie)
            ties = own.mark([&](int i) { return own.words[i] >= found.least; }) & ~marks;
        const prefix_sum sums =
            block_prefix_sum(memory.scan, count_bits(marks) | count_bits(ties) << 16);
        uint32_t open = k - found.above;
        if constexpr (HAS_CLUSTERS)
            if (searching.is_cluster()) {
                if (thread_index() == 0)
                    memory.block_counts = sums.total;
                searching.barrier();
                const uint32_t theirs =
                    lane_index() < searching.rank
                        ? load_word_from_cluster(&memory.block_counts, lane_index())
                        : 0;
                const uint32_t tied = lesser(wave_total(theirs >> 16), open);
                before = (int)(wave_total(theirs & 0xFFFF) + tied);
                open -= tied;
            }
        count = (int)((sums.total & 0xFFFF) + lesser(sums.total >> 16, open));
        uint32_t tied = lesser(sums.before >> 16, open);
        const uint32_t first_rank = (sums.before & 0xFFFF) + tied;
        for (; tied < open && ties; tied++, ties &= ties - 1)
            marks |= ties & -ties;
        if (THREAD_SCORES * thread_index() == kept_slots)
            memory.kept_again = first_rank;
        list_slots(marks, first_rank);
        if constexpr (HAS_CLUSTERS)
            if (searching.is_cluster())
                cluster_arrive();
    }
};

} // namespace hipkv

#endif
