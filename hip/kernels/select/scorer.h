// The indexer's scores. A run's queries stay in shared memory, and keys go from global memory
// straight to registers, so waves need no barrier while they score.
#ifndef HK_KERNELS_SELECT_SCORER_H
#define HK_KERNELS_SELECT_SCORER_H

#include "kernels/select/lane_role.h"
#include "kernels/select/mxfp4_products.h"
#include "kernels/select/runs.h"
#include "kernels/select/score_types.h"

namespace hipkv {

constexpr int WAVES = HK_SCORES_BATCH / WAVE_SIZE, WAVE_KEYS = LANE_KEYS * TILE;
static_assert(WAVES * WAVE_KEYS == HK_SCORES_STEP);

// Those of a unit's heads whose sums a lane gets.
using lane_weights = packet<float, UNIT_TILES * TILE_SUMS>;

template <typename Products>
struct scores_memory {
    alignas(128) char heads[Products::UNITS * Products::UNIT_BYTES];
    lane_weights weights[Products::UNITS][matrix::PARTS];
    batch_plan plan;
    uint32_t longest[WAVES];
    uint32_t has_misfits; // if the products fold scales
};

template <typename Products, bool IS_USUAL, typename Memory = scores_memory<Products>>
struct run_scorer {
    using tile = typename Products::tile;
    // They are aligned, and there is a slot 0.
    static constexpr bool HAS_USUAL_KEYS =
        Products::NEEDS_ALIGNED_KEYS || (Products::IS_MXFP4 && IS_USUAL);
    // Decoding leaves NVIDIA no time for the addresses of AMD's layouts, nor for a copy of the
    // codes.
    static constexpr bool IS_FLAT =
        Products::IS_MXFP4 && IS_USUAL && TARGET & HK_FLAT_MXFP4_TARGETS;

    const hk_scores_params &p;
    Memory &memory;
    const hk_chunk &chunk;
    const run part;
    const int32_t first_row; // of the run, in the call
    const lane_role role = {};

    // Of the lane's own key. Where it is missing, slot 0 stands in.
    struct key_place {
        int64_t offset;
        const char *scale;
        bool is_missing;
    };

    // What is on its way from memory: nothing touches it before the next step.
    struct fetched_keys {
        row_share codes[LANE_KEYS];
        uint32_t scale;
        bool is_missing;
    };

    HK_DEVICE int units() const { return part.rows << log2_units_a_row(p); }
    HK_DEVICE int chunks() const {
        if constexpr (Products::IS_MXFP4)
            return HK_MXFP4_GROUPS;
        return (IS_USUAL ? HIPKV_INDEXER_DIM : p.visible.keys.width) / KEY_CHUNK;
    }

    // These three restate what the host has seen, so that addresses take fewer instructions.
    HK_DEVICE hk_key_view key_view() const {
        hk_key_view keys = p.visible.keys;
        keys.scale_rows.page_multiplier = keys.rows.page_multiplier;
        keys.scale_rows.page_shift = keys.rows.page_shift;
        const auto narrow = [](hipkv_addressing &rows) {
            rows.row_stride = (uint32_t)rows.row_stride;
            rows.page_gap = (uint32_t)rows.page_gap;
        };
        if constexpr (IS_USUAL) {
            narrow(keys.rows);
            narrow(keys.scale_rows);
        }
        if constexpr (HAS_USUAL_KEYS) {
            keys.is_aligned = true;
            keys.element_stride = 1;
        }
        if constexpr (IS_FLAT)
            keys.tile_rows = 0;
        return keys;
    }

    HK_DEVICE hk_view pages_of(int32_t request) const {
        hk_view pages = p.visible.table.pages;
        pages.data = element_at(pages, request);
        if constexpr (IS_USUAL) {
            pages.dtype = HIPKV_INT32;
            pages.strides[1] = sizeof(int32_t);
        }
        return pages;
    }

    HK_DEVICE int64_t score_stride() const {
        return IS_USUAL ? sizeof(float) : p.scores.strides[1];
    }

    HK_DEVICE tile *tiles() const { return reinterpret_cast<tile *>(memory.heads); }

    struct fetched_tile {
        packet<float, TILE_SUMS> weights;
        row_share share;
        uint32_t scales; // if the products fold them
    };

    HK_DEVICE fetched_tile fetch_tile(int t) const {
        const int log2_units = log2_units_a_row(p);
        const int row = first_row + (t / UNIT_TILES >> log2_units);
        const int first_head = (t & ((UNIT_TILES << log2_units) - 1)) * TILE;
        fetched_tile heads = {};
        UNROLL
        for (int i = 0; i < TILE_SUMS; i++)
            if (first_head + head_of(i) < p.heads)
                heads.weights.at[i] =
                    load<float>(element_at(p.weights, row, first_head + head_of(i)));
        if (first_head + matrix::operand_row() < p.heads)
            heads.share =
                load_share(element_at(p.query, row, first_head + matrix::operand_row()), chunks(),
                           KEY_CHUNK * p.query.strides[2], p.query.strides[2], p.query.is_packed);
        const auto scale_at = [&](int group) {
            return element_at(p.query_scales, row, first_head + matrix::operand_row(), group);
        };
        if (Products::IS_MXFP4 && first_head + matrix::operand_row() < p.heads) {
            if constexpr (Products::FOLDS_SCALES)
                heads.scales = load_row_scales(scale_at);
            else
                load_share_scales(heads.share, scale_at);
        }
        return heads;
    }

    HK_DEVICE void note_misfit(float factor) const {
        if (factor != factor)
            or_in_shared(&memory.has_misfits, 1);
    }

    HK_DEVICE void store_tile(int t, fetched_tile heads) const {
        if constexpr (Products::FOLDS_SCALES) {
            const auto folded = Products::fold_scales(heads.scales);
            Products::set_binades(heads.share, folded.binades);
            for_each<TILE_SUMS>([&](int i) {
                float &weight = heads.weights.at[i];
                weight = Products::fold_weight(
                    weight, wave_shuffle(folded.factor, head_of(i) * matrix::PARTS));
                note_misfit(weight);
            });
        }
        if constexpr (!IS_USUAL && !Products::IS_MXFP4)
            clear_repeats(heads.share, chunks());
        const auto operands = Products::prepare(p.query.dtype, heads.share);
        const int lane = thread_index_anew() % WAVE_SIZE;
        UNROLL
        for (int i = 0; i < Products::OPERANDS; i++)
            if (lane < SHARING_LANES)
                tiles()[t].at[i].at[lane] = operands.at[i];
        UNROLL
        for (int i = 0; i < TILE_SUMS; i++)
            if (matrix::operand_row() == 0)
                memory.weights[t / UNIT_TILES][matrix::operand_part()]
                    .at[t % UNIT_TILES * TILE_SUMS + i] = heads.weights.at[i];
    }

    HK_DEVICE void stage_queries() const {
        constexpr int AT_ONCE = IS_USUAL ? Products::STAGED_AT_ONCE : 1;
        const int count = units() * UNIT_TILES;
        int t = wave_index();
        NO_UNROLL
        for (; AT_ONCE > 1 && t + (AT_ONCE - 1) * WAVES < count; t += AT_ONCE * WAVES) {
            fetched_tile fetched[AT_ONCE];
            for_each<AT_ONCE>([&](int i) { fetched[i] = fetch_tile(t + i * WAVES); });
            for_each<AT_ONCE>([&](int i) { store_tile(t + i * WAVES, fetched[i]); });
        }
        // A decode step has no more than these.
        NO_UNROLL
        for (; t < count; t += WAVES)
            store_tile(t, fetch_tile(t));
        Products::publish();
    }

    HK_DEVICE pending_index fetch_page(const hk_view &pages, int32_t column) const {
        return fetch_index(p.visible.is_paged && column < part.keys.end, -1, pages, 0,
                           hk_divide(column, p.visible.table.page_size).quotient);
    }

    HK_DEVICE void report_page(int32_t column) const {
        NO_UNROLL
        for (int row = 0; row < part.rows; row++) {
            const column_range range = memory.plan.ranges[part.first + row];
            if (column < range.end)
                report_fault(p.rows, HIPKV_FAULT_PAGE, first_row + row, column);
        }
    }

    // Offsets take slow multiplications, so each lane works out only that of its own key.
    HK_DEVICE key_place place_of_key(int32_t column, pending_index fetched) const {
        const hk_table_view &table = p.visible.table;
        const int64_t page = read_index(pages_of(0), fetched);
        const bool has_page = (uint64_t)page < (uint32_t)table.num_pages;
        if (!has_page && page >= 0)
            report_page(column);
        const uint32_t paged = (uint32_t)page * (uint32_t)table.slots_per_page +
                               (uint32_t)hk_divide(column, table.page_size).remainder;
        const bool is_ragged = !p.visible.is_paged && column < part.keys.end;
        const int32_t slot = either(has_page, (int32_t)paged, either(is_ragged, column, 0));
        const hk_key_view keys = key_view();
        if constexpr (Products::IS_MXFP4)
            return {mxfp4_codes_at(keys, slot) - keys.data, mxfp4_scales_at(keys, slot),
                    !has_page && !is_ragged};
        return {key_at(keys, slot) - keys.data, key_scale_at(keys, slot), !has_page && !is_ragged};
    }

    HK_DEVICE void fetch_keys(fetched_keys &to, const key_place &own) const {
        const hk_key_view keys = key_view();
        const int64_t chunk_stride =
            Products::IS_MXFP4 ? mxfp4_chunk_stride(keys) : key_chunk_stride(keys);
        to.is_missing = own.is_missing;
        if (!HAS_USUAL_KEYS && p.visible.is_paged && p.visible.table.num_pages == 0)
            return;
        for_each<LANE_KEYS>([&](int i) {
            to.codes[i] = load_share(keys.data + role.of_key(i, own.offset), chunks(), chunk_stride,
                                     keys.element_stride, keys.is_aligned, p.reads_keys_once);
        });
        const auto offset_of = [&](int group) {
            return mxfp4_scale_offset(keys, group, IS_FLAT ? 1 : p.key_scale_stride);
        };
        if constexpr (Products::FOLDS_SCALES) {
            to.scale =
                IS_FLAT || p.has_scale_words
                    ? load<uint32_t>(own.scale)
                    : load_row_scales([&](int group) { return own.scale + offset_of(group); });
        } else if constexpr (Products::IS_MXFP4) {
            for_each<LANE_KEYS>([&](int i) {
                const char *scales = keys.scales + role.of_key(i, own.scale - keys.scales);
                load_share_scales(to.codes[i],
                                  [&](int group) { return scales + offset_of(group); });
            });
            to.scale = bits_as<uint32_t>(1.0F);
        } else {
            to.scale = load_anywhere<uint32_t>(own.scale, keys.is_aligned);
        }
    }

    // That of the lane's own key. It comes before take_keys.
    HK_DEVICE float take_scale(fetched_keys &fetched) const {
        float scale = bits_as<float>(fetched.scale);
        if constexpr (Products::FOLDS_SCALES) {
            const auto folded = Products::fold_scales(fetched.scale);
            for_each<LANE_KEYS>([&](int i) {
                Products::set_binades(fetched.codes[i], role.of_key(i, folded.binades));
            });
            scale = folded.factor;
            note_misfit(either(fetched.is_missing, 1.0F, scale));
        }
        return either(fetched.is_missing, __builtin_nanf(""), scale);
    }

    HK_DEVICE typename Products::keys take_keys(const fetched_keys &fetched) const {
        typename Products::keys keys;
        UNROLL
        for (int i = 0; i < LANE_KEYS; i++) {
            const auto operands = Products::prepare(p.visible.keys.dtype, fetched.codes[i]);
            UNROLL
            for (int j = 0; j < Products::OPERANDS; j++)
                keys.at[j].at[i] = operands.at[j];
        }
        return keys;
    }

    // Adds the products of a panel to the sums of its row, or rows.
    template <int PANEL_ROWS>
    HK_DEVICE void add_panel(const typename Products::keys &keys, int unit, key_sums *sums) const {
        constexpr int UNIT_SUMS = UNIT_TILES * TILE_SUMS;
        typename Products::sums products;
        lane_weights weights[Products::PANEL_UNITS];
        UNROLL
        for (int i = 0; i < Products::PANEL_UNITS; i++)
            weights[i] = memory.weights[unit + i][matrix::operand_part()];
        Products::multiply(products, keys, tiles() + unit * UNIT_TILES);
        for_each<Products::PANEL_UNITS * UNIT_SUMS, LANE_KEYS>([&](int i, int key) {
            float &sum = sums[i / UNIT_SUMS % PANEL_ROWS].at[key];
            const float product = products.at[i / TILE_SUMS].at[key].at[i % TILE_SUMS];
            sum = fused_multiply_add(weights[i / UNIT_SUMS].at[i % UNIT_SUMS],
                                     positive_part(product), sum);
        });
    }

    // In the first row that the lane stores. AMD's scalar unit can work out the step's part.
    HK_DEVICE char *score_at(int32_t column, int own) const {
        const int64_t row_offset = (first_row - chunk.first_row + role.row()) * chunk.row_bytes;
        if constexpr (TARGET & HK_NVIDIA)
            return p.scores.data + row_offset + column * score_stride();
        return p.scores.data + own * score_stride() + row_offset + (column - own) * score_stride();
    }

    HK_DEVICE void store_or_mend(hipkv_dtype dtype, char *to, float score) const {
        if (!Products::MENDS || p.skips_folding || __builtin_isnan(load_score(dtype, to)))
            store_score(dtype, to, score);
    }

    // Two rows at a time, since exchanges between lanes are slow while products are being made.
    template <int PANEL_ROWS>
    HK_DEVICE void score_keys(const typename Products::keys &keys, float scale, int32_t column,
                              int own) const {
        constexpr int PANEL = Products::PANEL_UNITS;
        const int row_units = PANEL == 1 ? 1 << log2_units_a_row(p) : PANEL / PANEL_ROWS;
        char *to = score_at(column, own);
        const int stored_rows = column < part.keys.end ? part.rows - role.row() : 0;
        NO_UNROLL
        for (int row = 0; row < part.rows; row += 2, to += 2 * chunk.row_bytes) {
            const column_range range = row < stored_rows
                                           ? memory.plan.ranges[part.first + row + role.row()]
                                           : column_range{};
            key_sums sums[2] = {};
            UNROLL
            for (int i = 0; i < 2; i += PANEL_ROWS) {
                if (i > 0 && row + i == part.rows)
                    break;
                NO_UNROLL
                for (int unit = 0; unit < row_units; unit += PANEL)
                    add_panel<PANEL_ROWS>(keys, (row + i) * row_units + unit, sums + i);
            }
            const float score = role.own_sum(sums) * scale;
            if (column >= range.start && column < range.end)
                store_or_mend(IS_USUAL ? HIPKV_FP32 : p.scores.dtype, to, score);
        }
    }

    // A wave's next keys are asked for as soon as it has taken the present ones, so their places
    // are worked out a step before. No branch skips a load: AMD waits for loads by their count, and
    // a compiler that loses count waits for all of them.
    HK_DEVICE void score() const {
        constexpr int STEP = HK_SCORES_STEP;
        const hk_view pages = pages_of(wave_uniform(memory.plan.requests[part.first]));
        const int own = wave_index() * WAVE_KEYS + role.key() * TILE + matrix::operand_row();
        const int32_t start = part.keys.start + own;
        const pending_index first_page = fetch_page(pages, start);
        const pending_index second_page = fetch_page(pages, start + STEP);
        stage_queries();
        fetched_keys ahead = {};
        fetch_keys(ahead, place_of_key(start, first_page));
        key_place next = place_of_key(start + STEP, second_page);
        block_barrier();
        NO_UNROLL
        for (int32_t first = part.keys.start; first < part.keys.end; first += STEP) {
            const int32_t later = first + own + 2 * STEP;
            const pending_index page = fetch_page(pages, later);
            const float scale = take_scale(ahead);
            const fetched_keys present = ahead;
            if constexpr (!IS_FLAT)
                fetch_keys(ahead, next);
            const typename Products::keys keys = take_keys(present);
            if constexpr (IS_FLAT)
                fetch_keys(ahead, next);
            if (Products::PANEL_UNITS == 1 || log2_units_a_row(p))
                score_keys<1>(keys, scale, first + own, own);
            else
                score_keys<Products::PANEL_UNITS>(keys, scale, first + own, own);
            next = place_of_key(later, page);
        }
    }
};

// Calls pass(products), and where those fold scales and meet a misfit, again with the products that
// mend. `has_misfits` was cleared before a barrier.
template <typename Products, typename Pass>
HK_DEVICE void for_each_pass(const hk_scores_params &p, const scores_memory<Products> &memory,
                             Pass pass) {
    if (!Products::FOLDS_SCALES || !p.skips_folding)
        pass(Products{});
    if constexpr (Products::FOLDS_SCALES) {
        block_barrier();
        if (p.skips_folding || memory.has_misfits)
            pass(typename Products::mending{});
    }
}

// One of `blocks` equal shares of a batch of the chunk. A barrier must come before `memory` is used
// again.
template <typename Products, bool IS_USUAL>
HK_DEVICE void score_share(const hk_scores_params &p, scores_memory<Products> &memory,
                           const hk_chunk &chunk, int32_t batch, int32_t share, int32_t blocks) {
    const int32_t first_row = chunk.first_row + batch * HK_SCORES_BATCH;
    if (Products::FOLDS_SCALES && thread_index() == 0)
        memory.has_misfits = 0;
    const int runs =
        wave_uniform(plan_batch(p, memory.plan, first_row, chunk.end_row, share, blocks));
    // Inlined any later, this makes clang 20 spill on gfx942.
    for_each_pass(p, memory, [&](auto products) __attribute__((always_inline)) {
        using Pass = decltype(products);
        // Shared memory has room for only half a run in bf16.
        constexpr int PARTS = Products::UNITS / Pass::UNITS;
        NO_UNROLL
        for (int i = 0; i < runs * PARTS; i++) {
            if (i > 0)
                block_barrier();
            run part = as_uniform(memory.plan.runs[i / PARTS]);
            if constexpr (PARTS > 1) {
                const int fitting = Pass::UNITS >> log2_units_a_row(p),
                          before = i % PARTS * fitting;
                part = {part.first + before, lesser(part.rows - before, fitting), part.keys};
                if (part.rows <= 0)
                    continue;
            }
            run_scorer<Pass, IS_USUAL, scores_memory<Products>>{p, memory, chunk, part,
                                                                first_row + part.first}
                .score();
        }
    });
}

} // namespace hipkv

#endif
