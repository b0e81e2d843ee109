// The compressor's kernels. Tokens of the same call are read from its inputs, so no group waits for
// another.
#include "params/select/compress.h"

#include "device/entry.h"
#include "kernels/select/compress_chunk.h"
#include "kernels/select/compress_step.h"

namespace hipkv {
namespace {

// Only one wave writes the row, so a block has no more threads than its loads need. A unit has as
// many blocks as leave each thread the registers for those.
using pair_block = pooling_block<HK_COMPRESS_MLA_WIDTH, hk_traits_of(0).wave_size, 2, true,
                                 HK_COMPRESS_PAIR_BLOCKS>;
using large_block = pooling_block<HK_COMPRESS_MLA_WIDTH, LARGE_THREADS, 8, true, 1>;
using clustered_block = pooling_block<HK_COMPRESS_MLA_WIDTH, LARGE_THREADS / CLUSTER_BLOCKS, 8,
                                      true, 4, CLUSTER_BLOCKS>;
template <int WIDTH, bool IS_KEY = WIDTH == HIPKV_INDEXER_DIM>
using small_block =
    pooling_block<WIDTH, IS_KEY ? 64 : 128, HK_COMPRESS_SHORT_SPAN, true, IS_KEY ? 10 : 3>;
template <int WIDTH>
using general_block = pooling_block<WIDTH, WIDTH / 2, 8, false, 1>;

template <int WIDTH>
constexpr int UNGATED_THREADS = HK_COMPRESS_UNGATED_ROWS * row_share<WIDTH>::LANES;

template <typename Block>
__global__ void HK_LAUNCH_BOUNDS(Block::THREADS, Block::BLOCKS_PER_UNIT)
    compress(HK_KERNEL_ARGUMENT hk_compress_params p, int64_t first_block) {
    if constexpr (Block::IS_AVAILABLE) {
        // The first launch has waited for the inputs. So the second reads them while that one still
        // runs, and waits only before it touches a state.
        const int64_t block = !p.is_second ? begin_block(p, first_block)
                                           : begin_block_early<sizeof p>(&p, first_block);
        if (HK_HAS(HK_PDL) && p.is_second)
            acquire_from_device();
        shared_memory<Block>().run(p, block);
        // The next kernel waits for this one alone, so it must not end before the first.
        if (block_index_in_launch() == 0)
            wait_for_previous_kernel();
    }
}

template <int WIDTH, bool IS_USUAL>
__global__ void HK_LAUNCH_BOUNDS(UNGATED_THREADS<WIDTH>, 1)
    compress_ungated(HK_KERNEL_ARGUMENT hk_compress_params p, int64_t first_block) {
    using share = row_share<WIDTH>;
    const int64_t index =
        begin_block(p, first_block) * HK_COMPRESS_UNGATED_ROWS + thread_index() / share::LANES;
    hk_view values = p.values;
    if constexpr (IS_USUAL) {
        values.is_packed = true;
        values.dtype = values.dtype == HIPKV_FP32 ? HIPKV_FP32 : HIPKV_BF16;
    }
    share row(thread_index());
    // Models want every row or every second, so the loads do not wait for the record.
    raw_piece raws[share::PIECES];
    for_each<share::PIECES>([&](int i) {
        raws[i] = load_raw<false>(place_in_row(values, 1,
                                               lesser(index, p.rows.count - 1) * values.strides[0],
                                               row.column(i), PIECE_WIDTH));
    });
    const token_record record = record_of<true, false>(p, index);
    const bool is_wanted = ends_group(p, record.own);
    if (!wave_any(is_wanted))
        return;
    const row_target target =
        is_wanted ? target_of(p, (int32_t)index, record) : row_target{-1, -1, -1};
    const auto pending = pending_row<WIDTH, IS_USUAL>::fetch(p.writer, target, row);
    for_each<share::PIECES>(
        [&](int i) { row.pieces[i] = decode_unscaled<false>(values.dtype, raws[i]); });
    pending.write(p.writer, row);
}

} // namespace
} // namespace hipkv

#define BLOCK_KERNEL(name, ...)                                                                    \
    HK_KERNEL(name, (hipkv::__VA_ARGS__::THREADS), sizeof(hipkv::__VA_ARGS__),                     \
              hipkv::compress<hipkv::__VA_ARGS__>)
#define UNGATED_KERNEL(name, width, is_usual)                                                      \
    HK_KERNEL(name, hipkv::UNGATED_THREADS<width>, 0, hipkv::compress_ungated<width, is_usual>)
#define KERNELS_OF(width, ...)                                                                     \
    {BLOCK_KERNEL("compress_step", step_block<width>),                                             \
     BLOCK_KERNEL("compress_save", saving_block<width>),                                           \
     BLOCK_KERNEL("compress", small_block<width>),                                                 \
     BLOCK_KERNEL("compress_any", general_block<width>),                                           \
     UNGATED_KERNEL("compress_ungated", width, true),                                              \
     UNGATED_KERNEL("compress_ungated_any", width, false),                                         \
     __VA_ARGS__}
hk_compress_kernels hk_compress_mla_kernels = KERNELS_OF(
    HK_COMPRESS_MLA_WIDTH, BLOCK_KERNEL("compress_pairs", pair_block),
    BLOCK_KERNEL("compress_long", large_block), BLOCK_KERNEL("compress_long", clustered_block));
hk_compress_kernels hk_compress_indexer_kernels = KERNELS_OF(HIPKV_INDEXER_DIM, {}, {}, {});
