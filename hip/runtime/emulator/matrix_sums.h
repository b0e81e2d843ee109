// How each target's matrix instruction adds up its products.
#ifndef HK_RUNTIME_EMULATOR_MATRIX_SUMS_H
#define HK_RUNTIME_EMULATOR_MATRIX_SUMS_H

#include "numbers.h"

#define HK_UNSANITIZED __attribute__((no_sanitize("address", "undefined")))

namespace emulator {

// gfx90a takes subnormal factors of both types for zero, and RDNA 3 those of bf16.
template <float (*VALUE)(uint16_t)>
HK_UNSANITIZED float factor_value(uint16_t bits) {
#if HK_HAS(HK_FLUSHES_SUBNORMALS)
    const uint16_t exponent_bits = VALUE == bf16_value ? 0x7F80 : 0x7C00;
#elif HK_MATRIX == HK_WMMA_GFX11
    const uint16_t exponent_bits = VALUE == bf16_value ? 0x7F80 : 0x7FFF;
#else
    const uint16_t exponent_bits = 0x7FFF;
#endif
    return VALUE(bits & exponent_bits ? bits : bits & 0x8000);
}

#if HK_MATRIX == HK_WMMA_GFX11
// RDNA 3 adds two products a step. It cuts all three terms to one unit, and negates a term whose
// sign is not the sum's by complementing it, which is off by that unit. So even small integers do
// not sum exactly. The rule is that of AMD's rocjitsu, which fitted it to a gfx1100's results.
HK_UNSANITIZED inline floats<4> add_two_products(floats<4> sum, const floats<4> (&a)[2],
                                                 const floats<4> (&b)[2]) {
    typedef int32_t ints __attribute__((vector_size(16)));
    const auto exponent = [](floats<4> x) { return (ints)x >> 23 & 0xFF; };
    const auto larger = [](ints x, ints y) { return x > y ? x : y; };
    const floats<4> terms[3] = {sum, a[0] * b[0], a[1] * b[1]};
    ints top = larger(exponent(terms[0]), larger(exponent(terms[1]), exponent(terms[2])));
    ints unit = larger(top - 26, ints{} + 1);
    for (int i = 0; i < 2; i++)
        unit = larger(unit, (exponent(a[i]) + exponent(b[i]) - 127 - 24) & (terms[1 + i] != 0));
    const ints is_plain = (top == 0) | (top == 0xFF);
    ints units = {};
    for (const floats<4> term : terms) {
        const auto size = (floats<4>)((ints)term & INT32_MAX & ~is_plain);
        units += __builtin_convertvector(
                     size * (floats<4>)(((254 - unit) & 0xFF) << 23 & ~is_plain), ints) ^
                 ((ints)term ^ (ints)sum) >> 31;
    }
    const floats<4> size =
        __builtin_convertvector(units, floats<4>) * (floats<4>)((unit & 0xFF) << 23);
    const auto signed_sum = (floats<4>)((ints)size ^ ((ints)sum & INT32_MIN & (units != 0)));
    return is_plain ? terms[0] + terms[1] + terms[2] : signed_sum;
}

template <int DEPTH>
HK_UNSANITIZED void add_products(float (&d)[16][16], const float (&a)[16][DEPTH],
                                 const float (&b)[DEPTH][16]) {
    const auto four = [](const float &first) {
        return floats<4>{(&first)[0], (&first)[1], (&first)[2], (&first)[3]};
    };
    const auto all = [](float x) { return floats<4>{x, x, x, x}; };
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < DEPTH; k += 2)
            for (int column = 0; column < 16; column += 4) {
                const floats<4> sums =
                    add_two_products(four(d[row][column]), {all(a[row][k]), all(a[row][k + 1])},
                                     {four(b[k][column]), four(b[k + 1][column])});
                __builtin_memcpy(&d[row][column], &sums, sizeof sums);
            }
}
#else
template <int DEPTH>
HK_UNSANITIZED void add_products(float (&d)[16][16], const float (&a)[16][DEPTH],
                                 const float (&b)[DEPTH][16]) {
    for (int row = 0; row < 16; row++) {
        float sums[16] = {};
        for (int k = 0; k < DEPTH; k++)
            for (int column = 0; column < 16; column++)
                sums[column] += a[row][k] * b[k][column];
        for (int column = 0; column < 16; column++)
            d[row][column] += sums[column];
    }
}
#endif

} // namespace emulator

#endif
