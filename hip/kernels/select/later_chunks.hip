// Scoring a chunk and choosing from it are two phases of tasks, and a phase starts when all earlier
// ones have finished. Blocks take the tasks in order, so a block waits only for blocks that are
// already running, however few fit on the device.
#define HK_REREAD_THREAD_INDEX

#include "params/select/later_chunks.h"

#include "device/entry.h"
#include "kernels/select/row_topk.h"
#include "kernels/select/scorer.h"

namespace hipkv {

constexpr int THREADS = HK_SCORES_BATCH;

template <typename Products>
struct later_chunks_memory {
    union {
        scores_memory<Products> scoring;
        scores_memory<decoded_mxfp4_products> decoded_mxfp4;
        scores_memory<native_mxfp4_products> native_mxfp4;
        topk_memory<THREADS> topk;
    };
    uint32_t task;
};

HK_DEVICE void choose_from_rows(const hk_topk_params &p, topk_memory<THREADS> &memory,
                                const hk_chunk &chunk, int32_t first, int32_t step) {
    threshold_search<THREADS>::prepare(memory.histogram);
    NO_UNROLL
    for (int32_t row = first; row < chunk.end_row - chunk.first_row; row += step) {
        block_barrier();
        run_topk<THREADS, false>(p, memory, chunk, row, 0, sharing{});
    }
}

template <typename Products>
HK_DEVICE void score_general(const hk_scores_params &p, scores_memory<Products> &memory,
                             const hk_chunk &chunk, int32_t task, int32_t blocks) {
    score_share<Products, false>(p, memory, chunk, task / blocks, task % blocks, blocks);
}

// The kernel that takes any keys also takes MXFP4, except on Hopper. That spares the library
// another top-k.
template <typename Products>
HK_DEVICE void score_task(const hk_scores_params &p, later_chunks_memory<Products> &memory,
                          const hk_chunk &chunk, int32_t task, int32_t blocks) {
    if (Products::NEEDS_ALIGNED_KEYS || HK_HAS(HK_WGMMA) || !hk_is_mxfp4(p.query.dtype))
        score_general(p, memory.scoring, chunk, task, blocks);
    else if constexpr (matrix::HAS_MXFP4)
        score_general(p, memory.native_mxfp4, chunk, task, blocks);
    else
        score_general(p, memory.decoded_mxfp4, chunk, task, blocks);
}

// Returns false if there is no such task.
template <typename Products>
HK_DEVICE bool run_task(const hk_later_chunks_params &p, later_chunks_memory<Products> &memory,
                        uint32_t task) {
    const hk_chunk first = as_uniform(p.scoring.progress->first);
    const int32_t rows = first.end_row - first.first_row;
    const int32_t blocks = hk_blocks_a_batch(&p.scoring, rows);
    const uint32_t scoring_tasks = ((rows - 1) / HK_SCORES_BATCH + 1) * blocks;
    const int32_t choosing_tasks = lesser(rows, p.scoring.resident_blocks);
    const uint32_t in_chunk = task % (scoring_tasks + choosing_tasks);
    const int32_t first_row =
        first.end_row + (int32_t)(task / (scoring_tasks + choosing_tasks)) * rows;
    if (first_row >= p.scoring.chunk.end_row)
        return false;
    const hk_chunk chunk = {first_row, lesser(first_row + rows, p.scoring.chunk.end_row),
                            first.row_bytes};
    const bool is_scoring = in_chunk < scoring_tasks;
    const auto in_phase = (int32_t)(is_scoring ? in_chunk : in_chunk - scoring_tasks);
    if (thread_index() == 0) {
        wait_for_count(&p.scoring.progress->finished, task - in_phase);
        acquire_from_device();
    }
    block_barrier();
    acquire_from_device();
    if (is_scoring)
        score_task(p.scoring, memory, chunk, in_phase, blocks);
    else
        choose_from_rows(p.topk, memory.topk, chunk, in_phase, choosing_tasks);
    release_to_device();
    block_barrier();
    if (thread_index() == 0) {
        release_to_device();
        atomic_increment(&p.scoring.progress->finished);
    }
    return true;
}

template <typename Products>
__global__ void HK_STRICT_LAUNCH_BOUNDS(THREADS, 1)
    later_chunks(HK_KERNEL_ARGUMENT hk_later_chunks_params p, int64_t first_block) {
    if constexpr (Products::IS_AVAILABLE) {
        auto &memory = shared_memory<later_chunks_memory<Products>>();
        begin_block(p, first_block);
        if (p.scoring.progress->first.end_row == p.scoring.chunk.end_row)
            return;
        NO_UNROLL
        do {
            if (thread_index() == 0)
                memory.task = atomic_increment(&p.scoring.progress->taken);
            block_barrier();
        } while (run_task(read_anew(p), memory, wave_uniform((int)memory.task)));
    }
}

} // namespace hipkv

#define LATER_CHUNKS_KERNEL(name, products)                                                        \
    HK_KERNEL(name, hipkv::THREADS, sizeof(hipkv::later_chunks_memory<hipkv::products>),           \
              hipkv::later_chunks<hipkv::products>)

hk_kernel hk_later_chunks_fp16 = LATER_CHUNKS_KERNEL("later_chunks_fp16", wave_products<false>);
hk_kernel hk_later_chunks_fp8 = LATER_CHUNKS_KERNEL("later_chunks_fp8", wave_products<true>);
hk_kernel hk_later_chunks_hopper = LATER_CHUNKS_KERNEL("later_chunks_hopper", hopper_products);
hk_kernel hk_later_chunks_hopper_mxfp4 =
    LATER_CHUNKS_KERNEL("later_chunks_hopper_mxfp4", hopper_mxfp4_products);
