// Random numbers as functions of (seed, position), so that threads share no state.
#ifndef HK_PROBES_RANDOM_H
#define HK_PROBES_RANDOM_H

#include "target/target.h"

namespace hipkv {

// SplitMix64, by Steele, Lea and Flood.
HK_DEVICE uint64_t random_at(uint64_t seed, uint64_t position) {
    uint64_t bits = seed + (position + 1) * 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31;
}

// Hastings' approximation of the normal quantile, which is good to 4.5e-4.
HK_DEVICE float normal_of(uint32_t bits) {
    constexpr float TWO_LN_2 = 1.3862944F;
    const float tail = ((float)(bits >> 1) + 0.5F) * 0x1p-32F;
    const float t = fast_exp2(0.5F * fast_log2(-TWO_LN_2 * fast_log2(tail)));
    const float size = t - (2.515517F + t * (0.802853F + t * 0.010328F)) /
                               (1 + t * (1.432788F + t * (0.189269F + t * 0.001308F)));
    return bits & 1 ? -size : size;
}

// Where a random permutation of [0, bound) sends `index`: a Feistel network on the next power of
// four, walked until it comes back into range.
HK_DEVICE uint32_t permuted(uint64_t seed, uint32_t index, uint32_t bound) {
    int half_bits = 1;
    while (uint64_t{1} << 2 * half_bits < bound)
        half_bits++;
    const uint32_t mask = (1U << half_bits) - 1;
    do {
        for (uint64_t round = 0; round < 4; round++) {
            const uint32_t low = index & mask;
            const uint32_t noise = (uint32_t)random_at(seed, round << 32 | low) & mask;
            index = low << half_bits | ((index >> half_bits) ^ noise);
        }
    } while (index >= bound);
    return index;
}

} // namespace hipkv

#endif
