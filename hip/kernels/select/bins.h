// Two ways to sort scores into bins. Bin 0 has the greatest, and BINS stands for any outside.
#ifndef HK_KERNELS_SELECT_BINS_H
#define HK_KERNELS_SELECT_BINS_H

#include "kernels/select/segment.h"

namespace hipkv {

constexpr int LOG2_BINS = 11, BINS = 1 << LOG2_BINS;
constexpr int SAMPLES = 32;

// The first round's bins are of one width in scores. Bins of keys would mostly go to exponents that
// never occur.
struct alignas(8) score_bins {
    // From ROUNDER on, floats lie STEP apart. Its bits vanish in the address of a counter.
    static constexpr float ROUNDER = 2, STEP = 0x1p-22F;

    float scale;  // STEP over the width of a bin, which is a power of two
    float origin; // a score of zero lies in bin (origin - ROUNDER) / STEP

    // From a sample of `length` scores in each lane. The bins start at a sample that nearly always
    // lies below the k-th, so most scores are outside, and do not contend for a counter.
    static HK_DEVICE score_bins around(float sample, int32_t length, int k,
                                       float (&samples)[SAMPLES]) {
        constexpr float LEAST_MASK = 0x1p96F; // larger magnitudes are left out
        const bool is_left_out = !(sample > -LEAST_MASK && sample < LEAST_MASK);
        if (lane_index() < SAMPLES)
            samples[lane_index()] = sample;
        wave_barrier();
        float better[4] = {};
        for_each<SAMPLES / 4>([&](int i) {
            const auto others = load<packet<float, 4>>(&samples[4 * i]);
            for_each<4>([&](int j) { better[j] += either(others.at[j] > sample, 1.0F, 0.0F); });
        });
        const float rank = (better[0] + better[1]) + (better[2] + better[3]);
        // Seven samples more than 1.75 times as many as are expected above the k-th.
        constexpr int SAMPLES_WITH_MARGIN = SAMPLES * 7 / 4;
        const bool is_inside =
            !is_left_out && (rank - 7) * (float)length < (float)(SAMPLES_WITH_MARGIN * k);
        const uint32_t key = key_of(bits_as<uint32_t>(sample));
        const uint32_t greatest = wave_greatest_word(is_inside ? key : 0);
        const uint32_t least = ~wave_greatest_word(is_inside ? ~key : 0);
        return from(either(greatest, score_of(least), 0.0F),
                    either(greatest, score_of(greatest), 0.0F));
    }

    HK_DEVICE float score_at(float bin) const {
        return (origin - ROUNDER - bin * STEP) *
               bits_as<float>((254 << 23) - bits_as<uint32_t>(scale));
    }

    // Bin 0 has all scores above it too. NaN, and those below the last, get BINS to `outside`.
    HK_DEVICE uint32_t bin_of(uint32_t score_bits, int outside = BINS) const {
        const float rounded = fused_multiply_add(bits_as<float>(score_bits), -scale, origin);
        return bits_as<uint32_t>(
                   float_max(float_min(rounded, ROUNDER + (float)outside * STEP), ROUNDER)) -
               bits_as<uint32_t>(+ROUNDER);
    }

    // The edges are exact. An edge rounds to the even bin.
    HK_DEVICE uint32_t last_of(uint32_t bin) const {
        const uint32_t edge = key_of(bits_as<uint32_t>(score_at((float)bin - 0.5F)));
        return bin ? edge - bin % 2 : UINT32_MAX;
    }

    HK_DEVICE uint32_t least_of(uint32_t bin) const { return last_of(bin + 1) + 1; }
    HK_DEVICE uint32_t least() const { return least_of(BINS - 1); }

  private:
    // They reach 4 to 8 times as far as `greatest`. A bin spans at least 4 floats, or else its
    // edges would not be exact.
    static HK_DEVICE score_bins from(float least, float greatest) {
        const auto exponent_of = [](float x) { return (int)(bits_as<uint32_t>(x) >> 23 & 0xFF); };
        const int of_width = greater(
            greater(exponent_of(greatest - least) + 3 - LOG2_BINS, exponent_of(least) - 21), 3);
        const float scale = STEP * bits_as<float>((254 - of_width) << 23);
        return {scale, fused_multiply_add(least, scale, ROUNDER + (BINS - 3) * STEP)};
    }
};

// Of the keys from `last` down, `span` far. If `lone_key` is among them, it has a bin of its own,
// so that a tie there is found at once.
struct key_bins {
    HK_DEVICE key_bins(uint32_t least_key, uint32_t last_key, uint32_t lone_key)
        : last(last_key), span(last_key - least_key),
          shift(span < BINS ? 0 : 32 - LOG2_BINS - __builtin_clz(span + span / 512)),
          lone(shift ? lesser(last - lone_key, span + 1) : span + 1),
          padding(has_lone_key() ? -lone & ((1U << shift) - 1) : 0) {}

    HK_DEVICE bool has_lone_key() const { return lone <= span; }

    HK_DEVICE uint32_t bin_of(uint32_t key) const {
        const uint32_t depth = last - key;
        return either<uint32_t>(depth <= span, ((depth + padding) >> shift) + (depth > lone), BINS);
    }

    // The same in fewer instructions, if there is no lone key.
    HK_DEVICE uint32_t plain_bin_of(uint32_t key) const {
        return either<uint32_t>(last - key <= span, (last - key) >> shift, BINS);
    }

    HK_DEVICE uint32_t last_of(uint32_t bin) const { return last - depth_of(bin); }
    HK_DEVICE uint32_t least() const { return last - span; }
    HK_DEVICE uint32_t least_of(uint32_t bin) const {
        return last - lesser(depth_of(bin + 1) - 1, span);
    }

  private:
    const uint32_t last, span;
    const int shift;
    const uint32_t lone, padding; // the lone key's depth, and what makes a bin start there

    HK_DEVICE uint32_t depth_of(uint32_t bin) const {
        const uint32_t lone_bin = (lone + padding) >> shift;
        const uint32_t padded = (bin - (bin > lone_bin)) << shift;
        return either(bin == lone_bin + 1, lone + 1, greater(padded, padding) - padding);
    }
};

} // namespace hipkv

#endif
