// The history is copied while it is counted, and the columns that the rule changes are then written
// again. A full row has only a few of those, and no width needs more registers.
#include "kernels/kpool_fit.h"

#include "device/entry.h"
#include "device/indices.h"
#include "device/wave.h"

namespace hipkv {
namespace {

constexpr int THREADS = 256, DEPTH = 2;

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

// Returns how many of this thread's entries are valid.
template <typename Index, int PIECE>
HK_DEVICE int32_t copy_history(const hk_kpool_fit_params &p, int64_t row) {
    using piece = packet<Index, PIECE>;
    constexpr int64_t STEP = int64_t{THREADS} * PIECE;
    int32_t valid = 0;
    NO_UNROLL
    for (int64_t first = int64_t{PIECE} * thread_index(); first < p.topk; first += DEPTH * STEP) {
        piece pieces[DEPTH] = {};
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            if (first + i * STEP < p.topk)
                pieces[i] = load<piece>(element_at(p.indices, row, first + i * STEP));
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            if (first + i * STEP < p.topk) {
                store(element_at(p.out, row, first + i * STEP), pieces[i]);
                UNROLL
                for (const Index index : pieces[i].at)
                    valid += index >= 0;
            }
    }
    return valid;
}

template <typename Index, int PIECE>
HK_DEVICE void fit_row(const hk_kpool_fit_params &p, int64_t row) {
    const auto entry = [&](int64_t column) {
        return column < p.width ? load<Index>(element_at(p.indices, row, column)) : -1;
    };
    int64_t keep = 0, in_tail = 0;
    if (row < live_rows(p.rows)) {
        // In flight beside the history.
        const int64_t own_tail = int64_t{p.topk} + thread_index();
        const Index early = entry(own_tail);
        const int32_t history = copy_history<Index, PIECE>(p, row);
        int32_t tail = early >= 0;
        NO_UNROLL
        for (int64_t column = own_tail + THREADS; column < p.width; column += THREADS)
            tail += entry(column) >= 0;
        const counts valid = block_sum({history, tail});
        in_tail = valid.tail;
        keep = lesser(valid.history, p.topk - valid.tail);
    }
    // Each piece by the thread that copied it, since barriers do not order global memory.
    NO_UNROLL
    for (int64_t first = int64_t{PIECE} * thread_index(); first < p.topk;
         first += int64_t{THREADS} * PIECE) {
        if (first + PIECE <= keep)
            continue;
        packet<Index, PIECE> piece;
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            const int64_t past = first + i - keep;
            piece.at[i] = entry(past < 0 ? first + i : past < in_tail ? p.topk + past : p.width);
        }
        store(element_at(p.out, row, first), piece);
    }
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(THREADS, 4)
    kpool_fit(HK_KERNEL_ARGUMENT hk_kpool_fit_params p, int64_t first_block) {
    const int64_t row = begin_block(first_block);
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
