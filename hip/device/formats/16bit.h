// Between floats and the stored element types. Every target gives the same bits.
#ifndef HK_DEVICE_FORMATS_16BIT_H
#define HK_DEVICE_FORMATS_16BIT_H

#include "target/target.h"

namespace hipkv {

constexpr float FLOAT_INFINITY = __builtin_huge_valf();

// Kernels move rows in pieces of eight elements.
constexpr int PIECE_WIDTH = 8;
using piece = packet<float, PIECE_WIDTH>;

// "Wide" is bf16 or fp16. With a constant dtype the choice folds away.
HK_DEVICE uint32_t pack_16bit(hipkv_dtype dtype, float low, float high) {
    return dtype == HIPKV_BF16 ? pack_bf16(low, high) : pack_fp16(low, high);
}

// For operands of a product, which no caller sees: a NaN may be any NaN.
HK_DEVICE uint32_t pack_operands(hipkv_dtype dtype, float low, float high) {
    return dtype == HIPKV_BF16 ? pack_bf16_quickly(low, high) : pack_fp16_quickly(low, high);
}

HK_DEVICE float unpack_16bit(hipkv_dtype dtype, uint32_t pair, int half) {
    if (dtype == HIPKV_BF16)
        return bits_as<float>(half ? pair & 0xFFFF0000 : pair << 16);
    return fp16_to_float((uint16_t)(pair >> 16 * half));
}

HK_DEVICE bytes16 encode_16bit(hipkv_dtype dtype, const piece &values) {
    bytes16 bits;
    UNROLL
    for (int i = 0; i < 4; i++)
        bits.at[i] = pack_16bit(dtype, values.at[2 * i], values.at[2 * i + 1]);
    return bits;
}

HK_DEVICE piece decode_16bit(hipkv_dtype dtype, const bytes16 &bits) {
    piece values;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++)
        values.at[i] = unpack_16bit(dtype, bits.at[i / 2], i % 2);
    return values;
}

// Two codes, each in the high byte of its half, as fp16 of 2^-8 (OCP) or 2^-7 (FNUZ) their value.
HK_DEVICE uint32_t e4m3_pair_as_fp16(hipkv_dtype dtype, uint32_t codes) {
    constexpr uint32_t TOP_EXPONENT_BITS = 0x40004000;
    const uint32_t magnitudes = codes >> 1 & 0x3F803F80;
    const uint32_t pair = (codes & 0x80008000) | magnitudes;
    // Carries out of the magnitudes find the NaN codes: all ones in OCP, minus zero in FNUZ.
    if (dtype == HIPKV_FP8_E4M3)
        return pair | ((magnitudes + 0x00800080) & TOP_EXPONENT_BITS);
    const uint32_t is_nan = codes >> 1 & ~(magnitudes + 0x3F803F80) & TOP_EXPONENT_BITS;
    return pair | is_nan | (is_nan - (is_nan >> 6));
}

// Four codes as fp16 of exactly their value over fp8_as_fp16_divisor.
HK_DEVICE bytes8 fp8_as_fp16(hipkv_dtype dtype, uint32_t codes) {
    if constexpr (NATIVE_FP8 != HIPKV_DTYPE_NONE)
        if (dtype == NATIVE_FP8)
            return native_fp8_as_fp16(codes);
    bytes8 pairs = {{pick_bytes<4, 0, 4, 1>(codes, 0), pick_bytes<4, 2, 4, 3>(codes, 0)}};
    if (dtype != HIPKV_FP8_E5M2)
        for_each<2>([&](int i) { pairs.at[i] = e4m3_pair_as_fp16(dtype, pairs.at[i]); });
    return pairs;
}

HK_DEVICE float fp8_as_fp16_divisor(hipkv_dtype dtype) {
    return dtype == NATIVE_FP8 || dtype == HIPKV_FP8_E5M2 ? 1 : dtype == HIPKV_FP8_E4M3 ? 256 : 128;
}

HK_DEVICE packet<float, 4> decode_fp8_word(hipkv_dtype dtype, uint32_t codes) {
    if constexpr (NATIVE_FP8 != HIPKV_DTYPE_NONE)
        if (dtype == NATIVE_FP8)
            return decode_native_fp8(codes);
    const bytes8 pairs = fp8_as_fp16(dtype, codes);
    packet<float, 4> values;
    for_each<4>([&](int i) {
        values.at[i] =
            unpack_16bit(HIPKV_FP16, pairs.at[i / 2], i % 2) * fp8_as_fp16_divisor(dtype);
    });
    return values;
}

HK_DEVICE piece decode_fp8(hipkv_dtype dtype, const bytes8 &codes, float scale) {
    const packet<float, 4> halves[2] = {decode_fp8_word(dtype, codes.at[0]),
                                        decode_fp8_word(dtype, codes.at[1])};
    piece values;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++)
        values.at[i] = halves[i / 4].at[i % 4] * scale;
    return values;
}

// Calls body(dtype) with a constant, so that a loop inside it tests the encoding once.
template <typename Body>
HK_DEVICE void with_fp8_dtype(hipkv_dtype dtype, Body body) {
    if (dtype == HIPKV_FP8_E4M3)
        body(constant<HIPKV_FP8_E4M3>{});
    else if (dtype == HIPKV_FP8_E4M3_FNUZ)
        body(constant<HIPKV_FP8_E4M3_FNUZ>{});
    else
        body(constant<HIPKV_FP8_E5M2>{});
}

} // namespace hipkv

#endif
