// Turning a variant of the portable loop into kernels, and into its rows of the variant table.
#ifndef HK_DEVICE_ATTENTION_VARIANT_H
#define HK_DEVICE_ATTENTION_VARIANT_H

#include "device/attention/portable_loop.h"
#include "kernels/sparse_mla.h"

namespace hipkv {

template <typename Variant, hipkv_dtype DTYPE, int WIDTH, bool IS_FP8>
__global__ void HK_LARGE_LAUNCH_BOUNDS((shape<Variant, TARGET, WIDTH, IS_FP8>::THREADS),
                                       (shape<Variant, TARGET, WIDTH, IS_FP8>::BLOCKS),
                                       (shape<Variant, TARGET, WIDTH, IS_FP8>::IS_LARGE))
    sparse_mla(HK_KERNEL_ARGUMENT hk_attention_params p, int64_t first_block) {
    if constexpr ((TARGET & Variant::TARGETS) != 0)
        portable_loop<shape<Variant, TARGET, WIDTH, IS_FP8>, DTYPE, IS_FP8>::run(p, first_block);
}

} // namespace hipkv

#define HK_PORTABLE_KERNEL(variant, target, dtype, width, is_fp8)                                  \
    {HK_KERNEL("sparse_mla_" #variant,                                                             \
               (hipkv::shape<hipkv::variant, target, width, is_fp8>::THREADS),                     \
               sizeof(hipkv::shape<hipkv::variant, target, width, is_fp8>::memory),                \
               hipkv::sparse_mla<hipkv::variant, dtype, width, is_fp8>),                           \
     hipkv::variant::on(target, is_fp8).keys, hipkv::variant::on(target, is_fp8).blocks,           \
     hipkv::variant::on(target, is_fp8).key_ns}

#define HK_PORTABLE_ROW(target, variant)                                                           \
    {(target) & hipkv::variant::TARGETS, hipkv::variant::HEADS,                                    \
     HK_ATTENTION_KERNELS(HK_PORTABLE_KERNEL, variant, target)},

// Defines hk_sparse_mla_VARIANT from struct hipkv::VARIANT.
#define HK_PORTABLE_VARIANT(variant)                                                               \
    hk_attention_variant hk_sparse_mla_##variant[] = {                                             \
        HK_FOR_EACH_VENDOR_TARGET(HK_PORTABLE_ROW, variant){}}

#endif
