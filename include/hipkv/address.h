/* From slots to offsets. Every hipkv kernel finds its rows with hipkv_row_offset, and your own
 * host, HIP or CUDA code can too. This header needs no library. */
#ifndef HIPKV_ADDRESS_H
#define HIPKV_ADDRESS_H

#include "base.h"

/* The most slots that a cache can have. Offsets have all 64 bits. */
#define HIPKV_MAX_SLOTS INT32_MAX

/* A cache's geometry, prepared so that an offset takes no division. */
typedef struct hipkv_addressing {
    int64_t row_stride;
    int64_t page_gap;         /* page_stride - page_size * row_stride */
    uint32_t page_multiplier; /* slot / page_size == slot * page_multiplier >> page_shift */
    uint32_t page_shift;
} hipkv_addressing;

/* page_size is at least 1. The strides may be in any one unit, and offsets come in that unit. */
HIPKV_INLINE hipkv_addressing hipkv_addressing_of(int32_t page_size, int64_t page_stride,
                                                  int64_t row_stride) {
    hipkv_addressing addressing = {row_stride, page_stride - page_size * row_stride, 0, 31};
    const uint64_t divisor = (uint64_t)page_size;
    while (((uint64_t)1 << (addressing.page_shift - 31)) < divisor)
        addressing.page_shift++;
    addressing.page_multiplier =
        (uint32_t)((((uint64_t)1 << addressing.page_shift) + divisor - 1) / divisor);
    return addressing;
}

/* slot / page_size, for a slot that is not negative. */
HIPKV_INLINE int32_t hipkv_page_of(hipkv_addressing addressing, int32_t slot) {
    return (int32_t)((uint64_t)(uint32_t)slot * addressing.page_multiplier >>
                     addressing.page_shift);
}

/* slot / page_size * page_stride + slot % page_size * row_stride, for a slot that is not
 * negative. */
HIPKV_INLINE int64_t hipkv_row_offset(hipkv_addressing addressing, int32_t slot) {
    return (int64_t)(uint32_t)slot * addressing.row_stride +
           (int64_t)(uint32_t)hipkv_page_of(addressing, slot) * addressing.page_gap;
}

#endif
