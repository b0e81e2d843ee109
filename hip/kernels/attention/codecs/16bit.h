// bf16 and fp16 rows, which are operands as they are.
#ifndef HK_KERNELS_ATTENTION_CODECS_16BIT_H
#define HK_KERNELS_ATTENTION_CODECS_16BIT_H

#include "kernels/attention/codecs/copy_loader.h"

namespace hipkv {

template <hipkv_dtype DTYPE, int KEY_WIDTH>
struct codec_16bit : codec_defaults<KEY_WIDTH> {
    static constexpr uint32_t STORAGES = HK_STORED_16BIT;
    static constexpr hipkv_dtype OUT_DTYPE = DTYPE, MMA_DTYPE = DTYPE;
    static constexpr bool IS_COPY = true;
    static constexpr int CODE_WIDTH = 0;
    template <typename Filler>
    using loader = copy_loader<Filler, 2 * KEY_WIDTH>;
};

} // namespace hipkv

#endif
