// The codec of e2m1. A word has a piece's eight codes, from its low bits on.
#ifndef HK_DEVICE_FORMATS_E2M1_H
#define HK_DEVICE_FORMATS_E2M1_H

#include "device/formats/fp8.h"
#include "target/fp4.h"

namespace hipkv {

HK_DEVICE uint32_t encode_e2m1(float value) {
    const float size = float_min(__builtin_fabsf(value), 6);
    // Below 1 the steps are halves, as they are in fp32 from 2^22 on. From 1, one fraction bit
    // stays.
    const uint32_t bits = bits_as<uint32_t>(size);
    const uint32_t subnormal = bits_as<uint32_t>(size + 0x1p22F) & 7;
    const uint32_t normal = ((bits + 0x1FFFFF + (bits >> 22 & 1)) >> 22) - 2 * 126;
    const uint32_t sign = either(value == value, bits_as<uint32_t>(value) >> 28 & 8, 0U);
    return either(size < 1, subnormal, normal) | sign;
}

// Every code is exact in fp8. This is the encoding that the chip decodes most cheaply.
constexpr hipkv_dtype WIDENED_E2M1 = NATIVE_FP8 ? NATIVE_FP8 : HIPKV_FP8_E5M2;

// -0 becomes 0, since it is NaN in FNUZ.
HK_DEVICE bytes8 widen_e2m1(uint32_t codes) {
    // The eight magnitudes, negated.
    constexpr bytes8 TABLE = WIDENED_E2M1 == HIPKV_FP8_E4M3   ? bytes8{{0xBCB8B000, 0xCCC8C4C0}}
                             : WIDENED_E2M1 == HIPKV_FP8_E5M2 ? bytes8{{0xBEBCB800, 0xC6C4C2C0}}
                                                              : bytes8{{0xC4C0B800, 0xD4D0CCC8}};
    bytes8 halves;
    for_each<2>([&](int half) {
        halves.at[half] =
            look_up_magnitudes(TABLE, codes, half) & (sign_bytes(codes, half) | 0x7F7F7F7F);
    });
    if constexpr ((TARGET & HK_NVIDIA) != 0)
        return halves;
    // AMD's halves are the even codes and the odd ones.
    return {{pick_bytes<0, 4, 1, 5>(halves.at[0], halves.at[1]),
             pick_bytes<2, 6, 3, 7>(halves.at[0], halves.at[1])}};
}

// The scale of DeepSeek-V4.1's codes, from the low byte.
HK_DEVICE float decode_e4m3_scale(uint32_t byte) {
    return decode_fp8_word(HIPKV_FP8_E4M3, byte).at[0];
}

HK_DEVICE piece decode_e2m1_piece(uint32_t codes, float scale) {
    piece values = decode_fp8(WIDENED_E2M1, widen_e2m1(codes & 0x77777777), scale);
    for_each<PIECE_WIDTH>([&](int i) {
        values.at[i] =
            bits_as<float>(bits_as<uint32_t>(values.at[i]) ^ (codes << (28 - 4 * i) & 0x80000000));
    });
    return values;
}

// Two pieces, which are a group.
struct e2m1_group {
    bytes8 codes;
    uint8_t scale;
};

HK_DEVICE e2m1_group quantize_e2m1(const hipkv_scaling &scaling, const piece (&values)[2]) {
    constexpr float LEAST_E4M3 = 0x1p-9F;
    const float amax =
        float_max(largest_finite_magnitude(values[0]), largest_finite_magnitude(values[1]));
    e2m1_group group = {
        {},
        (uint8_t)encode_fp8_code(HIPKV_FP8_E4M3, float_max(make_scale(scaling, amax), LEAST_E4M3))};
    const scale_divisor divisor = divisor_of_scale(decode_e4m3_scale(group.scale));
    for_each<2>([&](int half) {
        const piece quotients = divide_by_scale(values[half], divisor);
        for_each<PIECE_WIDTH>(
            [&](int i) { group.codes.at[half] |= encode_e2m1(quotients.at[i]) << 4 * i; });
    });
    return group;
}

} // namespace hipkv

#endif
