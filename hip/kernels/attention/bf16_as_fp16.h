// bf16 numbers as fp16 ones times a power of two, with no rounding.
#ifndef HK_KERNELS_ATTENTION_BF16_AS_FP16_H
#define HK_KERNELS_ATTENTION_BF16_AS_FP16_H

#include "device/formats/16bit.h"

namespace hipkv {

HK_DEVICE int biased_exponent(float x) {
    return (int)(bits_as<uint32_t>(x) >> 23 & 0xFF);
}

// Of an fp8 row's factor. Within these, sums of weights over factors stay finite.
constexpr int LEAST_EXPONENT = 127 - 80, MOST_EXPONENT = 127 + 120;

// From 1 to 253, so that the reciprocal is normal too.
struct power_of_two {
    int biased;

    HK_DEVICE float value() const { return bits_as<float>(biased << 23); }
    HK_DEVICE float reciprocal() const { return bits_as<float>((254 - biased) << 23); }
};

// bf16 numbers are exact in fp16 once they are divided by the power of this biased exponent.
HK_DEVICE int exponent_for_fp16(const bytes16 &bf16) {
    float largest = 0;
    UNROLL
    for (const float value : decode_16bit(HIPKV_BF16, bf16).at)
        largest = float_max(largest, __builtin_fabsf(value));
    return biased_exponent(largest) - 15;
}

HK_DEVICE bytes16 bf16_as_fp16(const bytes16 &bf16, power_of_two divisor) {
    const piece values = decode_16bit(HIPKV_BF16, bf16);
    bytes16 fp16;
    for_each<4>([&](int i) {
        fp16.at[i] = pack_fp16_quickly(values.at[2 * i] * divisor.reciprocal(),
                                       values.at[2 * i + 1] * divisor.reciprocal());
    });
    return fp16;
}

} // namespace hipkv

#endif
