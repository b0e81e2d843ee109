// The history is copied while it is counted, and the columns that the rule changes are then written
// again. A full row has only a few of those, and no width needs more registers.
#include "params/step/kpool_fit.h"

#include "device/entry.h"
#include "device/indices.h"
#include "device/wave.h"

namespace hipkv {
namespace {

constexpr int THREADS = 256, DEPTH = 2;
[[maybe_unused]] constexpr int RESIDENT_BLOCKS = 8;

struct alignas(8) counts {
    int32_t history, tail;
};

// With room for either wave size.
using totals = counts[THREADS / 32];

HK_DEVICE counts block_sum(counts own) {
    const counts of_wave = {wave_sum(own.history), wave_sum(own.tail)};
    if (lane_index() == 0)
        shared_memory<totals>()[thread_index() / WAVE_SIZE] = of_wave;
    block_barrier();
    counts sum = {};
    UNROLL
    for (int wave = 0; wave < THREADS / WAVE_SIZE; wave++) {
        sum.history += shared_memory<totals>()[wave].history;
        sum.tail += shared_memory<totals>()[wave].tail;
    }
    return sum;
}

// A row of either tensor. Pieces of more than one entry are dense.
template <typename Index, int PIECE>
struct index_row {
    char *start;
    int64_t stride;

    HK_DEVICE char *at(uint32_t column) const {
        return start + column * (PIECE > 1 ? int64_t{sizeof(Index)} : stride);
    }
};

// Returns how many of this thread's entries are valid.
template <typename Index, int PIECE>
HK_DEVICE int32_t copy_history(index_row<Index, PIECE> out, index_row<Index, PIECE> given,
                               uint32_t topk) {
    using piece = packet<Index, PIECE>;
    constexpr int STEP = THREADS * PIECE;
    int32_t valid = 0;
    NO_UNROLL
    for (uint32_t first = PIECE * thread_index(); first < topk; first += DEPTH * STEP) {
        piece pieces[DEPTH] = {};
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            if (first + i * STEP < topk)
                pieces[i] = load<piece>(given.at(first + i * STEP));
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            if (first + i * STEP < topk) {
                store(out.at(first + i * STEP), pieces[i]);
                UNROLL
                for (const Index index : pieces[i].at)
                    valid += index >= 0;
            }
    }
    return valid;
}

template <typename Index, int PIECE>
HK_DEVICE void fit_row(const hk_kpool_fit_params &p, int64_t row) {
    const index_row<Index, PIECE> given = {element_at(p.indices, row), p.indices.strides[1]},
                                  out = {element_at(p.out, row), p.out.strides[1]};
    const uint32_t topk = p.topk, width = p.width;
    const auto entry = [&](uint32_t column) {
        return column < width ? load<Index>(given.at(column)) : -1;
    };
    counts valid = {};
    if (row < live_rows(p.rows)) {
        const Index early = entry(topk + thread_index()); // in flight beside the history
        valid.history = copy_history(out, given, topk);
        valid.tail = early >= 0;
        NO_UNROLL
        for (uint32_t column = topk + THREADS + thread_index(); column < width; column += THREADS)
            valid.tail += entry(column) >= 0;
        valid = block_sum(valid);
    }
    const int32_t keep = lesser(valid.history, p.topk - valid.tail);
    // Each piece by the thread that copied it, since barriers do not order global memory.
    NO_UNROLL
    for (uint32_t first = PIECE * thread_index(); first < topk; first += THREADS * PIECE) {
        if ((int32_t)(first + PIECE) <= keep)
            continue;
        packet<Index, PIECE> piece;
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            const int32_t column = (int32_t)first + i, past = column - keep;
            piece.at[i] = entry(past < 0 ? column : past < valid.tail ? topk + past : width);
        }
        store(out.at(first), piece);
    }
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(THREADS, RESIDENT_BLOCKS)
    kpool_fit(HK_KERNEL_ARGUMENT hk_kpool_fit_params p, int64_t first_block) {
    const int64_t row = begin_block_early<sizeof p>(&p, first_block);
    wait_for_previous_kernel();
    if (p.is_packed)
        fit_row<int32_t, 4>(p, row);
    else if (p.out.dtype == HIPKV_INT32)
        fit_row<int32_t, 1>(p, row);
    else
        fit_row<int64_t, 1>(p, row);
}

} // namespace hipkv

hk_kernel hk_kpool_fit_kernel =
    HK_KERNEL("kpool_fit", hipkv::THREADS, sizeof(hipkv::totals), hipkv::kpool_fit);
