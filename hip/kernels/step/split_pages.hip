// Tables of split pages: in the order given, or transposed for indirect loads.
#include "params/step/split_pages.h"

#include "device/entry.h"
#include "kernels/step/index_runs.h"

namespace hipkv {
namespace {

constexpr int THREADS = 256, DEPTH = 4;
static_assert(THREADS * DEPTH == HK_SPLIT_RUN &&
              HK_SPLIT_RUN == HK_TRANSFORM_SQUARE * HK_TRANSFORM_SQUARE);

// Calls write(entry, its value) for DEPTH entries of a row, `step` apart.
template <typename Write>
HK_DEVICE void split_entries(const hk_split_pages_params &p, int64_t row, uint32_t first, int step,
                             int32_t page_of_padding, Write write) {
    const bool is_live = row < live_rows(p.rows);
    const auto place = [&](int i) {
        return hk_divide((int32_t)lesser<uint32_t>(first + i * step, p.entries - 1), p.factor);
    };
    const auto pages =
        load_indices<DEPTH>(row_of(p.pages, is_live ? row : 0), is_live ? INT32_MAX : 0,
                            [&](int i) { return place(i).quotient; });
    UNROLL
    for (int i = 0; i < DEPTH; i++) {
        const int32_t page = is_live ? checked_index(pages.at[i], p.num_pages, p.rows,
                                                     HIPKV_FAULT_PAGE, row, place(i).quotient)
                                     : page_of_padding;
        write(first + i * step,
              page < 0 ? -1 : (page * p.num_heads + p.head) * p.factor.value + place(i).remainder);
    }
}

} // namespace

__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    split_pages(HK_KERNEL_ARGUMENT hk_split_pages_params p, int64_t first_block) {
    const int64_t block = begin_block(p, first_block), row = block / p.blocks_per_row;
    const uint32_t first = (uint32_t)(block % p.blocks_per_row) * HK_SPLIT_RUN + thread_index();
    split_entries(p, row, first, THREADS, -1, [&](int64_t entry, int32_t value) {
        if (entry < p.entries)
            store_index(p.out, row, entry, value);
    });
}

// 32 lanes cover 8 tiles of 4 entries, so reads and writes both use whole 32-byte sectors and the
// transposition needs neither shared memory nor a barrier.
__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    block_table_transform(HK_KERNEL_ARGUMENT hk_split_pages_params p, int64_t first_block) {
    const int64_t block = begin_block(p, first_block);
    const int thread = thread_index();
    const int64_t tile =
        block / p.blocks_per_row * HK_TRANSFORM_SQUARE + (thread / 64 * 8 + thread % 8);
    const uint32_t first =
        (uint32_t)(block % p.blocks_per_row) * HK_TRANSFORM_SQUARE + thread / 8 % 8;
    split_entries(p, tile, first, 8, 0, [&](uint32_t entry, int32_t value) {
        store(element_at(p.out, entry / HK_TRANSFORM_PARTITIONS, entry % HK_TRANSFORM_PARTITIONS,
                         tile),
              value);
    });
}

} // namespace hipkv

hk_kernel hk_split_pages_kernel = HK_KERNEL("split_pages", hipkv::THREADS, 0, hipkv::split_pages);
hk_kernel hk_block_table_transform_kernel =
    HK_KERNEL("block_table_transform", hipkv::THREADS, 0, hipkv::block_table_transform);
