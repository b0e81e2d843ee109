// Prefix sums of counts, over a wave or a block. Sums stop at INT32_MAX.
#ifndef HK_DEVICE_PREFIX_SUM_H
#define HK_DEVICE_PREFIX_SUM_H

#include "device/wave.h"

namespace hipkv {

struct prefix {
    int32_t before, total;
};

HK_DEVICE int32_t add_counts(int32_t a, int32_t b) {
    return (int32_t)lesser<uint32_t>((uint32_t)a + (uint32_t)b, INT32_MAX);
}

// Over each aligned group of LANES lanes.
template <int LANES = WAVE_SIZE>
HK_DEVICE prefix wave_prefix(int32_t count) {
    prefix sum = {0, count};
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        const int32_t other = wave_shuffle(sum.total, lane_index() ^ distance);
        if (lane_index() & distance)
            sum.before = add_counts(sum.before, other);
        sum.total = add_counts(sum.total, other);
    }
    return sum;
}

HK_DEVICE prefix wave_count(bool vote) {
    const uint64_t votes = wave_ballot(vote);
    return {count_bits(votes & ((uint64_t{1} << lane_index()) - 1)), count_bits(votes)};
}

// Shared memory, with room for either wave size. Rounds alternate, so each needs one barrier.
template <int THREADS>
struct wave_totals {
    int32_t at[2][THREADS / 32];
};

// Over the block's waves, of a count that all lanes of a wave share. Calls count their rounds.
template <int THREADS>
HK_DEVICE prefix prefix_of_waves(wave_totals<THREADS> &totals, int64_t round, int32_t count) {
    const int wave = thread_index() / WAVE_SIZE;
    int32_t *counts = totals.at[round & 1];
    if (lane_index() == 0)
        counts[wave] = count;
    block_barrier();
    prefix sum = {0, 0};
    UNROLL
    for (int i = 0; i < THREADS / WAVE_SIZE; i++) {
        if (i == wave)
            sum.before = sum.total;
        sum.total = add_counts(sum.total, counts[i]);
    }
    return sum;
}

// For a kernel of one block: calls take(row, sum of the counts before it) for each row, after
// count_of(row) in the same thread. Returns the sum of all.
template <int THREADS, typename CountOf, typename Take>
HK_DEVICE int32_t scan_rows(int64_t rows, CountOf count_of, Take take) {
    int32_t total = 0;
    for (int64_t round = 0; round * THREADS < rows; round++) {
        const int64_t row = round * THREADS + thread_index();
        const prefix lanes = wave_prefix(row < rows ? count_of(row) : 0);
        const prefix waves =
            prefix_of_waves(shared_memory<wave_totals<THREADS>>(), round, lanes.total);
        if (row < rows)
            take(row, add_counts(total, add_counts(waves.before, lanes.before)));
        total = add_counts(total, waves.total);
    }
    return total;
}

} // namespace hipkv

#endif
