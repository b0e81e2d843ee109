// The maxima of a row's blocks of scores, and the mask that keeps only some blocks.
#include "params/select/candidates.h"

#include "device/entry.h"
#include "kernels/select/ranges.h"
#include "kernels/select/score_types.h"

namespace hipkv {
namespace {

constexpr int THREADS = HK_CANDIDATES_THREADS;

// NaN counts as +inf.
HK_DEVICE float greatest_score(const hk_view &scores, const char *from, int32_t count) {
    float greatest = -FLOAT_INFINITY;
    const auto include = [&](float score) {
        greatest = float_max(greatest, either(score == score, score, FLOAT_INFINITY));
    };
    if (scores.dtype == HIPKV_FP32 && scores.strides[1] == sizeof(float) &&
        (uintptr_t)from % sizeof(bytes16) == 0) {
        UNROLL_BY(2)
        for (; count >= 4; count -= 4, from += sizeof(bytes16)) {
            const auto four = load<packet<float, 4>>(from);
            for_each<4>([&](int i) { include(four.at[i]); });
        }
    }

    UNROLL_BY(4)
    for (; count > 0; count--, from += scores.strides[1])
        include(load_score(scores.dtype, from));
    return greatest;
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    block_maxima(HK_KERNEL_ARGUMENT hk_candidates_params p, int64_t first_block) {
    const auto [row, part] = hk_divide((int32_t)begin_block(p, first_block), p.parts);
    const column_range range = range_of(p.ranges, p.rows, row);
    const int32_t size = p.lists.block_size.value;
    const int32_t count =
        hk_divide(range.end - range.start + size - 1, p.lists.block_size).quotient;
    if (part == 0 && thread_index() == 0)
        store(element_at(p.counts, row), count);
    NO_UNROLL
    for (int32_t block = part * THREADS + thread_index(); block < count;
         block += p.parts.value * THREADS) {
        const char *from = element_at(p.scores, row, range.start + block * size);
        const float greatest =
            block == count - 1 ? FLOAT_INFINITY : greatest_score(p.scores, from, size);
        // Top-k never chooses NaN.
        store(element_at(p.maxima, row, block),
              either(greatest == -FLOAT_INFINITY, __builtin_nanf(""), greatest));
    }
}

// A bit for each block that reaches into a part's columns.
using block_marks = uint32_t[HK_MASK_COLUMNS / 32];

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    mask_blocks(HK_KERNEL_ARGUMENT hk_candidates_params p, int64_t first_block) {
    auto &marks = shared_memory<block_marks>();
    const auto [row, part] = hk_divide((int32_t)begin_block(p, first_block), p.parts);
    const column_range range = range_of(p.ranges, p.rows, row);
    const int32_t first = part * HK_MASK_COLUMNS;
    const int32_t end = lesser(first + HK_MASK_COLUMNS, p.ranges.columns);
    const auto block_of = [&](int32_t column) {
        return hk_divide(column - range.start, p.lists.block_size).quotient;
    };
    const int32_t first_marked = block_of(greater(first, range.start));
    marks[thread_index()] = 0;
    block_barrier();
    if (first < range.end && end > range.start)
        for (int32_t i = thread_index(); i < p.lists.count; i += THREADS) {
            const uint64_t bit = (uint64_t)load_index(p.lists.blocks, row, i) - first_marked;
            if (bit < HK_MASK_COLUMNS)
                or_in_shared(&marks[bit / 32], 1U << bit % 32);
        }
    block_barrier();
    NO_UNROLL
    for (int32_t column = first + thread_index(); column < end; column += THREADS) {
        const bool is_seen = column >= range.start && column < range.end;
        const uint32_t bit = is_seen ? block_of(column) - first_marked : 0;
        if (!is_seen || !(marks[bit / 32] >> bit % 32 & 1))
            store_score(p.scores.dtype, element_at(p.scores, row, column), -FLOAT_INFINITY);
    }
}

} // namespace hipkv

hk_kernel hk_block_maxima_kernel =
    HK_KERNEL("block_maxima", hipkv::THREADS, 0, hipkv::block_maxima);
hk_kernel hk_mask_blocks_kernel =
    HK_KERNEL("mask_blocks", hipkv::THREADS, sizeof(hipkv::block_marks), hipkv::mask_blocks);
