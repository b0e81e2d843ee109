// The codec of bf16 and fp16. Every target gives the same bits.
#ifndef HK_DEVICE_FORMATS_16BIT_H
#define HK_DEVICE_FORMATS_16BIT_H

#include "device/pieces.h"

namespace hipkv {

// With a constant dtype the choice folds away.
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

// A dense piece.
HK_DEVICE bytes16 load_16bit(const char *from, bool is_aligned) {
    return load_anywhere<bytes16>(from, is_aligned);
}

// A row with scales of its own may start on any byte, and so may its 16-bit part. Those pieces are
// whole and dense.
HK_DEVICE bool is_odd(const char *address) {
    return (uintptr_t)address % 2 != 0;
}

// These two take a piece at any stride, as load_elements does.
template <bool MAY_BE_ODD>
HK_DEVICE bytes16 load_16bit(const char *from, int64_t stride, bool is_packed, int count) {
    if (MAY_BE_ODD && !is_packed && is_odd(from))
        return load_16bit(from, false);
    return load_elements<uint16_t>(from, stride, is_packed, count);
}

template <bool MAY_BE_ODD>
HK_DEVICE void store_16bit(char *to, int64_t stride, bool is_packed, const bytes16 &bits,
                           int count) {
    if (MAY_BE_ODD && !is_packed && is_odd(to))
        store_elements<uint8_t>(to, 1, false, bits, sizeof bits);
    else
        store_elements<uint16_t>(to, stride, is_packed, bits, count);
}

} // namespace hipkv

#endif
