// Finding the k-th greatest key of a segment, or of a cluster's segments. Each round counts the
// undecided keys in bins, and leaves undecided only the bin in which the k-th lies.
#ifndef HK_KERNELS_SELECT_THRESHOLD_H
#define HK_KERNELS_SELECT_THRESHOLD_H

#include "device/scan.h"
#include "kernels/select/segment.h"

namespace hipkv {

constexpr uint32_t UNCOUNTED = 1 << 30;

// `above` keys are greater than `last`, and `found` lie from `least` to `last`.
struct alignas(16) threshold {
    uint32_t least, last, above, found;

    static HK_DEVICE threshold undecided() { return {LEAST_KEY, UINT32_MAX, 0, UNCOUNTED}; }

    HK_DEVICE bool exceeds(int k) const { return above + found > (uint32_t)k; }

    // Only one key of the scores' type is left. The bits that the type lacks are ones in its keys.
    HK_DEVICE bool is_tie(uint32_t unused_bits) const {
        return found != UNCOUNTED && last - (least | unused_bits) <= unused_bits;
    }
};

// Bin 0 has the greatest keys. 32 lanes search the groups, and then the pairs of one group.
constexpr int LOG2_BINS = 11, BINS = 1 << LOG2_BINS, GROUPS = 32, GROUP_BINS = BINS / GROUPS;

// The first round's bins are of one width in scores. Bins of keys would mostly go to exponents that
// never occur, and a third round would be the rule.
struct score_bins {
    static constexpr float ROUNDER = 0x1.8p23F, HALF = BINS / 2.0F;

    uint32_t exponent; // the bins reach to 2 to 4 times a magnitude that has it

    static HK_DEVICE score_bins around(uint32_t sample_bits) {
        const uint32_t magnitude = sample_bits & 0x7FFFFFFF;
        const uint32_t greatest = wave_greatest_word(magnitude < INFINITY_BITS ? magnitude : 0);
        return {lesser(greater(greatest >> 23, 20U), 240U)};
    }

    HK_DEVICE float width() const { return bits_as<float>((exponent + 3 - LOG2_BINS) << 23); }
    HK_DEVICE float inverse() const { return bits_as<float>((251 + LOG2_BINS - exponent) << 23); }
    HK_DEVICE float score_at(float bin) const { return (HALF - bin) * width(); }

    // Bin 0 has all scores above it too. NaN, and those below the last, get BINS to `outside`.
    HK_DEVICE uint32_t bin_of(uint32_t score_bits, int outside = BINS) const {
        const float rounded =
            fused_multiply_add(bits_as<float>(score_bits), -inverse(), ROUNDER + HALF);
        return bits_as<uint32_t>(float_max(float_min(rounded, ROUNDER + (float)outside), ROUNDER)) -
               bits_as<uint32_t>(+ROUNDER);
    }

    // The width is a power of two, so the edges are exact. An edge rounds to the even bin.
    HK_DEVICE uint32_t last_of(uint32_t bin) const {
        const uint32_t edge = key_of(bits_as<uint32_t>(score_at((float)bin - 0.5F)));
        return bin ? edge - bin % 2 : UINT32_MAX;
    }

    HK_DEVICE uint32_t least_of(uint32_t bin) const { return last_of(bin + 1) + 1; }
    HK_DEVICE uint32_t least() const { return least_of(BINS - 1); }
};

struct key_bins {
    uint32_t last, span;
    int shift = greater(32 - LOG2_BINS - __builtin_clz(span | 1), 0);

    HK_DEVICE uint32_t bin_of(uint32_t key) const {
        return either<uint32_t>(last - key <= span, (last - key) >> shift, BINS);
    }

    HK_DEVICE uint32_t last_of(uint32_t bin) const { return last - (bin << shift); }
    HK_DEVICE uint32_t least() const { return last - span; }

    HK_DEVICE uint32_t least_of(uint32_t bin) const {
        return last - lesser(bin << shift | ((1U << shift) - 1), span);
    }
};

// The blocks that share a row, if they are a cluster.
struct team {
    int rank, blocks; // a power of two

    HK_DEVICE bool is_cluster() const { return HAS_CLUSTERS && blocks > 1; }

    HK_DEVICE void barrier() const {
        if constexpr (HAS_CLUSTERS)
            if (is_cluster())
                return cluster_barrier_for_own_stores();
        block_barrier();
    }

    // Calls take() with this word of each block's shared memory. With no branch between the loads,
    // they are on their way together.
    template <int BLOCKS = HAS_CLUSTERS ? HK_WIDE_CLUSTER : 1, typename Take>
    HK_DEVICE void gather(const void *word, Take take) const {
        if constexpr (BLOCKS == 1)
            take(load<uint32_t>(word));
        else if (blocks == BLOCKS)
            for_each<BLOCKS>([&](int i) { take(load_word_from_cluster(word, i)); });
        else
            gather<BLOCKS / 2>(word, take);
    }
};

struct histogram_memory {
    alignas(
        16) uint32_t counts[BINS + 64]; // zeros between rounds; nothing reads those past the bins
    // Rounds take turns, since other blocks may still read those of the round before.
    struct {
        alignas(8) uint16_t bins[BINS];
        uint32_t groups[GROUPS];
    } totals[2];
    threshold narrowed;
};

template <int THREADS>
struct threshold_search {
    static constexpr int OWN_BINS = BINS / THREADS;
    using own_counts = packet<uint32_t, OWN_BINS>;

    histogram_memory &memory;
    segment &own;
    const team blocks;
    const int k;
    int turn = 0;

    // A barrier must come between this and a block's first search.
    static HK_DEVICE void prepare(histogram_memory &memory) {
        store(&memory.counts[OWN_BINS * thread_index()], own_counts{});
    }

    // Turns the scores into keys. `unused_bits` are the low bits that their type lacks.
    HK_DEVICE threshold among_scores(score_bins bins, uint32_t unused_bits) {
        count_scores(bins);
        narrow(bins, threshold::undecided());
        own.make_keys();
        block_barrier();
        return among_keys(memory.narrowed, unused_bits);
    }

    // If the result exceeds k, the found keys are all equal.
    HK_DEVICE threshold among_keys(threshold known, uint32_t unused_bits) {
        NO_UNROLL
        while (known.exceeds(k) && !known.is_tie(unused_bits)) {
            const key_bins bins = {known.last, known.last - known.least};
            count(bins);
            narrow(bins, known);
            block_barrier();
            known = memory.narrowed;
        }
        return known;
    }

  private:
    // Nearly all scores have a bin, and few share one, so a search for runs would seldom pay.
    HK_DEVICE void count_scores(const score_bins &bins) const {
        if (MERGES_SHARED_INCREMENTS || !own.is_in_use)
            return count(bins);
        const uint32_t first = bins.bin_of(own.words[0]);
        const bool repeats = first < BINS && first == bins.bin_of(own.words[THREAD_SCORES / 2]);
        if (count_bits(wave_ballot(repeats)) > WAVE_SIZE / 8)
            return count(bins);
        const int outside = BINS + lane_index();
        own.for_each(
            [&](int i) { add_to_shared(&memory.counts[bins.bin_of(own.words[i], outside)], 1); });
    }

    template <typename Bins>
    HK_DEVICE void count(const Bins &bins) const {
        if constexpr (MERGES_SHARED_INCREMENTS) {
            own.for_each(
                [&](int i) { add_to_shared(&memory.counts[bins.bin_of(own.words[i])], 1); });
        } else {
            // Runs in one bin are added at once, or clustered scores would queue at one counter.
            uint32_t run_bin = 0, run = 0;
            own.for_each([&](int i) {
                const uint32_t bin = bins.bin_of(own.words[i]);
                if (bin == BINS)
                    return;
                if (bin != run_bin && run > 0)
                    add_to_shared(&memory.counts[run_bin], run);
                run = bin == run_bin ? run + 1 : 1;
                run_bin = bin;
            });
            if (run > 0)
                add_to_shared(&memory.counts[run_bin], run);
        }
    }

    // Leaves the result in memory.narrowed, for after the next barrier.
    template <typename Bins>
    HK_DEVICE void narrow(const Bins &bins, const threshold &known) {
        auto &totals = memory.totals[turn];
        turn ^= 1;
        block_barrier();
        const own_counts counts = load<own_counts>(&memory.counts[OWN_BINS * thread_index()]);
        prepare(memory);
        packet<uint16_t, OWN_BINS> short_counts;
        uint32_t sum = 0;
        for_each<OWN_BINS>([&](int i) {
            short_counts.at[i] = (uint16_t)counts.at[i];
            sum += counts.at[i];
        });
        store(&totals.bins[OWN_BINS * thread_index()], short_counts);
        sum = wave_sum<GROUP_BINS / OWN_BINS>(sum);
        if (OWN_BINS * thread_index() % GROUP_BINS == 0)
            totals.groups[OWN_BINS * thread_index() / GROUP_BINS] = sum;
        blocks.barrier();
        // The last wave is the likeliest to have no scores.
        if (uniform_wave_index() == THREADS / WAVE_SIZE - 1)
            find_bin(totals.groups, totals.bins, bins, known);
    }

    template <typename Bins>
    HK_DEVICE void find_bin(const uint32_t *groups, const uint16_t *counts, const Bins &bins,
                            const threshold &known) const {
        const int lane = lane_index() % GROUPS;
        uint32_t in_group = 0;
        blocks.gather(&groups[lane], [&](uint32_t count) { in_group += count; });
        const uint32_t through_group = known.above + wave_running_sum<GROUPS>(in_group);
        const auto reaching = (uint32_t)wave_ballot(through_group >= (uint32_t)k);
        if (!reaching) { // the k-th lies below the bins, or there is none
            const uint32_t least = bins.least();
            const bool has_more = least > known.least;
            if (lane_index() == GROUPS - 1)
                memory.narrowed = {known.least, least - 1, through_group, has_more ? UNCOUNTED : 0};
            return;
        }
        const int group = lowest_bit(reaching), first_bin = group * GROUP_BINS + 2 * lane;
        uint32_t both = 0, second = 0;
        blocks.gather(&counts[first_bin], [&](uint32_t pair) {
            both += pair;
            second += pair >> 16;
        });
        const uint32_t first = both - (second << 16);
        const uint32_t through = wave_broadcast_bits(through_group - in_group, group) +
                                 wave_running_sum<GROUPS>(first + second);
        const bool is_second = through - second < (uint32_t)k;
        const uint32_t found = is_second ? second : first, bin = first_bin + is_second;
        const uint32_t above = through - second - (is_second ? 0 : first);
        if (lane_index() < GROUPS && above < (uint32_t)k && above + found >= (uint32_t)k)
            memory.narrowed = {bins.least_of(bin), bins.last_of(bin), above, found};
    }
};

} // namespace hipkv

#endif
