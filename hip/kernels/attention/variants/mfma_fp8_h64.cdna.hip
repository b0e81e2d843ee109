// Up to 64 heads a block on MI300 and MI350, with fp8 products.
#include "kernels/attention/loops/cdna_fp8.h"
#include "kernels/attention/variants/mfma.h"

namespace hipkv {
template <uint32_t FOR_TARGET, typename Codec>
struct mfma_fp8_h64 {
    using loop =
        cdna_fp8<Codec, FOR_TARGET == HK_GFX950 ? 128 : 32, FOR_TARGET == HK_GFX950 ? 2 : 3>;
    static constexpr mfma_key_ns KEY_NS[2] = {{35}, {19}};
};
} // namespace hipkv

HK_MFMA_VARIANT(mfma_fp8_h64, HK_PRODUCT_CODECS);
