// Up to 16 heads a block on MI300 and MI350, with no barrier in the loop.
#include "kernels/attention/loops/cdna_few_rows.h"
#include "kernels/attention/variants/mfma.h"

namespace hipkv {
template <uint32_t FOR_TARGET, typename Codec>
struct mfma_h16 {
    using loop = cdna_few_rows<Codec>;
    static constexpr mfma_key_ns KEY_NS[2] = {{13, 17, 20}, {10, 12, 15}};
};
} // namespace hipkv

HK_MFMA_VARIANT(mfma_h16, HK_UNSCALED_CODECS);
