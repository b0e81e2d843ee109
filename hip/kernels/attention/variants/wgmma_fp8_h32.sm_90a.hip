// Up to 32 heads a block and fp8 keys, on Hopper's asynchronous MMAs.
#define HK_REREAD_THREAD_INDEX
#include "kernels/attention/variants/wgmma_fp8.h"

// clang-format off
hk_attention_kernel hk_sparse_mla_wgmma_fp8_h32[] = {
    HK_WGMMA_FP8_KERNELS(32, 24, 30, HK_IF_NATIVE_CODES)
    HK_WGMMA_FP8_PRODUCT_KERNELS(32, 20)
    HK_WGMMA_FP8_KERNEL(32, 22, hipkv::codec_fp8_codes<256>)
    HK_WGMMA_FP8_KERNEL(32, 22, hipkv::codec_fp8_codes<320>)
    {}};
// clang-format on
