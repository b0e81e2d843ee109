// Moving a piece from one element type and place to another: load, convert, store.
//
// IS_FAST_PATH promises that every piece is whole and packed, and that no element has four bytes.
// That leaves one load, one store and half the registers.
#ifndef HK_DEVICE_CONVERT_H
#define HK_DEVICE_CONVERT_H

#include "device/formats/fp8.h"
#include "params/convert.h"

namespace hipkv {

// A piece's bits, from the first word on.
using raw_piece = packet<uint32_t, PIECE_WIDTH>;

struct piece_place {
    char *base;
    int64_t offset, stride;
    hipkv_dtype dtype;
    int count; // of elements; none if it is not positive
    bool is_packed;
};

// Up to `count` elements from `column` on, in the row at `offset` of a view's last dimension.
HK_DEVICE piece_place place_in_row(const hk_view &view, int last, int64_t offset, int column,
                                   int count) {
    return {view.data,
            offset + column * view.strides[last],
            view.strides[last],
            view.dtype,
            count,
            view.is_packed && count >= PIECE_WIDTH && column % PIECE_WIDTH == 0};
}

HK_DEVICE bool has_one_byte(hipkv_dtype dtype) {
    return is_fp8(dtype) || dtype == HIPKV_UINT8;
}

// Tells the compiler that a view has packed 16-bit elements in its dimension `last`.
HK_DEVICE void assume_16bit(hk_view &view, int last) {
    view.dtype = view.dtype == HIPKV_FP16 ? HIPKV_FP16 : HIPKV_BF16;
    view.strides[last] = 2;
}

// The words that both have; the rest are zeros.
template <typename To, typename From>
HK_DEVICE To resized(const From &from) {
    To to = {};
    UNROLL
    for (unsigned i = 0; i < lesser(sizeof(To), sizeof(From)) / 4; i++)
        to.at[i] = from.at[i];
    return to;
}

// Zeros where there are no elements.
template <bool IS_FAST_PATH>
HK_DEVICE raw_piece load_raw(const piece_place &from) {
    if (from.count <= 0)
        return {};
    const char *at = from.base + from.offset;
    const bool is_packed = IS_FAST_PATH || from.is_packed;
    if (has_one_byte(from.dtype))
        return resized<raw_piece>(load_elements<uint8_t>(at, from.stride, is_packed, from.count));
    // With a branch for each size, the words would be moved, and so waited for, after the load.
    if (!IS_FAST_PATH && is_packed)
        return bits_as<raw_piece>(packet<bytes16, 2>{
            {load<bytes16>(at), from.dtype == HIPKV_FP32 ? load<bytes16>(at + 16) : bytes16{}}});
    if (!IS_FAST_PATH && from.dtype == HIPKV_FP32)
        return load_elements<uint32_t>(at, from.stride, false, from.count);
    return resized<raw_piece>(load_16bit<!IS_FAST_PATH>(at, from.stride, is_packed, from.count));
}

template <bool IS_FAST_PATH>
HK_DEVICE void store_raw(const piece_place &to, const raw_piece &raw) {
    if (to.count <= 0)
        return;
    char *at = to.base + to.offset;
    const bool is_packed = IS_FAST_PATH || to.is_packed;
    if (has_one_byte(to.dtype))
        store_elements<uint8_t>(at, to.stride, is_packed, resized<bytes8>(raw), to.count);
    else if (!IS_FAST_PATH && to.dtype == HIPKV_FP32)
        store_elements<uint32_t>(at, to.stride, is_packed, raw, to.count);
    else
        store_16bit<!IS_FAST_PATH>(at, to.stride, is_packed, resized<bytes16>(raw), to.count);
}

// The unscaled types are bf16, fp16 and fp32.
template <bool IS_FAST_PATH>
HK_DEVICE piece decode_unscaled(hipkv_dtype dtype, const raw_piece &raw) {
    const bool is_fp32 = !IS_FAST_PATH && dtype == HIPKV_FP32;
    if (is_fp32 && TARGET & HK_NVIDIA) // the branch is faster, but on AMD see `either`
        return bits_as<piece>(raw);
    const bytes16 bits = resized<bytes16>(raw);
    piece values =
        dtype == HIPKV_BF16 ? decode_16bit(HIPKV_BF16, bits) : decode_16bit(HIPKV_FP16, bits);
    for_each<PIECE_WIDTH>(
        [&](int i) { values.at[i] = either(is_fp32, bits_as<float>(raw.at[i]), values.at[i]); });
    return values;
}

HK_DEVICE float load_unscaled(hipkv_dtype dtype, const char *element) {
    const bool is_fp32 = dtype == HIPKV_FP32;
    const uint32_t bits = is_fp32 ? load<uint32_t>(element) : load<uint16_t>(element);
    return either(is_fp32, bits_as<float>(bits),
                  either(dtype == HIPKV_BF16, unpack_16bit(HIPKV_BF16, bits, 0),
                         unpack_16bit(HIPKV_FP16, bits, 0)));
}

HK_DEVICE raw_piece encode_fp32(const piece &values) {
    raw_piece raw;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++) {
        const float value = values.at[i];
        raw.at[i] = value == value ? bits_as<uint32_t>(value) : 0x7FFFFFFF;
    }
    return raw;
}

template <bool IS_FAST_PATH>
HK_DEVICE raw_piece encode_unscaled(hipkv_dtype dtype, const piece &values) {
    if (dtype == HIPKV_BF16)
        return resized<raw_piece>(encode_16bit(HIPKV_BF16, values));
    if (IS_FAST_PATH || dtype == HIPKV_FP16)
        return resized<raw_piece>(encode_16bit(HIPKV_FP16, values));
    return encode_fp32(values);
}

HK_DEVICE void sanitize(const hk_conversion &conversion, piece &values) {
    if (conversion.sanitized_infinity == 0)
        return;
    UNROLL
    for (float &value : values.at)
        if (!(__builtin_fabsf(value) < FLOAT_INFINITY))
            value = value != value ? 0 : __builtin_copysignf(conversion.sanitized_infinity, value);
}

// The scale is that of fp8.
template <bool IS_FAST_PATH>
HK_DEVICE piece decode_piece(const hk_conversion &conversion, hipkv_dtype dtype,
                             const raw_piece &raw, float scale) {
    piece values;
    if (is_fp8(dtype))
        with_fp8_dtype(dtype,
                       [&](auto fp8) { values = decode_fp8(fp8, resized<bytes8>(raw), scale); });
    else
        values = decode_unscaled<IS_FAST_PATH>(dtype, raw);
    sanitize(conversion, values);
    return values;
}

template <bool IS_FAST_PATH>
HK_DEVICE raw_piece convert_piece(const hk_conversion &conversion, hipkv_dtype from, hipkv_dtype to,
                                  const raw_piece &raw, float from_scale, float to_scale) {
    if (conversion.is_copy)
        return raw;
    const piece values = decode_piece<IS_FAST_PATH>(conversion, from, raw, from_scale);
    return is_fp8(to) ? resized<raw_piece>(quantize(to, values, divisor_of_scale(to_scale)))
                      : encode_unscaled<IS_FAST_PATH>(to, values);
}

} // namespace hipkv

#endif
