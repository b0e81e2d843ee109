// Scores of a row's candidate blocks. Rows have lists of their own, so each is a run by itself. The
// products and sums are those of scorer.h, and so a key gets the same bits from both.
#include "params/select/listed_scores.h"

#include "device/entry.h"
#include "kernels/select/scorer.h"

namespace hipkv {

template <typename Products>
struct for_one_row : Products {
    // The pass that mends has operands of twice the size.
    static constexpr int UNITS =
        HIPKV_MAX_INDEXER_HEADS / HK_SCORES_UNIT * (Products::FOLDS_SCALES ? 2 : 1);
};

template <typename Products, typename Memory>
struct listed_scorer {
    using scorer = run_scorer<Products, false, Memory>;
    const hk_listed_scores_params &p;
    const scorer row;
    const int32_t end_column;

    HK_DEVICE pending_index fetch_block(int32_t column) const {
        return fetch_index(column < end_column, -1, p.lists.blocks, row.first_row,
                           hk_divide(column, p.lists.block_size).quotient);
    }

    // The end of the row's range stands for none.
    HK_DEVICE int32_t key_of(int32_t column, pending_index fetched) const {
        const column_range seen = row.part.keys;
        const auto block = (uint64_t)read_index(p.lists.blocks, fetched);
        const uint64_t key = seen.start + hk_divide(column, p.lists.block_size).remainder +
                             lesser<uint64_t>(block, HIPKV_MAX_SCORES) * p.lists.block_size.value;
        return (int32_t)lesser<uint64_t>(key, seen.end);
    }

    HK_DEVICE float sum_heads(const typename Products::keys &keys) const {
        constexpr int PANEL = Products::PANEL_UNITS;
        key_sums sums[2] = {};
        // Where the heads fill only half a panel, the rest goes to a row that nothing stores.
        if (PANEL > 1 && row.units() == 1) {
            row.template add_panel<PANEL>(keys, 0, sums);
        } else {
            NO_UNROLL
            for (int unit = 0; unit < row.units(); unit += PANEL)
                row.template add_panel<1>(keys, unit, sums);
        }
        return row.role.own_sum(sums);
    }

    HK_DEVICE void store_column(int32_t column, int32_t key, float score) const {
        const hk_view &scores = p.scoring.scores;
        const bool is_seen = key < row.part.keys.end;
        const int64_t offset = (row.first_row - row.chunk.first_row) * row.chunk.row_bytes +
                               column * scores.strides[1];
        if (is_seen || p.fills_rest)
            row.store_or_mend(scores.dtype, scores.data + offset,
                              either(is_seen, score, -FLOAT_INFINITY));
        if (p.ids)
            store((char *)p.ids + offset, either(is_seen, key - row.part.keys.start, -1));
    }

    // Each step asks for the keys of the next, the pages of the one after, and the blocks of a
    // third.
    HK_DEVICE void score(int32_t first_column, int32_t request) const {
        constexpr int STEP = HK_SCORES_STEP;
        const hk_view pages = row.pages_of(request);
        const int own = wave_index() * WAVE_KEYS + row.role.key() * TILE + matrix::operand_row();
        const int32_t start = first_column + own;
        pending_index blocks[3];
        int32_t coming[3];
        for_each<3>([&](int i) { blocks[i] = fetch_block(start + i * STEP); });
        for_each<3>([&](int i) { coming[i] = key_of(start + i * STEP, blocks[i]); });
        const pending_index first_page = row.fetch_page(pages, coming[0]);
        const pending_index second_page = row.fetch_page(pages, coming[1]);
        typename scorer::fetched_keys ahead = {};
        row.stage_queries();
        row.fetch_keys(ahead, row.place_of_key(coming[0], first_page));
        auto next = row.place_of_key(coming[1], second_page);
        block_barrier();
        NO_UNROLL
        for (int32_t first = first_column; first < end_column; first += STEP) {
            const int32_t column = first + own;
            const pending_index block = fetch_block(column + 3 * STEP);
            const pending_index page = row.fetch_page(pages, coming[2]);
            const float scale = row.take_scale(ahead);
            const typename Products::keys keys = row.take_keys(ahead);
            row.fetch_keys(ahead, next);
            const float score = sum_heads(keys) * scale;
            if (row.role.row() == 0 && column < end_column)
                store_column(column, coming[0], score);
            next = row.place_of_key(coming[2], page);
            coming[0] = coming[1];
            coming[1] = coming[2];
            coming[2] = key_of(column + 3 * STEP, block);
        }
    }
};

template <typename Products>
__global__ void HK_STRICT_LAUNCH_BOUNDS(HK_SCORES_BATCH, 1)
    listed_scores(HK_KERNEL_ARGUMENT hk_listed_scores_params p, int64_t first_block) {
    if constexpr (Products::IS_AVAILABLE) {
        auto &memory = shared_memory<scores_memory<Products>>();
        const hk_scores_params &scoring = p.scoring;
        const auto [index, part] = hk_divide((int32_t)begin_block(p, first_block), scoring.blocks);
        const int32_t row = scoring.chunk.first_row + index, first = part * p.part_columns;
        const hk_extent seen = as_uniform(extent_of(scoring.visible, scoring.rows, row));
        if (thread_index() == 0) {
            memory.plan.ranges[0] = {seen.start, seen.end};
            memory.has_misfits = 0;
            if (scoring.extents && part == 0)
                scoring.extents[row] = seen;
        }
        block_barrier();
        const int32_t end_column = lesser(first + p.part_columns, scoring.width);
        const auto scorer_with = [&](auto products) {
            return listed_scorer<decltype(products), scores_memory<Products>>{
                p,
                {scoring, memory, scoring.chunk, {0, 1, {seen.start, seen.end}}, row},
                end_column};
        };
        if (seen.start < seen.end)
            return for_each_pass(scoring, memory, [&](auto products) {
                scorer_with(products).score(first, seen.request);
            });
        const auto scorer = scorer_with(Products{});
        // There may be no key 0 to stand in for the missing ones.
        NO_UNROLL
        for (int32_t column = first + thread_index(); column < end_column;
             column += HK_SCORES_BATCH)
            scorer.store_column(column, seen.end, 0);
    }
}

} // namespace hipkv

#define LISTED_KERNEL(name, products)                                                              \
    HK_KERNEL(name, HK_SCORES_BATCH,                                                               \
              sizeof(hipkv::scores_memory<hipkv::for_one_row<hipkv::products>>),                   \
              hipkv::listed_scores<hipkv::for_one_row<hipkv::products>>)

hk_kernel hk_listed_scores_fp16 = LISTED_KERNEL("listed_scores_fp16", wave_products<false>);
hk_kernel hk_listed_scores_fp8 = LISTED_KERNEL("listed_scores_fp8", wave_products<true>);
hk_kernel hk_listed_scores_hopper = LISTED_KERNEL("listed_scores_hopper", hopper_products);
hk_kernel hk_listed_scores_decoded_mxfp4 =
    LISTED_KERNEL("listed_scores_decoded_mxfp4", decoded_mxfp4_products);
hk_kernel hk_listed_scores_native_mxfp4 =
    LISTED_KERNEL("listed_scores_native_mxfp4", native_mxfp4_products);
hk_kernel hk_listed_scores_hopper_mxfp4 =
    LISTED_KERNEL("listed_scores_hopper_mxfp4", hopper_mxfp4_products);
