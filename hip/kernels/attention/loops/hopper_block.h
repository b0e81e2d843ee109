// What both Hopper loops do around their tiles.
//
// A block's warpgroups go through its splits each at its own pace, so the next split's keys and
// query are on their way while a result is stored. The producer finds the splits, and queues them
// for the consumers. The mbarriers' phases run on, so loops count tiles from the block's first.
//
// A result leaves through the stage of its split's last tile, which is handed back only then. In a
// cluster it needs all of shared memory, and the warpgroups wait for each other.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_BLOCK_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_BLOCK_H

#include "kernels/attention/gather.h"
#include "kernels/attention/loops/hopper_wave_result.h"
#include "kernels/attention/result_tile.h"
#include "target/nvidia/hopper.h"

namespace hipkv {

template <int ROWS>
struct split_queue {
    static constexpr unsigned DEPTH = 2;

    row_target targets[ROWS]; // of one split, from when its rows are finished until it is popped
    kv_split splits[DEPTH];   // after the last comes one with no tokens
    hopper::mbarrier pushed[DEPTH], popped[DEPTH], rows_finished;

    HK_DEVICE void init(int threads) {
        for_each<DEPTH>([&](int i) {
            pushed[i].init(1);
            popped[i].init(threads);
        });
        rows_finished.init(hopper::WARPGROUP_THREADS);
    }

    HK_DEVICE void wait_until_popped(int index) { popped[index % DEPTH].wait(index / DEPTH); }

    HK_DEVICE void push(int index, const kv_split &split, bool is_writer) {
        if (is_writer) {
            wait_until_popped(index - (int)DEPTH);
            splits[index % DEPTH] = split;
            pushed[index % DEPTH].arrive();
        }
        wave_barrier();
    }
};

// Where a warpgroup is among its block's splits.
struct split_cursor {
    int index = -1;
    unsigned first_tile = 0, end_tile = 0;

    HK_DEVICE bool has_split() const { return first_tile < end_tile; }
};

template <typename Config>
struct hopper_block {
    static constexpr int THREADS = Config::THREADS, ROWS = Config::ROWS;
    // The first so many threads hold the result.
    static constexpr int RESULT_THREADS = Config::RESULT_THREADS;
    using queue_type = split_queue<ROWS>;
    using result_barrier = hopper::named_barrier<1, RESULT_THREADS>;
    using consumer_barrier = hopper::named_barrier<2, Config::CONSUMER_THREADS>;

    typename Config::shared_storage &smem;
    const hk_attention_params &params;

    HK_DEVICE bool is_in_cluster() const { return params.schedule.log2_cluster; }
    HK_DEVICE hipkv_dtype out_dtype() const { return out_dtype_of<typename Config::codec>(params); }

    // Calls load_tiles(split, cursor) for each split.
    template <typename LoadTiles>
    HK_DEVICE void produce(const scheduler<THREADS> &schedule, LoadTiles load_tiles) const {
        const bool is_writer = thread_index() == Config::CONSUMER_THREADS;
        split_cursor at;
        schedule.template for_each_split<true>(ROWS, [&](const auto &, kv_split split) {
            // Even a split with no keys needs a stage for its result, so it gets a tile of padding.
            if (split.first_tile == split.end_tile) {
                split.keys = without_keys(split.keys.token, split.keys.tokens, split.keys.list_row);
                split.end_tile++;
            }
            smem.queue.push(at.index + 1, split, is_writer);
            // In the queue it takes no registers.
            at = next(at);
            load_tiles(split_at(at), at);
            pop(at);
            if (is_in_cluster())
                stand_by_join();
        });
        smem.queue.push(at.index + 1, {}, is_writer);
    }

    HK_DEVICE const kv_split &split_at(split_cursor at) const {
        return smem.queue.splits[at.index % queue_type::DEPTH];
    }

    // The shuffle tells the compiler that the loop over tiles keeps warps whole.
    HK_DEVICE split_cursor next(split_cursor at) const {
        const unsigned index = at.index + 1;
        smem.queue.pushed[index % queue_type::DEPTH].wait(index / queue_type::DEPTH);
        const kv_split &split = smem.queue.splits[index % queue_type::DEPTH];
        return {(int)index, at.end_tile,
                at.end_tile + wave_shuffle(split.end_tile - split.first_tile, 0)};
    }

    HK_DEVICE void pop(split_cursor at) const {
        smem.queue.popped[at.index % queue_type::DEPTH].arrive();
    }

    // The warpgroup with the softmax calls this, and one of its threads has each row. In a cluster
    // it first meets the other consumers, which are then done with Q and K.
    HK_DEVICE void finish_rows(split_cursor at, bool has_row, int row, const hk_softmax &softmax,
                               float sink) const {
        if (is_in_cluster()) {
            consumer_barrier::sync();
            if (has_row)
                smem.result.leave_for_join(row, softmax, sink);
            return;
        }
        smem.queue.wait_until_popped(at.index - 1);
        if (has_row)
            smem.queue.targets[row] = aim_row(params, split_at(at), row, softmax, sink);
        smem.queue.rows_finished.arrive();
    }

    // A wave's rows from first_row on, and its columns.
    template <int WAVE_ROWS, int WIDTH>
    HK_DEVICE void store(split_cursor at, const wave_result<WAVE_ROWS, WIDTH> &part, int first_row,
                         int first_column) const {
        smem.queue.rows_finished.wait(at.index);
        part.store_rows(params, out_dtype(), split_at(at).partial < 0,
                        smem.queue.targets + first_row, first_column);
    }

    // In a cluster the RESULT_THREADS call this once smem.result.o is filled, and all other threads
    // stand by.
    HK_DEVICE void join(split_cursor at) const {
        smem.result.template join<RESULT_THREADS>(params, out_dtype(), split_at(at), 0,
                                                  [] { result_barrier::sync(); });
        hopper::named_barrier<0, THREADS>::sync();
    }

    static HK_DEVICE void stand_by_join() {
        cluster_barrier();
        relaxed_cluster_barrier();
        hopper::named_barrier<0, THREADS>::sync();
    }
};

template <typename Loop>
HK_DEVICE void run_hopper_block(const hk_attention_params &params, int64_t first_block) {
    auto &smem = shared_memory<typename Loop::shared_storage>();
    Loop::gather::warm();
    const scheduler<Loop::THREADS> schedule(params, first_block, smem.share);
    if (thread_index() == 0) {
        smem.queue.init(Loop::THREADS);
        Loop::init_barriers(smem);
    }
    block_barrier();
    Loop{smem, params}.run(schedule);
}

} // namespace hipkv

#endif
