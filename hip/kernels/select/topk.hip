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

template <int THREADS, bool HAS_CALLER_IDS>
__global__ void HK_LAUNCH_BOUNDS(THREADS, MOST_THREADS / THREADS)
    topk(HK_KERNEL_ARGUMENT hk_topk_params p, int64_t first_block) {
    constexpr bool IS_SMALL = THREADS < MOST_THREADS;
    if constexpr (!IS_SMALL || (TARGET & HK_TOPK_SMALL_TARGETS)) {
        auto &memory = shared_memory<topk_memory<THREADS>>();
        threshold_search<THREADS>::prepare(memory.histogram);
        block_barrier();
        const int64_t block = begin_block(p, first_block);
        const int log2_blocks = p.level ? 0 : p.log2_most_parts;
        const auto row = (int32_t)(block >> log2_blocks);
        const int32_t index = (int32_t)block & ((1 << log2_blocks) - 1);
        const hk_chunk chunk = first_chunk(p);
        if (row < chunk.end_row - chunk.first_row)
            run_topk<THREADS, HAS_CALLER_IDS>(p, memory, chunk, row, index,
                                              IS_SMALL && p.is_cluster);
    }
}

} // namespace hipkv

#define TOPK_KERNEL(name, threads, has_caller_ids)                                                 \
    HK_KERNEL(name, threads, sizeof(hipkv::topk_memory<threads>),                                  \
              hipkv::topk<threads, has_caller_ids>)

hk_kernel hk_topk_kernel = TOPK_KERNEL("topk", hipkv::MOST_THREADS, false);
hk_kernel hk_topk_small_kernel = TOPK_KERNEL("topk_small", hipkv::MOST_THREADS / 2, false);
hk_kernel hk_topk_with_ids_kernel = TOPK_KERNEL("topk_with_ids", hipkv::MOST_THREADS, true);
