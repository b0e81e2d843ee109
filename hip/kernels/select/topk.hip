// Exact top-k: see topk.h for how blocks share a row, and chooser.h for a block's work.
#define HK_REREAD_THREAD_INDEX

#include "params/select/topk.h"

#include "device/entry.h"
#include "kernels/select/row_topk.h"

namespace hipkv {

constexpr int MOST_THREADS = 1024;

// Debian's hipcc would choose between two addresses, and so need a flat one. nvcc spills on copies.
HK_DEVICE hk_chunk first_chunk(const hk_topk_params &p) {
    if constexpr (TARGET & HK_NVIDIA)
        return p.progress ? p.progress->first : p.chunk;
    return p.progress ? as_uniform(p.progress->first) : as_uniform(p.chunk);
}

template <int THREADS, bool IS_CLUSTER, bool IS_LONE, bool IS_USUAL>
__global__ void HK_LAUNCH_BOUNDS(THREADS, IS_LONE ? 1 : MOST_THREADS / THREADS)
    topk(HK_KERNEL_ARGUMENT hk_topk_params p, int64_t first_block) {
    if constexpr (IS_CLUSTER ? HAS_CLUSTERS
                             : THREADS == MOST_THREADS || TARGET & HK_TOPK_SMALL_TARGETS) {
        auto &memory = shared_memory<topk_memory<THREADS>>();
        threshold_search<THREADS>::prepare(memory.histogram);
        block_barrier();
        const int64_t block = begin_block(p, first_block);
        constexpr bool HAS_LEVELS = THREADS == MOST_THREADS;
        const sharing shared = {IS_CLUSTER || HAS_LEVELS ? p.log2_most_parts : 0,
                                HAS_LEVELS ? p.level : 0, IS_CLUSTER};
        const int log2_blocks = shared.level ? 0 : shared.log2_most_parts;
        const auto row = (int32_t)(block >> log2_blocks);
        const int32_t index = (int32_t)block & ((1 << log2_blocks) - 1);
        const hk_chunk chunk = first_chunk(p);
        if (row < chunk.end_row - chunk.first_row)
            run_topk<THREADS, IS_USUAL, IS_CLUSTER && IS_LONE>(p, memory, chunk, row, index,
                                                               shared);
    }
}

} // namespace hipkv

#define TOPK_KERNEL(name, threads, is_lone, ...)                                                   \
    HK_KERNEL(name, threads,                                                                       \
              (is_lone) ? (size_t)HK_TOPK_LONE_BYTES : sizeof(hipkv::topk_memory<threads>),        \
              hipkv::topk<threads, __VA_ARGS__>)
#define TOPK_KERNELS(name, threads, is_cluster, is_lone)                                           \
    {TOPK_KERNEL(name, threads, is_lone, is_cluster, is_lone, true),                               \
     TOPK_KERNEL(name "_general", threads, is_lone, is_cluster, false, false)}

hk_topk_kernels hk_topk_large = TOPK_KERNELS("topk", 1024, false, false);
hk_topk_kernels hk_topk_tiny = TOPK_KERNELS("topk_tiny", 256, false, false);
hk_topk_kernels hk_topk_small[] = {TOPK_KERNELS("topk_small", 512, false, false),
                                   TOPK_KERNELS("topk_small", 512, false, true)};
hk_topk_kernels hk_topk_clustered[] = {TOPK_KERNELS("topk_clustered", 512, true, false),
                                       TOPK_KERNELS("topk_clustered", 512, true, true)};
