// The codec of e2m1. A word has a piece's eight codes, from its low bits on.
#ifndef HK_DEVICE_FORMATS_E2M1_H
#define HK_DEVICE_FORMATS_E2M1_H

#include "device/formats/fp8.h"
#include "target/fp4.h"

namespace hipkv {

// The values are results of arithmetic. NaN becomes 6.
HK_DEVICE uint32_t encode_e2m1(const piece &values) {
    // A magnitude's code is the least of three lines, which meet at 2 and at 4. Adding 2^23 rounds
    // each to nearest even, and leaves it in the sum's low bits.
    constexpr uint32_t ROUNDER_BITS = 0x4B000000;
    uint32_t magnitudes = 0, signs[PIECE_WIDTH];
    for_each<PIECE_WIDTH>([&](int i) {
        const float value = values.at[i];
        const auto line = [=](float slope, float start) {
            return bits_as<uint32_t>(
                fused_multiply_add(__builtin_fabsf(value), slope, 0x1p23F + start));
        };
        const uint32_t code =
            lesser(lesser(lesser(line(2, 0), line(1, 2)), line(0.5F, 4)), ROUNDER_BITS + 7);
        magnitudes += (code - ROUNDER_BITS) << 4 * i;
        // NVIDIA's arithmetic gives no negative NaN.
        signs[i] = bits_as<uint32_t>(TARGET & HK_NVIDIA ? value : float_min(value, 6));
    });
    const auto top_bytes = [&](int i) {
        return pick_bytes<0, 1, 4, 5>(pick_bytes<3, 7, 3, 7>(signs[i], signs[i + 2]),
                                      pick_bytes<3, 7, 3, 7>(signs[i + 4], signs[i + 6]));
    };
    return magnitudes | (top_bytes(0) >> 4 & 0x08080808) | (top_bytes(1) & 0x80808080);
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

// The low and the high bytes of the eight magnitudes in bf16, which holds them exactly.
struct magnitude_tables {
    bytes8 low, high;
};

// In the vendor's order, which on NVIDIA is the codes' own.
HK_DEVICE bytes16 decode_e2m1(const magnitude_tables &tables, uint32_t codes) {
    bytes16 values;
    for_each<2>([&](int half) {
        const uint32_t low = look_up_magnitudes(tables.low, codes, half);
        const uint32_t high =
            look_up_magnitudes(tables.high, codes, half) | (sign_bytes(codes, half) & 0x80808080);
        values.at[2 * half] = pick_bytes<0, 4, 1, 5>(low, high);
        values.at[2 * half + 1] = pick_bytes<2, 6, 3, 7>(low, high);
    });
    return values;
}

// The products have six bits, so they are exact.
HK_DEVICE bytes16 e2m1_as_bf16(uint32_t codes, float e4m3_scale) {
#ifdef __NVCC__
    constexpr magnitude_tables UNSCALED = {{{0xC0800000, 0xC0804000}}, {{0x3F3F3F00, 0x40404040}}};
    return scale_bf16(decode_e2m1(UNSCALED, codes), e4m3_scale);
#elif HK_HAS(HK_WIDENS_FP8)
    const auto halves = decode_native_e2m1(codes);
    return bits_as<bytes16>(packet<bytes8, 2>{
        {cut_to_bf16(halves.at[0], e4m3_scale), cut_to_bf16(halves.at[1], e4m3_scale)}});
#else
    return fp8_as_bf16(WIDENED_E2M1, widen_e2m1(codes), e4m3_scale);
#endif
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
    const piece scale = {{float_max(make_scale(scaling, amax), LEAST_E4M3)}};
    const auto code = (uint8_t)encode_fp8(HIPKV_FP8_E4M3, scale).at[0];
    const float rounded = decode_e4m3_scale(code);
    // An e4m3 scale is never so far from 1 as to need another unit.
    const scale_divisor divisor = {1, rounded, 1 / rounded};
    return {{{encode_e2m1(divide_by_scale(values[0], divisor)),
              encode_e2m1(divide_by_scale(values[1], divisor))}},
            code};
}

} // namespace hipkv

#endif
