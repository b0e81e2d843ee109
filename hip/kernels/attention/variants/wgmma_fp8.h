// Turns a variant of Hopper's fp8 loop into kernels, one for each codec.
#ifndef HK_KERNELS_ATTENTION_VARIANTS_WGMMA_FP8_H
#define HK_KERNELS_ATTENTION_VARIANTS_WGMMA_FP8_H

#include "kernels/attention/loops/hopper_fp8.h"
#include "kernels/attention/variants/declare.h"

namespace hipkv {

template <typename Config>
__global__ void HK_LAUNCH_BOUNDS(Config::THREADS, 1)
    sparse_mla_wgmma_fp8(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    run_hopper_block<hopper_fp8_loop<Config>>(params, first_block);
}

} // namespace hipkv

#define HK_WGMMA_FP8_KERNEL(rows, key_ns, ...)                                                     \
    HK_ATTENTION_KERNEL(                                                                           \
        "sparse_mla_wgmma_fp8_h" #rows,                                                            \
        (hipkv::sparse_mla_wgmma_fp8<hipkv::hopper_fp8_config<rows, key_ns, __VA_ARGS__>>),        \
        hipkv::hopper_fp8_config<rows, key_ns, __VA_ARGS__>)

// For plain caches whose values are 512 wide, and for DeepSeek-V3.2's with and without RoPE.
#define HK_WGMMA_FP8_KERNELS(rows, plain_ns, scaled_ns, when)                                      \
    HK_WGMMA_FP8_KERNEL(rows, plain_ns, hipkv::codec_fp8_codes<512, HK_STORED_FP8, when>)          \
    HK_WGMMA_FP8_KERNEL(rows, plain_ns, hipkv::codec_fp8_codes<576, HK_STORED_FP8, when>)          \
    HK_WGMMA_FP8_KERNEL(rows, scaled_ns,                                                           \
                        hipkv::codec_fp8_codes<576, HK_STORED_FP8_FP32_PER_128, when>)             \
    HK_WGMMA_FP8_KERNEL(rows, scaled_ns,                                                           \
                        hipkv::codec_fp8_codes<512, HK_STORED_FP8_FP32_PER_128, when>)

#define HK_WGMMA_FP8_PRODUCT_KERNELS(rows, key_ns)                                                 \
    HK_WGMMA_FP8_KERNEL(rows, key_ns, hipkv::codec_fp8_products<512>)                              \
    HK_WGMMA_FP8_KERNEL(rows, key_ns, hipkv::codec_fp8_products<576>)

#endif
