// Turns a variant of the portable loop into kernels, one for each codec.
#ifndef HK_KERNELS_ATTENTION_VARIANTS_PORTABLE_H
#define HK_KERNELS_ATTENTION_VARIANTS_PORTABLE_H

#include "kernels/attention/loops/portable.h"
#include "kernels/attention/variants/declare.h"

namespace hipkv {

// It is empty on a target for which the variant has no shape.
template <typename Variant, typename Codec>
__global__ void HK_LARGE_LAUNCH_BOUNDS((portable_config<Variant, TARGET, Codec>::THREADS),
                                       (portable_config<Variant, TARGET, Codec>::BLOCKS_PER_UNIT),
                                       (portable_config<Variant, TARGET, Codec>::IS_LARGE))
    sparse_mla(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    using config = portable_config<Variant, TARGET, Codec>;
    if constexpr (config::TARGETS != 0)
        portable_loop<config>::run(params, first_block);
}

} // namespace hipkv

#define HK_PORTABLE_KERNEL(variant, target, ...)                                                   \
    HK_ATTENTION_KERNEL("sparse_mla_" #variant, (hipkv::sparse_mla<hipkv::variant, __VA_ARGS__>),  \
                        hipkv::portable_config<hipkv::variant, target, __VA_ARGS__>)
#define HK_PORTABLE_KERNELS(target, variant, CODECS) CODECS(HK_PORTABLE_KERNEL, variant, target)

// Defines hk_sparse_mla_VARIANT from struct hipkv::VARIANT, and a list from codecs.h.
#define HK_PORTABLE_VARIANT(variant, CODECS)                                                       \
    hk_attention_kernel hk_sparse_mla_##variant[] = {                                              \
        HK_FOR_EACH_VENDOR_TARGET(HK_PORTABLE_KERNELS, variant, CODECS){}}

#endif
