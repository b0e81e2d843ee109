// Prefix sums over a wave and over a block.
#ifndef HK_DEVICE_SCAN_H
#define HK_DEVICE_SCAN_H

#include "device/wave.h"

namespace hipkv {

// The sum over this lane and those below it. Right in the first LANES lanes.
template <int LANES = WAVE_SIZE>
HK_DEVICE uint32_t wave_running_sum(uint32_t value) {
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        if constexpr (HAS_DPP) {
            value += dpp_carry(value, distance);
        } else {
            const uint32_t below = wave_shuffle(value, (lane_index() - distance) & (WAVE_SIZE - 1));
            value += lane_index() >= distance ? below : 0;
        }
    }
    return value;
}

template <int THREADS>
struct scan_memory {
    uint32_t wave_totals[THREADS / 32];
};

struct prefix_sum {
    uint32_t before; // of the threads below this one
    uint32_t total;
};

// Has one barrier. Another must come before `memory` is used again.
template <int THREADS>
HK_DEVICE prefix_sum block_prefix_sum(scan_memory<THREADS> &memory, uint32_t value) {
    constexpr int WAVES = THREADS / WAVE_SIZE;
    const int wave = thread_index() / WAVE_SIZE;
    const uint32_t running = wave_running_sum(value);
    if (lane_index() == WAVE_SIZE - 1)
        memory.wave_totals[wave] = running;
    block_barrier();
    const uint32_t theirs = memory.wave_totals[lane_index() % WAVES];
    if constexpr (REDUCES_WORDS)
        return {wave_total(lane_index() < wave ? theirs : 0) + running - value,
                wave_total(lane_index() < WAVES ? theirs : 0)};
    const uint32_t waves_running = wave_running_sum<WAVES>(theirs);
    return {wave_broadcast_bits(waves_running - theirs, wave) + running - value,
            wave_broadcast_bits(waves_running, WAVES - 1)};
}

// For a loop of sums: rounds take turns, so none needs a second barrier.
template <int THREADS>
using scan_rounds = scan_memory<THREADS>[2];

// For a kernel of one block, whose shared memory is scan_rounds: calls take(row, sum of the counts
// before it) for each row, after count_of(row) in the same thread. Returns the sum of all. Any
// THREADS counts must add up to less than 2^32.
template <int THREADS, typename CountOf, typename Take>
HK_DEVICE int64_t scan_rows(int64_t rows, CountOf count_of, Take take) {
    int64_t total = 0;
    for (int64_t round = 0; round * THREADS < rows; round++) {
        const int64_t row = round * THREADS + thread_index();
        const prefix_sum sum = block_prefix_sum(shared_memory<scan_rounds<THREADS>>()[round & 1],
                                                row < rows ? count_of(row) : 0);
        if (row < rows)
            take(row, total + sum.before);
        total += sum.total;
    }
    return total;
}

} // namespace hipkv

#endif
