// Turning a variant of the portable loop into kernels, and into its rows of the variant table.
#ifndef HK_KERNELS_ATTENTION_VARIANTS_PORTABLE_H
#define HK_KERNELS_ATTENTION_VARIANTS_PORTABLE_H

#include "kernels/attention/loops/portable.h"
#include "params/attention/kernels.h"

namespace hipkv {

template <typename Variant, hipkv_dtype DTYPE, int WIDTH, hk_codec CODEC>
__global__ void HK_LARGE_LAUNCH_BOUNDS((shape<Variant, TARGET, WIDTH, CODEC>::THREADS),
                                       (shape<Variant, TARGET, WIDTH, CODEC>::BLOCKS),
                                       (shape<Variant, TARGET, WIDTH, CODEC>::IS_LARGE))
    sparse_mla(HK_KERNEL_ARGUMENT hk_attention_params p, int64_t first_block) {
    if constexpr ((TARGET & Variant::TARGETS) != 0)
        portable_loop<shape<Variant, TARGET, WIDTH, CODEC>, DTYPE, CODEC>::run(p, first_block);
}

} // namespace hipkv

#define HK_PORTABLE_KERNEL(variant, target, dtype, width, codec)                                   \
    {HK_KERNEL("sparse_mla_" #variant,                                                             \
               (hipkv::shape<hipkv::variant, target, width, codec>::THREADS),                      \
               sizeof(hipkv::shape<hipkv::variant, target, width, codec>::memory),                 \
               hipkv::sparse_mla<hipkv::variant, dtype, width, codec>),                            \
     hipkv::variant::on(target, (codec) != HK_WIDE_ROWS).keys,                                     \
     hipkv::variant::on(target, (codec) != HK_WIDE_ROWS).blocks,                                   \
     hipkv::variant::on(target, (codec) != HK_WIDE_ROWS).key_ns}

#define HK_PORTABLE_ROW(target, variant)                                                           \
    {(target) & hipkv::variant::TARGETS, hipkv::variant::HEADS,                                    \
     HK_ATTENTION_KERNELS(HK_PORTABLE_KERNEL, variant, target)},

// Defines hk_sparse_mla_VARIANT from struct hipkv::VARIANT.
#define HK_PORTABLE_VARIANT(variant)                                                               \
    hk_attention_variant hk_sparse_mla_##variant[] = {                                             \
        HK_FOR_EACH_VENDOR_TARGET(HK_PORTABLE_ROW, variant){}}

#endif
