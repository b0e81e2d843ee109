// Up to 64 heads a block, on Hopper's asynchronous products.
#include "device/attention/hopper_loop.h"
#include "kernels/sparse_mla.h"

namespace hipkv {

template <hipkv_dtype DTYPE, int WIDTH, bool IS_FP8>
__global__ void HK_LAUNCH_BOUNDS((hopper_loop<DTYPE, WIDTH, IS_FP8>::THREADS), 1)
    sparse_mla_wgmma(HK_KERNEL_ARGUMENT hk_attention_params p, int64_t first_block) {
    hopper_loop<DTYPE, WIDTH, IS_FP8>::run(p, first_block);
}

} // namespace hipkv

#define HK_WGMMA_KERNEL(name, dtype, width, is_fp8)                                                \
    {HK_KERNEL(name, (hipkv::hopper_loop<dtype, width, is_fp8>::THREADS),                          \
               sizeof(hipkv::hopper_loop<dtype, width, is_fp8>::memory_layout),                    \
               hipkv::sparse_mla_wgmma<dtype, width, is_fp8>),                                     \
     hipkv::hopper_loop<dtype, width, is_fp8>::KEYS, 1, (is_fp8) ? 40 : 27}

hk_attention_variant hk_sparse_mla_wgmma[] = {
    {HK_SM90A, 64, HK_ATTENTION_KERNELS(HK_WGMMA_KERNEL, "sparse_mla_wgmma")}, {}};
