// The indexer's scores. A run's queries stay in shared memory, and keys go from global memory
// straight to registers, so waves need no barrier while they score.
#include "params/select/indexer_scores.h"

#include "device/entry.h"
#include "kernels/select/products.h"
#include "kernels/select/runs.h"

namespace hipkv {

constexpr int WAVES = HK_SCORES_BATCH / WAVE_SIZE, WAVE_KEYS = LANE_KEYS * TILE;
static_assert(WAVES * WAVE_KEYS == HK_SCORES_STEP);

// Those of a unit's heads whose sums a lane gets.
using lane_weights = packet<float, UNIT_TILES * TILE_SUMS>;
using key_sums = packet<float, LANE_KEYS>;

template <typename Products>
struct scores_memory {
    alignas(128) char heads[Products::UNITS * Products::UNIT_BYTES];
    lane_weights weights[Products::UNITS][matrix::PARTS];
    batch_plan plan;
};

// Of the keys that a lane helps to multiply, it finds and scales one. It stores that key's score
// for one row of two.
HK_DEVICE int own_key() {
    return matrix::operand_part() % LANE_KEYS;
}

HK_DEVICE int own_row() {
    return matrix::operand_part() / LANE_KEYS;
}

// What the lane that owns this one of a lane's keys has.
template <typename Value>
HK_DEVICE Value of_key(int key, Value own) {
    if constexpr (LANE_KEYS == 1)
        return own;
    else if constexpr (SWAPS_LANES)
        return move_each_word(own, [=](uint32_t word) {
            return wave_swap_bits(word, word, matrix::PART_DISTANCE).at[key];
        });
    else
        return wave_shuffle(own, lane_index() + (key - own_key()) * matrix::PART_DISTANCE);
}

// Two lanes each have part of two sums. Each gets the whole of the one that it keeps.
HK_DEVICE float trade_sums(float first, float second, bool keeps_second, int parts_apart) {
    if constexpr (SWAPS_LANES) {
        const bytes8 both = wave_swap_bits(bits_as<uint32_t>(first), bits_as<uint32_t>(second),
                                           parts_apart * matrix::PART_DISTANCE);
        return bits_as<float>(both.at[0]) + bits_as<float>(both.at[1]);
    }
    const int other = lane_index() ^ parts_apart * matrix::PART_DISTANCE;
    return (keeps_second ? second : first) + wave_shuffle(keeps_second ? first : second, other);
}

HK_DEVICE float own_sum(const key_sums (&rows)[2]) {
    const auto of_own_key = [](const key_sums &sums) {
        return LANE_KEYS == 1 ? sums.at[0]
                              : trade_sums(sums.at[0], sums.at[LANE_KEYS - 1], own_key(), 1);
    };
    const float first = of_own_key(rows[0]), second = of_own_key(rows[1]);
    return trade_sums(first, second, own_row(), LANE_KEYS);
}

HK_DEVICE void store_score(hipkv_dtype dtype, char *to, float score) {
    if (dtype == HIPKV_FP32)
        store(to, score);
    else
        store(to, (uint16_t)pack_16bit(dtype, score, 0));
}

template <typename Products, bool IS_USUAL>
struct run_scorer {
    using tile = typename Products::tile;
    // AMD waits for loads by their count. If a branch may skip a load or its use, the compiler
    // loses count, and waits for all of them in the middle of the prefetch.
    static constexpr bool ALWAYS_LOADS = Products::NEEDS_ALIGNED_KEYS && !(TARGET & HK_NVIDIA);

    const hk_scores_params &p;
    scores_memory<Products> &memory;
    const run part;
    const int32_t first_row; // of the run, in the call

    // What is on its way from memory: nothing touches it before the next step.
    struct {
        pending_index page;
        int32_t place_in_page;
        row_share keys[LANE_KEYS];
        uint32_t scale;
        bool is_missing;
    } ahead;

    HK_DEVICE int units() const { return part.rows << log2_units_a_row(p); }
    HK_DEVICE int chunks() const {
        return (IS_USUAL ? HIPKV_INDEXER_DIM : p.visible.keys.width) / KEY_CHUNK;
    }
    HK_DEVICE tile *tiles() const { return reinterpret_cast<tile *>(memory.heads); }

    HK_DEVICE void stage_queries() const {
        const int log2_units = log2_units_a_row(p);
        for (int t = wave_index(); t < units() * UNIT_TILES; t += WAVES) {
            const int unit = t / UNIT_TILES, row = first_row + (unit >> log2_units);
            const int first_head = (t & ((UNIT_TILES << log2_units) - 1)) * TILE;
            packet<float, TILE_SUMS> weights = {};
            UNROLL
            for (int i = 0; i < TILE_SUMS; i++)
                if (first_head + head_of(i) < p.heads)
                    weights.at[i] =
                        load<float>(element_at(p.weights, row, first_head + head_of(i)));
            row_share share = {};
            if (first_head + matrix::operand_row() < p.heads)
                share = load_share(element_at(p.query, row, first_head + matrix::operand_row()),
                                   chunks(), KEY_CHUNK * p.query.strides[2], p.query.strides[2],
                                   p.query.is_packed);
            if constexpr (!IS_USUAL)
                clear_repeats(share, chunks());

            const auto operands = Products::prepare(p.query.dtype, share);
            UNROLL
            for (int i = 0; i < Products::OPERANDS; i++)
                if (lane_index() < SHARING_LANES)
                    tiles()[t].at[i].at[lane_index()] = operands.at[i];
            UNROLL
            for (int i = 0; i < TILE_SUMS; i++)
                if (matrix::operand_row() == 0)
                    memory.weights[unit][matrix::operand_part()]
                        .at[t % UNIT_TILES * TILE_SUMS + i] = weights.at[i];
        }
        Products::publish();
    }

    HK_DEVICE void fetch_page(const hk_view &pages, int32_t column) {
        ahead.page = fetch_index(p.visible.is_paged && column < part.keys.end, -1, pages, 0,
                                 hk_divide(column, p.visible.table.page_size).quotient);
        if constexpr (ALWAYS_LOADS)
            ahead.place_in_page = hk_divide(column, p.visible.table.page_size).remainder;
    }

    HK_DEVICE void report_page(int32_t column) const {
        NO_UNROLL
        for (int row = 0; row < part.rows; row++) {
            const column_range range = memory.plan.ranges[part.first + row];
            if (column < range.end)
                report_fault(p.rows, HIPKV_FAULT_PAGE, first_row + row, column);
        }
    }

    // From the page that was fetched for this column; or -1.
    HK_DEVICE int32_t slot_of(int32_t column) const {
        const hk_table_view &table = p.visible.table;
        if (column >= part.keys.end)
            return -1;
        if (!p.visible.is_paged)
            return column;
        const int64_t page = read_index(table.pages, ahead.page);
        if ((uint64_t)page < (uint32_t)table.num_pages)
            return (int32_t)page * table.slots_per_page +
                   hk_divide(column, table.page_size).remainder;
        if (page >= 0)
            report_page(column);
        return -1;
    }

    // The same, with no way around reading the page.
    HK_DEVICE int32_t slot_without_branches(int32_t column) const {
        const hk_table_view &table = p.visible.table;
        const int64_t page = read_index(table.pages, ahead.page);
        const bool has_page = (uint64_t)page < (uint32_t)table.num_pages;
        if (!has_page && page >= 0)
            report_page(column);
        const uint32_t paged =
            (uint32_t)page * (uint32_t)table.slots_per_page + (uint32_t)ahead.place_in_page;
        const bool is_ragged = !p.visible.is_paged && column < part.keys.end;
        return either(has_page, (int32_t)paged, either(is_ragged, column, -1));
    }

    // Slot 0 stands in for a key that is missing. Offsets take slow multiplications, so each lane
    // works out only that of its own key.
    HK_DEVICE void fetch_keys_always(int32_t column) {
        hk_key_view keys = p.visible.keys;
        // They are equal already. Told so, the compiler divides the slot only once.
        keys.scale_rows.page_multiplier = keys.rows.page_multiplier;
        keys.scale_rows.page_shift = keys.rows.page_shift;
        const int32_t found = slot_without_branches(column), slot = greater(found, 0);
        const int64_t offset = key_at(keys, slot) - keys.data;
        ahead.is_missing = found < 0;
        ahead.scale = load<uint32_t>(key_scale_at(keys, slot));
        for_each<LANE_KEYS>([&](int i) {
            ahead.keys[i] = load_share(keys.data + of_key(i, offset), chunks(),
                                       key_chunk_stride(keys), 1, true);
        });
    }

    // Where there is no key, the old codes stay, and the scale is NaN.
    HK_DEVICE void fetch_keys(int32_t column) {
        if constexpr (ALWAYS_LOADS)
            return fetch_keys_always(column);
        const hk_key_view &keys = p.visible.keys;
        const bool is_aligned = Products::NEEDS_ALIGNED_KEYS || keys.is_aligned;
        const int32_t own_slot = slot_of(column);
        ahead.scale = bits_as<uint32_t>(__builtin_nanf(""));
        if (own_slot >= 0)
            ahead.scale = load_anywhere<uint32_t>(key_scale_at(keys, own_slot), is_aligned);
        UNROLL
        for (int i = 0; i < LANE_KEYS; i++) {
            const int32_t slot = of_key(i, own_slot);
            if (slot >= 0)
                ahead.keys[i] = load_share(key_at(keys, slot), chunks(), key_chunk_stride(keys),
                                           keys.element_stride, is_aligned);
        }
    }

    HK_DEVICE typename Products::keys take_keys() const {
        typename Products::keys keys;
        UNROLL
        for (int i = 0; i < LANE_KEYS; i++) {
            const auto operands = Products::prepare(p.visible.keys.dtype, ahead.keys[i]);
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
        const int32_t row = first_row - p.first_row + own_row();
        if constexpr (TARGET & HK_NVIDIA)
            return element_at(p.scores, row, column);
        return element_at(p.scores, row, own) + (column - own) * p.scores.strides[1];
    }

    // Two rows at a time, since exchanges between lanes are slow while products are being made.
    template <int PANEL_ROWS>
    HK_DEVICE void score_keys(const typename Products::keys &keys, float scale, int32_t column,
                              int own) const {
        constexpr int PANEL = Products::PANEL_UNITS;
        const int row_units = PANEL == 1 ? 1 << log2_units_a_row(p) : PANEL / PANEL_ROWS;
        char *to = score_at(column, own);
        const int stored_rows = column < part.keys.end ? part.rows - own_row() : 0;
        NO_UNROLL
        for (int row = 0; row < part.rows; row += 2, to += 2 * p.scores.strides[0]) {
            const column_range range = row < stored_rows
                                           ? memory.plan.ranges[part.first + row + own_row()]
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
            const float score = own_sum(sums) * scale;
            if (column >= range.start && column < range.end)
                store_score(IS_USUAL ? HIPKV_FP32 : p.scores.dtype, to, score);
        }
    }

    HK_DEVICE void score() {
        hk_view pages = p.visible.table.pages;
        pages.data = element_at(pages, memory.plan.requests[part.first]);
        const int own = wave_index() * WAVE_KEYS + own_key() * TILE + matrix::operand_row();
        fetch_page(pages, part.keys.start + own);
        stage_queries();
        fetch_keys(part.keys.start + own);
        fetch_page(pages, part.keys.start + own + HK_SCORES_STEP);
        block_barrier();
        NO_UNROLL
        for (int32_t first = part.keys.start; first < part.keys.end; first += HK_SCORES_STEP) {
            const typename Products::keys keys = take_keys();
            const float scale =
                either(ahead.is_missing, __builtin_nanf(""), bits_as<float>(ahead.scale));
            fetch_keys(first + own + HK_SCORES_STEP);
            fetch_page(pages, first + own + 2 * HK_SCORES_STEP);
            if (Products::PANEL_UNITS == 1 || log2_units_a_row(p))
                score_keys<1>(keys, scale, first + own, own);
            else
                score_keys<Products::PANEL_UNITS>(keys, scale, first + own, own);
        }
    }
};

template <typename Products, bool IS_USUAL>
__global__ void HK_STRICT_LAUNCH_BOUNDS(HK_SCORES_BATCH,
                                        (TARGET & Products::TWO_BLOCK_TARGETS ? 2 : 1))
    indexer_scores(HK_KERNEL_ARGUMENT hk_scores_params p, int64_t first_block) {
    if constexpr (Products::IS_AVAILABLE) {
        auto &memory = shared_memory<scores_memory<Products>>();
        const auto [batch, share] = hk_divide((int32_t)begin_block(p, first_block), p.blocks);
        const int32_t first_row = p.first_row + batch * HK_SCORES_BATCH;
        const int runs = wave_uniform(plan_batch(p, memory.plan, first_row, share));
        NO_UNROLL
        for (int i = 0; i < runs; i++) {
            block_barrier();
            const run part = as_uniform(memory.plan.runs[i]);
            run_scorer<Products, IS_USUAL>{p, memory, part, first_row + part.first, {}}.score();
        }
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
#define SCORES_VARIANT(name, products)                                                             \
    {{SCORES_KERNEL(name, products, true), SCORES_KERNEL(name "_general", products, false)},       \
     hipkv::products::UNITS,                                                                       \
     hipkv::products::TWO_BLOCK_TARGETS}

hk_scores_variant hk_scores_fp16 = SCORES_VARIANT("indexer_scores_fp16", wave_products<false>);
hk_scores_variant hk_scores_fp8 = SCORES_VARIANT("indexer_scores_fp8", wave_products<true>);
hk_scores_variant hk_scores_fp8_short = SCORES_VARIANT("indexer_scores_fp8_short", short_products);
hk_scores_variant hk_scores_hopper = SCORES_VARIANT("indexer_scores_hopper", hopper_products);
hk_kernel hk_scores_fill_kernel =
    HK_KERNEL("indexer_scores_fill", HK_SCORES_BATCH, 0, hipkv::indexer_scores_fill);
