// Choosing the greatest of the keys that a block holds in registers.
#ifndef HK_KERNELS_SELECT_RADIX_SELECT_H
#define HK_KERNELS_SELECT_RADIX_SELECT_H

#include "device/scan.h"

namespace hipkv {

// Keys order as their scores do. Both zeros have one key, and every NaN lies below that of -inf.
constexpr uint32_t KEY_OF_ZERO = 0x807FFFFF, LEAST_KEY = KEY_OF_ZERO - 0x7F800000;
constexpr uint32_t NAN_BITS = 0x7FFFFFFF;

HK_DEVICE uint32_t key_of(uint32_t score_bits) {
    const uint32_t sign = (uint32_t)((int32_t)score_bits >> 31);
    return ((score_bits & 0x7FFFFFFF) ^ sign) - sign + KEY_OF_ZERO;
}

HK_DEVICE uint32_t score_bits_of(uint32_t key) {
    return key >= KEY_OF_ZERO ? key - KEY_OF_ZERO : 0x80000000 | (KEY_OF_ZERO - key);
}

// The chosen are all keys above `least`, and `wanted` of the `found` that equal it. Where the two
// counts are equal, no key need equal `least`.
struct alignas(16) threshold {
    uint32_t least, wanted, found;

    HK_DEVICE bool splits_a_tie() const { return wanted != found; }
};

// A thread holds so many keys: their marks are one word.
constexpr int THREAD_KEYS = 32;

template <int THREADS>
struct radix_select {
    static constexpr int DIGIT_BITS = 12, DIGITS = 1 << DIGIT_BITS, OWN_DIGITS = DIGITS / THREADS;
    static constexpr int GROUP = 8;

    // One bit for each position: word [w][i] is for keys[i] of threads 32 w and on.
    using bitmap = uint32_t[THREADS / 32][THREAD_KEYS + 4];
    using digit_counts = packet<uint32_t, OWN_DIGITS>;

    struct shared {
        alignas(16) uint32_t counts[DIGITS + 1]; // the last is for keys that are already decided
        threshold narrowed;
        scan_memory<THREADS> scan;
        alignas(16) bitmap above, equal;
    };

    shared &memory;
    int count;
    // keys[i] stands at position i * THREADS + thread. Those from `count` on must be NaN's.
    uint32_t keys[THREAD_KEYS];

    // Calls body(i) for each key in use: a short row leaves the later groups out.
    template <typename Body>
    HK_DEVICE void for_each(Body body) const {
        UNROLL
        for (int first = 0; first < THREAD_KEYS; first += GROUP) {
            if (first > 0 && first * THREADS >= count)
                break;
            UNROLL
            for (int i = first; i < first + GROUP; i++)
                body(i);
        }
    }

    // Thread 0 has the greatest digits.
    static HK_DEVICE int first_own_digit() { return DIGITS - (thread_index() + 1) * OWN_DIGITS; }

    // A barrier must come between this and the first find_threshold.
    HK_DEVICE void clear_counts() const {
        store(&memory.counts[first_own_digit()], digit_counts{});
    }

    // Counts by digit the keys that agree with `prefix` above it.
    template <int SHIFT, int BITS>
    HK_DEVICE void count_digits(uint32_t prefix) const {
        constexpr uint32_t DECIDED = 1 << BITS;
        const auto digit_of = [&](uint32_t key) {
            return SHIFT + BITS == 32 ? key >> SHIFT
                                      : lesser(key - prefix, DECIDED << SHIFT) >> SHIFT;
        };
        if constexpr (MERGES_SHARED_INCREMENTS) {
            for_each([&](int i) { add_to_shared(&memory.counts[digit_of(keys[i])], 1); });
        } else {
            // Runs of one digit are added at once, or clustered scores would queue at one counter.
            uint32_t run_digit = DECIDED, run = 0;
            for_each([&](int i) {
                const uint32_t digit = digit_of(keys[i]);
                if (digit != run_digit && run_digit != DECIDED)
                    add_to_shared(&memory.counts[run_digit], run);
                run = digit == run_digit ? run + 1 : 1;
                run_digit = digit;
            });
            if (run_digit != DECIDED)
                add_to_shared(&memory.counts[run_digit], run);
        }
    }

    // Finds one more digit of the least chosen key, and clears the counts again.
    template <int SHIFT, int BITS>
    HK_DEVICE threshold narrow(const threshold &known) const {
        count_digits<SHIFT, BITS>(known.least);
        block_barrier();
        const digit_counts counts = load<digit_counts>(&memory.counts[first_own_digit()]);
        clear_counts();
        uint32_t sum = 0;
        UNROLL
        for (int i = 0; i < OWN_DIGITS; i++)
            sum += first_own_digit() < 1 << BITS || BITS == DIGIT_BITS ? counts.at[i] : 0;
        uint32_t above = block_prefix_sum(memory.scan, sum).before;
        if (above < known.wanted && known.wanted <= above + sum) {
            UNROLL
            for (int i = OWN_DIGITS - 1; i >= 0; i--) {
                if (above < known.wanted)
                    memory.narrowed = {known.least | (uint32_t)(first_own_digit() + i) << SHIFT,
                                       known.wanted - above, counts.at[i]};
                above += counts.at[i];
            }
        }
        block_barrier();
        return memory.narrowed;
    }

    HK_DEVICE threshold find_threshold(int k) const {
        threshold known = {0, (uint32_t)k, (uint32_t)greater(count, k)};
        if (known.splits_a_tie())
            known = narrow<20, DIGIT_BITS>(known);
        if (known.splits_a_tie())
            known = narrow<8, DIGIT_BITS>(known);
        if (known.splits_a_tie())
            known = narrow<0, 8>(known);
        return known.least < LEAST_KEY ? threshold{LEAST_KEY, 0, 0} : known;
    }

    template <typename Test>
    HK_DEVICE void mark(bitmap &marks, Test test) const {
        packet<uint32_t, 4> words;
        for_each([&](int i) {
            words.at[i % 4] = (uint32_t)(wave_ballot(test(keys[i])) >> (lane_index() & 32));
            if (i % 4 == 3 && thread_index() % 32 == 0)
                store(&marks[thread_index() / 32][i - 3], words);
        });
    }

    // The marks of 32 positions from `first` on.
    HK_DEVICE uint32_t marks_from(const bitmap &marks, int first) const {
        return first < count ? marks[first % THREADS / 32][first / THREADS] : 0;
    }

    // Lists the chosen positions in ascending order, of a tie the first, and returns their count.
    HK_DEVICE int list_chosen(const threshold &found, uint16_t *positions) const {
        const bool has_tie = found.splits_a_tie();
        const uint32_t last_left_out = found.least - !has_tie;
        mark(memory.above, [&](uint32_t key) { return key > last_left_out; });
        if (has_tie)
            mark(memory.equal, [&](uint32_t key) { return key == found.least; });
        block_barrier();

        // From here on a thread has consecutive positions.
        const int first = THREAD_KEYS * thread_index();
        uint32_t above = marks_from(memory.above, first);
        uint32_t equal = has_tie ? marks_from(memory.equal, first) : 0;
        const uint32_t both_counts = count_bits(above) | (uint32_t)count_bits(equal) << 16;
        const prefix_sum sums = block_prefix_sum(memory.scan, both_counts);
        uint32_t tied = lesser(sums.before >> 16, found.wanted);
        uint16_t *next = positions + (sums.before & 0xFFFF) + tied;
        for (; tied < found.wanted && equal; tied++, equal &= equal - 1)
            above |= equal & -equal;
        for (; above; above &= above - 1)
            *next++ = (uint16_t)(first + lowest_bit(above));
        block_barrier();
        return (int)((sums.total & 0xFFFF) + lesser(sums.total >> 16, found.wanted));
    }
};

} // namespace hipkv

#endif
