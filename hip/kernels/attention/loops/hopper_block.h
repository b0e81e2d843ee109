// What a block of either Hopper loop does around its warpgroups' roles.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_BLOCK_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_BLOCK_H

#include "kernels/attention/gather.h"
#include "kernels/attention/result_tile.h"
#include "target/nvidia/hopper.h"

namespace hipkv {

// Each thread starts with an equal share of the registers, and has that again between splits. So
// the scheduler and the stores are one piece of code for all, which matters since a block finds its
// instructions cold.
template <int THREADS, int EQUAL, int OWN, typename Role>
HK_DEVICE void with_registers(Role role) {
    // A lender with little to do must not take its registers back before they were even borrowed.
    using returned = hopper::named_barrier<3, THREADS>;
    hopper::setmaxnreg<EQUAL, OWN>();
    role();
    if (OWN < EQUAL)
        returned::sync();
    hopper::setmaxnreg<OWN, EQUAL>();
    if (OWN >= EQUAL)
        returned::sync();
}

// The mbarriers' phases run on through a block's splits, so loops count tiles from its first.
template <typename Loop>
HK_DEVICE void run_hopper_block(const hk_attention_params &params, int64_t first_block) {
    auto &smem = shared_memory<typename Loop::shared_storage>();
    Loop::gather::warm();
    const scheduler<Loop::THREADS> schedule(params, first_block, smem.share);
    if (thread_index() == 0)
        Loop::init_barriers(smem);
    unsigned count = 0;
    schedule.for_each_split(Loop::ROWS, [&](const hk_attention_params &, const kv_split &split) {
        const unsigned end = count + split.end_tile - split.first_tile;
        block_barrier();
        Loop{smem, params, split, count, end}.attend();
        smem.result.template store_rows<Loop::THREADS>(
            params, out_dtype_of<typename Loop::codec>(params), split, 0);
        count = end;
    });
}

} // namespace hipkv

#endif
