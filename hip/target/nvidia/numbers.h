#ifndef HK_TARGET_NVIDIA_NUMBERS_H
#define HK_TARGET_NVIDIA_NUMBERS_H

#include "target/common.h"

namespace hipkv {

HK_DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

HK_DEVICE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

HK_DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

HK_DEVICE float square_root(float x) {
    return __fsqrt_rn(x);
}

HK_DEVICE float float_max(float a, float b) {
    return fmaxf(a, b);
}

HK_DEVICE float float_min(float a, float b) {
    return fminf(a, b);
}

HK_DEVICE float fused_multiply_add(float a, float b, float c) {
    return fmaf(a, b, c);
}

HK_DEVICE float positive_part(float x) {
    return float_max(x, 0);
}

HK_DEVICE int count_bits(uint64_t bits) {
    return __popcll(bits);
}

HK_DEVICE int lowest_bit(uint32_t bits) {
    return __ffs((int)bits) - 1;
}

// Sets a bit that is clear. As a predicated sum, it spares the integer pipe a selection.
HK_DEVICE uint32_t with_bit_if(uint32_t word, int bit, bool is_set) {
    asm("{ .reg .pred set; setp.ne.b32 set, %2, 0; @set add.u32 %0, %0, %1; }"
        : "+r"(word)
        : "r"(1U << bit), "r"((int)is_set));
    return word;
}

template <int B0, int B1, int B2, int B3>
HK_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
    return __byte_perm(low, high, B0 | B1 << 4 | B2 << 8 | B3 << 12);
}

HK_DEVICE float fp16_to_float(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

HK_DEVICE uint32_t multiply_fp16_pairs(uint32_t a, uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Before Hopper there is only the fused form. Adding -0 changes nothing.
HK_DEVICE uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    return a;
}

HK_DEVICE uint32_t pack_fp16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

HK_DEVICE uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

HK_DEVICE float with_short_payload(float x) {
    return x;
}

HK_DEVICE uint32_t pack_fp16_quickly(float low, float high) {
    return pack_fp16(low, high);
}

HK_DEVICE uint32_t pack_bf16_quickly(float low, float high) {
    return pack_bf16(low, high);
}

#if HK_FP8 != HK_NO_FP8
HK_DEVICE bytes8 native_fp8_as_fp16(uint32_t codes) {
    bytes8 pairs;
    // Splitting the word here lets the instruction select its upper half.
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.at[0]), "=r"(pairs.at[1])
        : "r"(codes));
    return pairs;
}

HK_DEVICE packet<float, 4> decode_native_fp8(uint32_t codes) {
    const bytes8 pairs = native_fp8_as_fp16(codes);
    packet<float, 4> values;
    for_each<4>(
        [&](int i) { values.at[i] = fp16_to_float((uint16_t)(pairs.at[i / 2] >> i % 2 * 16)); });
    return values;
}

HK_DEVICE uint32_t encode_native_fp8(const packet<float, 4> &values) {
    uint16_t pairs[2];
    UNROLL
    for (int i = 0; i < 2; i++)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
            : "=h"(pairs[i])
            : "f"(values.at[2 * i + 1]), "f"(values.at[2 * i]));
    return pick_bytes<0, 1, 4, 5>(pairs[0], pairs[1]);
}
#else
__device__ packet<float, 4> decode_native_fp8(uint32_t codes);
__device__ bytes8 native_fp8_as_fp16(uint32_t codes);
__device__ uint32_t encode_native_fp8(const packet<float, 4> &values);
#endif

} // namespace hipkv

#endif
