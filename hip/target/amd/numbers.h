#ifndef HK_TARGET_AMD_NUMBERS_H
#define HK_TARGET_AMD_NUMBERS_H

#include "target/amd/threads.h"

namespace hipkv {

// Good to a few units in the last place; results below 2^-126 may be 0.
HK_DEVICE float fast_exp2(float x) {
    return __builtin_amdgcn_exp2f(x);
}

HK_DEVICE float fast_log2(float x) {
    return __builtin_amdgcn_logf(x);
}

HK_DEVICE float fast_reciprocal(float x) {
    return __builtin_amdgcn_rcpf(x);
}

HK_DEVICE float square_root(float x) {
    return __builtin_sqrtf(x);
}

// These three ignore a NaN operand, or round once.
HK_DEVICE float float_max(float a, float b) {
    return __builtin_fmaxf(a, b);
}

HK_DEVICE float float_min(float a, float b) {
    return __builtin_fminf(a, b);
}

HK_DEVICE float fused_multiply_add(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}

// max(x, 0) of a sum of products that is not infinite; 0 for NaN. float_max would take a second
// instruction, to quieten a signalling NaN.
HK_DEVICE float positive_part(float x) {
    return __builtin_amdgcn_fmed3f(x, 0, __FLT_MAX__);
}

HK_DEVICE int count_bits(uint64_t bits) {
    return __builtin_popcountll(bits);
}

// The index of the lowest bit that is set. There must be one.
HK_DEVICE int lowest_bit(uint32_t bits) {
    return __builtin_ctz(bits);
}

// Sets a bit that is clear.
HK_DEVICE uint32_t with_bit_if(uint32_t word, int bit, bool is_set) {
    return word | (uint32_t)is_set << bit;
}

// Bytes B0 to B3 of the eight in high:low.
template <int B0, int B1, int B2, int B3>
HK_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
    return __builtin_amdgcn_perm(high, low, B0 | B1 << 8 | B2 << 16 | B3 << 24);
}

HK_DEVICE float fp16_to_float(uint16_t bits) {
    return (float)bits_as<_Float16>(bits);
}

// Exact if the result is, subnormal operands included.
HK_DEVICE uint32_t multiply_fp16_pairs(uint32_t a, uint32_t b) {
    typedef _Float16 pair __attribute__((vector_size(4)));
    return bits_as<uint32_t>(bits_as<pair>(a) * bits_as<pair>(b));
}

// It is NVIDIA's, and never called.
__device__ uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b);

// Packing rounds to nearest even, and makes any NaN 0x7FFF, as NVIDIA's instructions do.
HK_DEVICE uint32_t pack_fp16(float low, float high) {
    const auto round = [](float x) -> uint32_t {
        return x != x ? 0x7FFF : bits_as<uint16_t>((_Float16)x);
    };
    return round(low) | round(high) << 16;
}

HK_DEVICE uint32_t pack_bf16(float low, float high) {
    const auto round = [](float x) -> uint32_t {
        const uint32_t bits = bits_as<uint32_t>(x);
        return x != x ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1);
    };
    return pick_bytes<2, 3, 6, 7>(round(low), round(high));
}

// Packing quickly keeps a NaN only if its payload is short, as that of 16-bit and fp8 inputs is.
HK_DEVICE float with_short_payload(float x) {
    return x != x ? __builtin_nanf("") : x;
}

HK_DEVICE uint32_t pack_fp16_quickly(float low, float high) {
    return bits_as<uint16_t>((_Float16)low) | (uint32_t)bits_as<uint16_t>((_Float16)high) << 16;
}

HK_DEVICE uint32_t pack_bf16_quickly(float low, float high) {
#if HK_HAS(HK_CONVERTS_BF16) && !defined(HK_EMULATOR)
    typedef float wide __attribute__((vector_size(8)));
    typedef __bf16 narrow __attribute__((vector_size(4)));
    return bits_as<uint32_t>(__builtin_convertvector((wide{low, high}), narrow));
#else
    const auto round = [](uint32_t bits) { return bits + 0x7FFF + (bits >> 16 & 1); };
    return pick_bytes<2, 3, 6, 7>(round(bits_as<uint32_t>(low)), round(bits_as<uint32_t>(high)));
#endif
}

#if HK_FP8 != HK_NO_FP8
HK_DEVICE packet<float, 4> decode_native_fp8(uint32_t codes) {
    const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(codes, false);
    const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(codes, true);
    return {{low[0], low[1], high[0], high[1]}};
}

// Every code is exact in fp16, so the packing that rounds towards zero serves.
HK_DEVICE bytes8 native_fp8_as_fp16(uint32_t codes) {
    const packet<float, 4> v = decode_native_fp8(codes);
    return {{bits_as<uint32_t>(__builtin_amdgcn_cvt_pkrtz(v.at[0], v.at[1])),
             bits_as<uint32_t>(__builtin_amdgcn_cvt_pkrtz(v.at[2], v.at[3]))}};
}

#if HK_HAS(HK_WIDENS_FP8)
// Only the scale's exponent counts.
HK_DEVICE bytes8 widen_native_fp8(uint32_t codes, float scale) {
    return {{bits_as<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, scale, false)),
             bits_as<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, scale, true))}};
}
#endif

// Rounds to nearest even and saturates; NaN becomes 0x7F, or 0x80 in FNUZ. The instruction does not
// saturate by itself, so it is given only numbers in range, and NaN is put in afterwards.
HK_DEVICE uint32_t encode_native_fp8(const packet<float, 4> &values) {
    constexpr bool IS_FNUZ = NATIVE_FP8 == HIPKV_FP8_E4M3_FNUZ;
    constexpr float LARGEST = IS_FNUZ ? 240 : 448;
    float bounded[4];
    uint32_t nans = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
        const bool is_nan = __builtin_isnan(values.at[i]);
        bounded[i] = is_nan ? 0 : float_min(float_max(values.at[i], -LARGEST), LARGEST);
        nans |= is_nan ? (IS_FNUZ ? 0x80U : 0x7FU) << 8 * i : 0;
    }
    const int low = __builtin_amdgcn_cvt_pk_fp8_f32(bounded[0], bounded[1], 0, false);
    return (uint32_t)__builtin_amdgcn_cvt_pk_fp8_f32(bounded[2], bounded[3], low, true) | nans;
}
#else
__device__ packet<float, 4> decode_native_fp8(uint32_t codes);
__device__ bytes8 native_fp8_as_fp16(uint32_t codes);
__device__ uint32_t encode_native_fp8(const packet<float, 4> &values);
#endif

} // namespace hipkv

#endif
