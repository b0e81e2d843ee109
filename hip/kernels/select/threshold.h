// Finding the k-th greatest key of a segment, or of a cluster's segments. Each round counts the
// undecided keys in bins, and leaves undecided only the bin in which the k-th lies.
#ifndef HK_KERNELS_SELECT_THRESHOLD_H
#define HK_KERNELS_SELECT_THRESHOLD_H

#include "device/scan.h"
#include "kernels/select/bins.h"
#include "kernels/select/team.h"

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

// In a cluster, 32 lanes search the groups of bins, and then the pairs of one group.
constexpr int GROUPS = 32, GROUP_BINS = BINS / GROUPS;

template <int THREADS>
struct histogram_memory {
    alignas(16) uint32_t counts[BINS + 64]; // zeros between rounds; nothing reads the last 64
    alignas(16) float samples[SAMPLES];
    score_bins first_bins;
    threshold narrowed;
    scan_memory<THREADS> scan;
    // For a cluster. Rounds take turns, since other blocks may still read those of the round
    // before.
    struct {
        alignas(16) uint16_t bins[CAN_CLUSTER<THREADS> ? BINS : 1];
        uint32_t groups[GROUPS];
    } totals[2];
};

template <int THREADS>
struct threshold_search {
    static constexpr int OWN_BINS = BINS / THREADS;
    using own_counts = packet<uint32_t, OWN_BINS>;

    histogram_memory<THREADS> &memory;
    segment &own;
    const team blocks;
    const int k;
    const uint32_t most_left; // so many undecided keys need no further round
    int turn = 0;

    // A barrier must come between this and a block's first search.
    static HK_DEVICE void prepare(histogram_memory<THREADS> &memory) {
        store(&memory.counts[OWN_BINS * thread_index()], own_counts{});
    }

    // The last wave is the likeliest to have no scores.
    static HK_DEVICE bool is_last_wave() { return uniform_wave_index() == THREADS / WAVE_SIZE - 1; }

    // The last wave has a sample of the `length` scores that compete.
    HK_DEVICE threshold among_scores(float sample, int32_t length) {
        if (is_last_wave()) {
            const score_bins bins = score_bins::around(sample, length, k, memory.samples);
            if (lane_index() == 0)
                memory.first_bins = bins;
        }
        block_barrier();
        const score_bins bins = memory.first_bins;
        count_scores(bins);
        return narrow(bins, threshold::undecided());
    }

    // `unused_bits` are the low bits that the scores' type lacks.
    HK_DEVICE bool needs_round(const threshold &known, uint32_t unused_bits) const {
        return known.found > most_left && known.exceeds(k) && !known.is_tie(unused_bits);
    }

    // The segment must hold keys.
    HK_DEVICE threshold among_keys(threshold known, uint32_t unused_bits) {
        NO_UNROLL
        while (needs_round(known, unused_bits)) {
            const key_bins bins(known.least, known.last, likeliest_tie(known));
            if (MERGES_SHARED_INCREMENTS && !bins.has_lone_key())
                count([&](uint32_t key) { return bins.plain_bin_of(key); });
            else
                count([&](uint32_t key) { return bins.bin_of(key); });
            known = narrow(bins, known);
        }
        return known;
    }

  private:
    // A large tie is among the samples. Zero is common, and lies among the most keys.
    HK_DEVICE uint32_t likeliest_tie(const threshold &known) const {
        const uint32_t key = key_of(bits_as<uint32_t>(memory.samples[lane_index() % SAMPLES]));
        const uint32_t sampled =
            wave_greatest_word(key >= known.least && key <= known.last ? key : 0);
        return sampled ? sampled : KEY_OF_ZERO;
    }

    // Few scores share a bin, so a search for runs would seldom pay.
    HK_DEVICE void count_scores(const score_bins &bins) const {
        const auto bin_of = [&](uint32_t score_bits) { return bins.bin_of(score_bits); };
        if (MERGES_SHARED_INCREMENTS || !own.is_in_use)
            return count(bin_of);
        const uint32_t first = bins.bin_of(own.words[0]);
        const bool repeats = first < BINS && first == bins.bin_of(own.words[THREAD_SCORES / 2]);
        if (count_bits(wave_ballot(repeats)) > WAVE_SIZE / 8)
            return count(bin_of);
        const int outside = BINS + lane_index();
        own.for_each(
            [&](int i) { add_to_shared(&memory.counts[bins.bin_of(own.words[i], outside)], 1); });
    }

    template <typename BinOf>
    HK_DEVICE void count(BinOf bin_of) const {
        if constexpr (MERGES_SHARED_INCREMENTS) {
            own.for_each([&](int i) { add_to_shared(&memory.counts[bin_of(own.words[i])], 1); });
        } else {
            // Runs in one bin are added at once, or clustered scores would queue at one counter.
            uint32_t run_bin = 0, run = 0;
            own.for_each([&](int i) {
                const uint32_t bin = bin_of(own.words[i]);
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

    template <typename Bins>
    HK_DEVICE threshold narrow(const Bins &bins, const threshold &known) {
        block_barrier();
        const own_counts counts = load<own_counts>(&memory.counts[OWN_BINS * thread_index()]);
        prepare(memory);
        uint32_t sum = 0;
        for_each<OWN_BINS>([&](int i) { sum += counts.at[i]; });
        const found_bin kth = blocks.is_cluster() ? find_in_cluster(counts, sum, known.above)
                                                  : find_in_block(counts, sum, known.above);
        if (kth.bin == BINS) {
            const uint32_t least = bins.least();
            memory.narrowed = {known.least, least - 1, kth.above,
                               least > known.least ? UNCOUNTED : 0};
        } else if (kth.bin >= 0) {
            memory.narrowed = {bins.least_of(kth.bin), bins.last_of(kth.bin), kth.above, kth.count};
        }
        block_barrier();
        return memory.narrowed;
    }

    // One thread finds it. If the k-th lies below the bins, or there is none, its bin is BINS.
    struct found_bin {
        int bin = -1;
        uint32_t above = 0, count = 0;
    };

    // Of so many bins from `first` on, which `above` keys precede.
    template <int COUNT>
    HK_DEVICE found_bin find_among(const packet<uint32_t, COUNT> &counts, int first,
                                   uint32_t above) const {
        found_bin kth;
        for_each<COUNT>([&](int i) {
            if (above < (uint32_t)k)
                kth = {first + i, above, counts.at[i]};
            above += counts.at[i];
        });
        return above >= (uint32_t)k    ? kth
               : first + COUNT == BINS ? found_bin{BINS, above, 0}
                                       : found_bin{};
    }

    HK_DEVICE found_bin find_in_block(const own_counts &counts, uint32_t sum,
                                      uint32_t above) const {
        above += block_prefix_sum(memory.scan, sum).before;
        const bool is_last = thread_index() == THREADS - 1;
        if (above >= (uint32_t)k || (above + sum < (uint32_t)k && !is_last))
            return {};
        return find_among(counts, OWN_BINS * thread_index(), above);
    }

    HK_DEVICE found_bin find_in_cluster(const own_counts &counts, uint32_t sum, uint32_t above) {
        if constexpr (HAS_CLUSTERS && CAN_CLUSTER<THREADS>) {
            auto &totals = memory.totals[turn];
            turn ^= 1;
            packet<uint16_t, OWN_BINS> short_counts;
            for_each<OWN_BINS>([&](int i) { short_counts.at[i] = (uint16_t)counts.at[i]; });
            store(&totals.bins[OWN_BINS * thread_index()], short_counts);
            sum = wave_sum<GROUP_BINS / OWN_BINS>(sum);
            if (OWN_BINS * thread_index() % GROUP_BINS == 0)
                totals.groups[OWN_BINS * thread_index() / GROUP_BINS] = sum;
            cluster_barrier_for_own_stores();
            if (!is_last_wave())
                return {};

            uint32_t in_group = 0;
            blocks.gather(&totals.groups[lane_index()], [&](uint32_t count) { in_group += count; });
            above += wave_running_sum(in_group) - in_group;
            const int group = count_bits(wave_ballot(above < (uint32_t)k)) - 1;
            const int first = group * GROUP_BINS + 2 * lane_index();
            uint32_t both = 0, second = 0;
            blocks.gather(&totals.bins[first], [&](uint32_t pair) {
                both += pair;
                second += pair >> 16;
            });
            both += second - (second << 16);
            return find_among<2>({{both - second, second}}, first,
                                 wave_broadcast_bits(above, group) + wave_running_sum(both) - both);
        }
        return {};
    }
};

} // namespace hipkv

#endif
