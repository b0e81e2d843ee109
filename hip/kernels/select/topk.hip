// Exact top-k: see topk.h for how blocks share a row, and chooser.h for a block's work.
#define HK_REREAD_THREAD_INDEX

#include "params/select/topk.h"

#include "device/entry.h"
#include "kernels/select/row_topk.h"

namespace hipkv {

// An H100's unit runs two blocks, so that one searches while the other loads. Most of AMD's have
// the shared memory for only one. Target 0 stands for the vendor, also in the host pass.
constexpr int THREADS = hk_traits_of(0).matrix == HK_MMA_SYNC ? 512 : 1024;

template <bool HAS_CALLER_IDS>
__global__ void HK_LAUNCH_BOUNDS(THREADS, 1024 / THREADS)
    topk(HK_KERNEL_ARGUMENT hk_topk_params p, int64_t first_block) {
    auto &memory = shared_memory<topk_memory<THREADS>>();
    threshold_search<THREADS>::prepare(memory.histogram);
    block_barrier();
    const int64_t block = begin_block(p, first_block);
    const int log2_blocks = p.level ? 0 : p.log2_most_parts;
    const auto row = (int32_t)(block >> log2_blocks);
    const int32_t index = (int32_t)block & ((1 << log2_blocks) - 1);
    const hk_chunk chunk = p.progress ? p.progress->first : p.chunk;
    if (row < chunk.end_row - chunk.first_row)
        run_topk<THREADS, HAS_CALLER_IDS>(p, memory, chunk, row, index);
}

} // namespace hipkv

#define TOPK_KERNEL(name, has_caller_ids)                                                          \
    HK_KERNEL(name, hipkv::THREADS, sizeof(hipkv::topk_memory<hipkv::THREADS>),                    \
              hipkv::topk<has_caller_ids>)

hk_kernel hk_topk_kernel = TOPK_KERNEL("topk", false);
hk_kernel hk_topk_with_ids_kernel = TOPK_KERNEL("topk_with_ids", true);
