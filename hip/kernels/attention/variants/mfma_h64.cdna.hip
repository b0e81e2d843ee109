// Up to 64 heads a block on MI300 and MI350, 16 for each wave that computes scores.
#include "kernels/attention/loops/cdna_many_rows.h"
#include "kernels/attention/variants/mfma.h"

namespace hipkv {
template <uint32_t FOR_TARGET, typename Codec>
struct mfma_h64 {
    using loop = cdna_many_rows<Codec, FOR_TARGET == HK_GFX950 ? 2 : 1>;
    static constexpr mfma_key_ns KEY_NS[2] = {{39, 47, 56}, {28, 31, 40}};
};
} // namespace hipkv

HK_MFMA_VARIANT(mfma_h64, HK_UNSCALED_CODECS);
