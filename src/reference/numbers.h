/* The floating-point types, from their definitions. */
#ifndef HK_REFERENCE_NUMBERS_H
#define HK_REFERENCE_NUMBERS_H

#include <hipkv/tensor.h>

double decode_number(hipkv_dtype dtype, uint32_t bits);

/* Rounds to nearest even. fp8 saturates, infinities too; the other types overflow to infinity.
 * NaN becomes all ones but the sign, or 0x80 in FNUZ. */
uint32_t encode_number(hipkv_dtype dtype, double value);

double round_number(hipkv_dtype dtype, double value);
double largest_number(hipkv_dtype dtype);

/* e2m1, in the half of a byte that an element of this column has. It saturates, and NaN becomes 6.
 */
double read_e2m1(const uint8_t *at, int column);
void write_e2m1(uint8_t *at, int column, double value);

/* At a host address. */
double read_number(hipkv_dtype dtype, const void *at);
void write_number(hipkv_dtype dtype, void *at, double value);

#endif
