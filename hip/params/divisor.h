/* Dividing by a number that the host knows, as addressing does: with one multiplication. */
#ifndef HK_PARAMS_DIVISOR_H
#define HK_PARAMS_DIVISOR_H

#include <hipkv/address.h>

typedef struct hk_divisor {
    int32_t value;
    uint32_t multiplier, shift;
} hk_divisor;

typedef struct hk_division {
    int32_t quotient, remainder;
} hk_division;

/* From 1 to INT32_MAX. The 0 of a refused or empty argument counts as 1. */
static inline hk_divisor hk_divisor_of(int64_t value) {
    const int32_t positive = value > 0 ? (int32_t)value : 1;
    const hipkv_addressing pages = hipkv_addressing_of(positive, 0, 0);
    const hk_divisor divisor = {positive, pages.page_multiplier, pages.page_shift};
    return divisor;
}

/* For a number that is not negative. */
HIPKV_INLINE hk_division hk_divide(int32_t number, hk_divisor divisor) {
    const hipkv_addressing pages = {0, 0, divisor.multiplier, divisor.shift};
    const int32_t quotient = hipkv_page_of(pages, number);
    const hk_division division = {quotient, number - quotient * divisor.value};
    return division;
}

#endif
