// The indexer's scores: see runs.h for how blocks share them, and scorer.h for a block's work.
#include "params/select/indexer_scores.h"

#include "device/entry.h"
#include "kernels/select/scorer.h"
#include "params/select/later_chunks.h"
#include "params/select/listed_scores.h"

namespace hipkv {

// As many of p.chunk's rows as fit in the workspace, if each takes the room of the longest.
HK_DEVICE hk_chunk fit_chunk(const hk_scores_params &p, uint32_t (&longest)[WAVES]) {
    const hk_visible_keys &visible = p.visible;
    const auto end_row = (int32_t)lesser<int64_t>(p.chunk.end_row, live_rows(p.rows));
    uint32_t tokens = 0;
    NO_UNROLL
    for (int32_t row = p.chunk.first_row + thread_index(); row < end_row; row += HK_SCORES_BATCH)
        tokens = greater(tokens, (uint32_t)unchecked_range(visible.ranges, row).end);
    tokens = wave_greatest_word(tokens);
    if (lane_index() == 0)
        longest[thread_index() / WAVE_SIZE] = tokens;
    block_barrier();
    tokens = wave_greatest_word(longest[lane_index() % WAVES]);
    const int32_t columns =
        lesser(keys_of_tokens(visible, (int32_t)tokens), visible.ranges.columns);
    const auto row_bytes = (uint32_t)hk_workspace_row_bytes(greater(columns, 1));
    // Rows that are not live need no room.
    if ((int64_t)(end_row - p.chunk.first_row) * row_bytes <= p.workspace_bytes)
        return {p.chunk.first_row, p.chunk.end_row, row_bytes};
    const int32_t rows = hk_rows_in_chunk((int32_t)(p.workspace_bytes / row_bytes),
                                          p.chunk.end_row - p.chunk.first_row);
    return {p.chunk.first_row, p.chunk.first_row + rows, row_bytes};
}

template <typename Products, bool IS_USUAL>
__global__ void HK_STRICT_LAUNCH_BOUNDS(HK_SCORES_BATCH,
                                        (TARGET & Products::TWO_BLOCK_TARGETS ? 2 : 1))
    indexer_scores(HK_KERNEL_ARGUMENT hk_scores_params p, int64_t first_block) {
    if constexpr (Products::IS_AVAILABLE) {
        auto &memory = shared_memory<scores_memory<Products>>();
        const auto block = (int32_t)begin_block(p, first_block);
        hk_chunk chunk = p.chunk;
        int32_t blocks = p.blocks.value, batch = hk_divide(block, p.blocks).quotient;
        if (p.progress) {
            chunk = as_uniform(fit_chunk(p, memory.longest));
            if (block == 0 && thread_index() == 0)
                *p.progress = {chunk, 0, 0};
        }
        if (chunk.end_row < p.chunk.end_row) {
            blocks = hk_blocks_a_batch(&p, chunk.end_row - chunk.first_row);
            batch = block / blocks;
        }
        if (batch * HK_SCORES_BATCH < chunk.end_row - chunk.first_row)
            score_share<Products, IS_USUAL>(p, memory, chunk, batch, block - batch * blocks,
                                            blocks);
    }
}

__global__ void HK_LAUNCH_BOUNDS(HK_SCORES_BATCH, 1)
    indexer_scores_fill(HK_KERNEL_ARGUMENT hk_scores_params p, int64_t first_block) {
    const int64_t block = begin_block(p, first_block);
    const int32_t row = (int32_t)(block / p.blocks.value);
    const int32_t first = (int32_t)(block % p.blocks.value) * HK_FILL_COLUMNS;
    const hk_extent seen = extent_of(p.visible, p.rows, row);
    for (int32_t column = first + thread_index(); column < lesser(first + HK_FILL_COLUMNS, p.width);
         column += HK_SCORES_BATCH)
        if (column < seen.start || column >= seen.end)
            store_score(p.scores.dtype, element_at(p.scores, row, column), -FLOAT_INFINITY);
}

} // namespace hipkv

#define SCORES_KERNEL(name, products, is_usual)                                                    \
    HK_KERNEL(name, HK_SCORES_BATCH, sizeof(hipkv::scores_memory<hipkv::products>),                \
              hipkv::indexer_scores<hipkv::products, is_usual>)
#define SCORES_VARIANT(name, products, later_chunks, listed)                                       \
    {{SCORES_KERNEL(name, products, true), SCORES_KERNEL(name "_general", products, false)},       \
     &(later_chunks),                                                                              \
     &(listed),                                                                                    \
     hipkv::products::UNITS,                                                                       \
     hipkv::products::TWO_BLOCK_TARGETS}

hk_scores_variant hk_scores_fp16 = SCORES_VARIANT("indexer_scores_fp16", wave_products<false>,
                                                  hk_later_chunks_fp16, hk_listed_scores_fp16);
hk_scores_variant hk_scores_fp8 = SCORES_VARIANT("indexer_scores_fp8", wave_products<true>,
                                                 hk_later_chunks_fp8, hk_listed_scores_fp8);
hk_scores_variant hk_scores_fp8_short = SCORES_VARIANT("indexer_scores_fp8_short", short_products,
                                                       hk_later_chunks_fp8, hk_listed_scores_fp8);
hk_scores_variant hk_scores_hopper = SCORES_VARIANT(
    "indexer_scores_hopper", hopper_products, hk_later_chunks_hopper, hk_listed_scores_hopper);
hk_scores_variant hk_scores_decoded_mxfp4 =
    SCORES_VARIANT("indexer_scores_decoded_mxfp4", decoded_mxfp4_products, hk_later_chunks_fp16,
                   hk_listed_scores_decoded_mxfp4);
hk_scores_variant hk_scores_hopper_mxfp4 =
    SCORES_VARIANT("indexer_scores_hopper_mxfp4", hopper_mxfp4_products,
                   hk_later_chunks_hopper_mxfp4, hk_listed_scores_hopper_mxfp4);
hk_scores_variant hk_scores_native_mxfp4 =
    SCORES_VARIANT("indexer_scores_native_mxfp4", native_mxfp4_products, hk_later_chunks_fp16,
                   hk_listed_scores_native_mxfp4);
hk_kernel hk_scores_fill_kernel =
    HK_KERNEL("indexer_scores_fill", HK_SCORES_BATCH, 0, hipkv::indexer_scores_fill);
