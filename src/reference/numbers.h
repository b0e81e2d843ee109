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

/* At a host address. */
double read_number(hipkv_dtype dtype, const void *at);
void write_number(hipkv_dtype dtype, void *at, double value);

#endif
