// The codec of fp8, in all three encodings. Every target gives the same bits.
#ifndef HK_DEVICE_FORMATS_FP8_H
#define HK_DEVICE_FORMATS_FP8_H

#include "device/formats/16bit.h"
#include "device/formats/scales.h"

namespace hipkv {

HK_DEVICE bool is_fp8(hipkv_dtype dtype) {
    return dtype == HIPKV_FP8_E4M3 || dtype == HIPKV_FP8_E4M3_FNUZ || dtype == HIPKV_FP8_E5M2;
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

// A dense piece.
HK_DEVICE bytes8 load_fp8(const char *from, bool is_aligned) {
    return load_anywhere<bytes8>(from, is_aligned);
}

// One dense piece, or two neighbours.
template <typename Codes>
HK_DEVICE void store_fp8(char *to, bool is_aligned, const Codes &codes) {
    store_elements<uint8_t>(to, 1, is_aligned, codes, sizeof codes);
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

// The same for two rows of two codes, which come out as two columns.
HK_DEVICE bytes8 transposed_fp8_as_fp16(hipkv_dtype dtype, uint32_t codes) {
    return fp8_as_fp16(dtype, pick_bytes<0, 2, 1, 3>(codes, codes));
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

// An OCP code is worth twice the same FNUZ code, but for -0 and the NaNs. This mends the first, and
// notes the second in the top bits of the bytes of `nans`.
HK_DEVICE uint32_t ocp_as_halved_fnuz(uint32_t codes, uint32_t &nans) {
    const uint32_t magnitudes = codes & 0x7F7F7F7F;
    nans |= magnitudes + 0x01010101;
    return (codes & (magnitudes + 0x7F7F7F7F) & 0x80808080) | magnitudes;
}

// The high halves of numbers that are exact in bf16.
HK_DEVICE bytes8 cut_to_bf16(const packet<float, 4> &values, float scale) {
    const auto bits_of = [&](int i) { return bits_as<uint32_t>(values.at[i] * scale); };
    return {{pick_bytes<2, 3, 6, 7>(bits_of(0), bits_of(1)),
             pick_bytes<2, 3, 6, 7>(bits_of(2), bits_of(3))}};
}

// Eight codes as bf16 of exactly their value times `scale`, over fp8_as_bf16_divisor. gfx950 takes
// only a power of two. A NaN may move to the first.
HK_DEVICE bytes16 fp8_as_bf16(hipkv_dtype dtype, const bytes8 &codes, float scale = 1) {
    const bool is_mended = NATIVE_FP8 == HIPKV_FP8_E4M3_FNUZ && dtype == HIPKV_FP8_E4M3;
    packet<bytes8, 2> halves;
    uint32_t nans = 0;
    for_each<2>([&](int i) {
        const uint32_t word = is_mended ? ocp_as_halved_fnuz(codes.at[i], nans) : codes.at[i];
#if HK_HAS(HK_WIDENS_FP8)
        if (dtype == NATIVE_FP8) {
            halves.at[i] = widen_native_fp8(word, scale);
            return;
        }
#endif
        halves.at[i] = cut_to_bf16(decode_fp8_word(is_mended ? NATIVE_FP8 : dtype, word), scale);
    });
    uint32_t &first = halves.at[0].at[0];
    first = either<uint32_t>(nans & 0x80808080, 0x7FFF, first);
    return bits_as<bytes16>(halves);
}

#ifdef __NVCC__
// NVIDIA multiplies two at once. The scale is exact in bf16.
HK_DEVICE bytes16 scale_bf16(bytes16 pairs, float scale) {
    const uint32_t both = pick_bytes<2, 3, 2, 3>(bits_as<uint32_t>(scale), 0);
    for (uint32_t &pair : pairs.at)
        pair = multiply_bf16_pairs(pair, both);
    return pairs;
}
#endif

HK_DEVICE float fp8_as_bf16_divisor(hipkv_dtype dtype) {
    return NATIVE_FP8 == HIPKV_FP8_E4M3_FNUZ && dtype == HIPKV_FP8_E4M3 ? 2 : 1;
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

// Rounds to nearest even and saturates, infinities too. NaN becomes 0x7F, or 0x80 in FNUZ.
HK_DEVICE uint32_t encode_fp8_code(hipkv_dtype dtype, float value) {
    const bool is_fnuz = dtype == HIPKV_FP8_E4M3_FNUZ, is_e5m2 = dtype == HIPKV_FP8_E5M2;
    const uint32_t dropped_bits = is_e5m2 ? 21 : 20;
    const uint32_t least_normal = bits_as<uint32_t>(is_e5m2   ? 0x1p-14F
                                                    : is_fnuz ? 0x1p-7F
                                                              : 0x1p-6F);
    const float size = float_min(__builtin_fabsf(value), is_e5m2   ? 57344.0F
                                                         : is_fnuz ? 240.0F
                                                                   : 448.0F);
    const uint32_t binade = greater(bits_as<uint32_t>(size) & FLOAT_EXPONENT_BITS, least_normal);
    // Adding this power of two rounds the significand, and leaves it in the sum's low bits.
    const float sum = size + bits_as<float>(binade + (dropped_bits << 23));
    const uint32_t code = ((binade - least_normal) >> dropped_bits) + (bits_as<uint32_t>(sum) & 31);
    const uint32_t sign = is_fnuz && code == 0 ? 0 : bits_as<uint32_t>(value) >> 24 & 0x80;
    return value == value ? sign | code : is_fnuz ? 0x80 : 0x7F;
}

// With no scale.
HK_DEVICE bytes8 encode_fp8(hipkv_dtype dtype, const piece &values) {
    if constexpr (NATIVE_FP8 != HIPKV_DTYPE_NONE)
        if (__builtin_expect(dtype == NATIVE_FP8, 1)) {
            const float *v = values.at;
            return {{encode_native_fp8({{v[0], v[1], v[2], v[3]}}),
                     encode_native_fp8({{v[4], v[5], v[6], v[7]}})}};
        }
    bytes8 codes = {};
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++)
        codes.at[i / 4] |= encode_fp8_code(dtype, values.at[i]) << i % 4 * 8;
    return codes;
}

HK_DEVICE bytes8 quantize(hipkv_dtype dtype, const piece &values, const scale_divisor &divisor) {
    return encode_fp8(dtype, divide_by_scale(values, divisor));
}

} // namespace hipkv

#endif
