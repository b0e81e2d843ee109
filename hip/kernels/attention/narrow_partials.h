// Partial results in half of fp32's bytes: four columns are 14-bit integers with one exponent.
// bf16 would round the result twice, and fp16 lacks the range.
#ifndef HK_KERNELS_ATTENTION_NARROW_PARTIALS_H
#define HK_KERNELS_ATTENTION_NARROW_PARTIALS_H

#include "device/formats/16bit.h"

namespace hipkv {

// Each word has two integers below half of the exponent.
constexpr int NARROW_BITS = 14, NARROW_MASK = (1 << NARROW_BITS) - 1;

HK_DEVICE bytes8 narrow_columns(const packet<float, 4> &columns) {
    uint32_t largest = 0;
    for_each<4>(
        [&](int i) { largest = greater(largest, bits_as<uint32_t>(columns.at[i]) & 0x7FFFFFFF); });
    // The carry leaves room to round up. Exponent 255 marks columns that are not finite.
    const uint32_t exponent = greater(lesser((largest + 0x1000) >> 23, 255U), NARROW_BITS - 1U);
    const float scale = bits_as<float>((254 + NARROW_BITS - 2 - exponent) << 23);
    const auto rounded = [&](int i) {
        return bits_as<uint32_t>(fused_multiply_add(columns.at[i], scale, 0x1.8p23F)) & NARROW_MASK;
    };
    return {{rounded(0) | rounded(1) << NARROW_BITS | exponent << 28,
             rounded(2) | rounded(3) << NARROW_BITS | exponent >> 4 << 28}};
}

HK_DEVICE packet<float, 4> widen_columns(const bytes8 &bits) {
    const uint32_t exponent = bits.at[0] >> 28 | bits.at[1] >> 28 << 4;
    const float scale =
        bits_as<float>(exponent == 255 ? 0x7FFFFFFF : (exponent - (NARROW_BITS - 2)) << 23);
    packet<float, 4> columns;
    for_each<4>([&](int i) {
        const auto top = (int32_t)(bits.at[i / 2] << (32 - (i % 2 + 1) * NARROW_BITS));
        columns.at[i] = (float)(top >> (32 - NARROW_BITS)) * scale;
    });
    return columns;
}

} // namespace hipkv

#endif
