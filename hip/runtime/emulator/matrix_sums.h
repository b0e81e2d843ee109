// How each target's matrix instruction adds up its products.
#ifndef HK_RUNTIME_EMULATOR_MATRIX_SUMS_H
#define HK_RUNTIME_EMULATOR_MATRIX_SUMS_H

#include "numbers.h"

namespace emulator {

// As many floats as a register of the host holds.
#ifdef __AVX2__
constexpr int RUN = 8;
#else
constexpr int RUN = 4;
#endif
constexpr int RUNS = 16 / RUN;
using float_run = floats<RUN>;

#if HK_MATRIX == HK_WMMA_GFX11
// RDNA 3 adds two products a step. It cuts all three terms to one unit, and negates a term whose
// sign is not the sum's by complementing it, which is off by that unit. So even small integers do
// not sum exactly. The rule is that of AMD's rocjitsu, which fitted it to a gfx1100's results.
HK_UNSANITIZED __attribute__((always_inline)) inline float_run
add_two_products(float_run sum, float_run a0, float_run a1, float_run b0, float_run b1) {
    using words = ints<RUN>;
#define EXPONENT(x) ((words)(x) >> 23 & 0xFF)
#define LARGER(x, y) ((x) > (y) ? (x) : (y))
    const float_run terms[3] = {sum, a0 * b0, a1 * b1};
    const words products = LARGER(EXPONENT(terms[1]), EXPONENT(terms[2]));
    const words top = LARGER(EXPONENT(sum), products);
    words unit = LARGER(top - 26, words{} + 1);
    unit = LARGER(unit, (EXPONENT(a0) + EXPONENT(b0) - 127 - 24) & (terms[1] != 0));
    unit = LARGER(unit, (EXPONENT(a1) + EXPONENT(b1) - 127 - 24) & (terms[2] != 0));
#undef EXPONENT
#undef LARGER
    const words is_plain = (top == 0) | (top == 0xFF);
    words units = {};
#pragma GCC unroll 3
    for (const float_run term : terms) {
        const auto size = (float_run)((words)term & INT32_MAX & ~is_plain);
        units += __builtin_convertvector(
                     size * (float_run)(((254 - unit) & 0xFF) << 23 & ~is_plain), words) ^
                 ((words)term ^ (words)sum) >> 31;
    }
    const float_run size =
        __builtin_convertvector(units, float_run) * (float_run)((unit & 0xFF) << 23);
    const auto signed_sum = (float_run)((words)size ^ ((words)sum & INT32_MIN & (units != 0)));
    return is_plain ? terms[0] + terms[1] + terms[2] : signed_sum;
}
#endif

// Adds A times a column of B to that column of D. `a` holds the columns of A.
template <int DEPTH>
HK_UNSANITIZED void add_products(float_run (&d)[RUNS], const float_run (&a)[DEPTH][RUNS],
                                 const float (&b)[DEPTH]) {
#if HK_MATRIX == HK_WMMA_GFX11
    for (int k = 0; k < DEPTH; k += 2)
        for (int run = 0; run < RUNS; run++)
            d[run] = add_two_products(d[run], a[k][run], a[k + 1][run], b[k] - float_run{},
                                      b[k + 1] - float_run{});
#else
    float_run sums[RUNS] = {};
    for (int k = 0; k < DEPTH; k++) {
#pragma GCC unroll 4
        for (int run = 0; run < RUNS; run++)
            sums[run] += a[k][run] * b[k];
    }
#pragma GCC unroll 4
    for (int run = 0; run < RUNS; run++)
        d[run] += sums[run];
#endif
}

} // namespace emulator

#endif
