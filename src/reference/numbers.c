#include "reference/numbers.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

typedef struct float_type {
    int exponent_bits, mantissa_bits, bias;
    uint32_t largest; /* the code of the largest finite value */
    bool has_infinity;
} float_type;

static const float_type types[] = {
    [HIPKV_BF16] = {8, 7, 127, 0x7F7F, true},       [HIPKV_FP16] = {5, 10, 15, 0x7BFF, true},
    [HIPKV_FP32] = {8, 23, 127, 0x7F7FFFFF, true},  [HIPKV_FP8_E4M3] = {4, 3, 7, 0x7E, false},
    [HIPKV_FP8_E4M3_FNUZ] = {4, 3, 8, 0x7F, false}, [HIPKV_FP8_E5M2] = {5, 2, 15, 0x7B, true}};

static uint32_t sign_bit(const float_type *type) {
    return UINT32_C(1) << (type->exponent_bits + type->mantissa_bits);
}

/* ldexp for exponents of normal doubles. The library's takes most of a reference's time. */
static double scaled(double value, int exponent) {
    const uint64_t bits = (uint64_t)(1023 + exponent) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return value * power;
}

double decode_number(hipkv_dtype dtype, uint32_t bits) {
    const float_type *type = &types[dtype];
    const uint32_t magnitude = bits & (sign_bit(type) - 1);
    /* Signs are random, so a branch on them would be most of this function's time. */
    const double sign = 1 - 2 * ((bits & sign_bit(type)) != 0);
    if (dtype == HIPKV_FP8_E4M3_FNUZ && bits == 0x80)
        return NAN;
    if (magnitude > type->largest)
        return type->has_infinity && magnitude == type->largest + 1 ? sign * INFINITY : NAN;
    const uint32_t implicit_one = UINT32_C(1) << type->mantissa_bits;
    const int exponent = (int)(magnitude >> type->mantissa_bits);
    const uint32_t significand = (magnitude & (implicit_one - 1)) + (exponent ? implicit_one : 0);
    return sign * scaled(significand, (exponent ? exponent : 1) - type->bias - type->mantissa_bits);
}

uint32_t encode_number(hipkv_dtype dtype, double value) {
    const float_type *type = &types[dtype];
    const bool is_fnuz = dtype == HIPKV_FP8_E4M3_FNUZ, saturates = sign_bit(type) == 0x80;
    if (isnan(value))
        return is_fnuz ? 0x80 : sign_bit(type) - 1;
    const double size = fmin(fabs(value), 0x1p200);
    const int least = 1 - type->bias;
    const int exponent = size < scaled(1, least) ? least : ilogb(size);
    /* A significand that rounds up to two carries into the exponent by itself. */
    const double code = scaled(exponent - least, type->mantissa_bits) +
                        nearbyint(scaled(size, type->mantissa_bits - exponent));
    const uint32_t magnitude = (uint32_t)fmin(code, type->largest + (saturates ? 0 : 1));
    return signbit(value) && !(is_fnuz && magnitude == 0) ? magnitude | sign_bit(type) : magnitude;
}

double round_number(hipkv_dtype dtype, double value) {
    return decode_number(dtype, encode_number(dtype, value));
}

double largest_number(hipkv_dtype dtype) {
    return decode_number(dtype, types[dtype].largest);
}

double read_number(hipkv_dtype dtype, const void *at) {
    uint32_t bits = 0;
    for (int i = 0; 8 * i < types[dtype].exponent_bits + types[dtype].mantissa_bits; i++)
        bits |= (uint32_t)((const uint8_t *)at)[i] << 8 * i;
    return decode_number(dtype, bits);
}

void write_number(hipkv_dtype dtype, void *at, double value) {
    const uint32_t bits = encode_number(dtype, value);
    memcpy(at, &bits, hipkv_dtype_size(dtype));
}

enum { E2M1_SIGN = 8 };
static const double e2m1_magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

static int nearest_e2m1(double value) {
    if (isnan(value))
        return 7;
    int code = 0;
    for (; code < 7; code++) {
        const double middle = (e2m1_magnitudes[code] + e2m1_magnitudes[code + 1]) / 2;
        if (fabs(value) < middle || (fabs(value) == middle && code % 2 == 0))
            break;
    }
    return signbit(value) ? code + E2M1_SIGN : code;
}

double read_e2m1(const uint8_t *at, int column) {
    const int code = column % 2 ? *at / 16 : *at % 16;
    return code >= E2M1_SIGN ? -e2m1_magnitudes[code - E2M1_SIGN] : e2m1_magnitudes[code];
}

void write_e2m1(uint8_t *at, int column, double value) {
    const int code = nearest_e2m1(value);
    *at = (uint8_t)(column % 2 ? *at % 16 + 16 * code : *at / 16 * 16 + code);
}
