// A score in memory, which is fp32, bf16 or fp16.
#ifndef HK_KERNELS_SELECT_SCORE_TYPES_H
#define HK_KERNELS_SELECT_SCORE_TYPES_H

#include "device/formats/16bit.h"

namespace hipkv {

HK_DEVICE float load_score(hipkv_dtype dtype, const char *from) {
    return dtype == HIPKV_FP32 ? load<float>(from) : unpack_16bit(dtype, load<uint16_t>(from), 0);
}

HK_DEVICE void store_score(hipkv_dtype dtype, char *to, float score) {
    if (dtype == HIPKV_FP32)
        store(to, score);
    else
        store(to, (uint16_t)pack_16bit(dtype, score, 0));
}

} // namespace hipkv

#endif
