// Up to 64 heads a block, on Hopper's asynchronous MMAs.
#include "kernels/attention/loops/hopper.h"
#include "kernels/attention/variants/declare.h"

namespace hipkv {

template <typename Codec>
struct wgmma : hopper_config<Codec> {
    static constexpr int KEY_NS = Codec::IS_COPY ? 27 : 40;
};

template <typename Codec>
__global__ void HK_LAUNCH_BOUNDS(wgmma<Codec>::THREADS, 1)
    sparse_mla_wgmma(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    hopper_loop<wgmma<Codec>>::run(params, first_block);
}

} // namespace hipkv

#define HK_WGMMA_KERNEL(name, ...)                                                                 \
    HK_ATTENTION_KERNEL(name, (hipkv::sparse_mla_wgmma<__VA_ARGS__>), hipkv::wgmma<__VA_ARGS__>)

hk_attention_kernel hk_sparse_mla_wgmma[] = {
    HK_FOR_EACH_CODEC(HK_WGMMA_KERNEL, "sparse_mla_wgmma"){}};
