// Keys and values between tensors and the layouts with an x. In a tensor the columns of a row lie
// side by side, and in these caches the rows of a column do, so a tile turns in shared memory.
#include "device/entry.h"
#include "device/slots.h"
#include "kernels/cache/kv_heads.h"

namespace hipkv {

constexpr int TILE_ROWS = HK_KV_TILE_ROWS, TILE_COLUMNS = HK_KV_TILE_COLUMNS;
// On the tensor's side, so many lanes take the pieces of a row. On the cache's, each thread keeps
// to one row, and shares it with a few others.
constexpr int LOG2_ROW_LANES = 4, LOG2_ROW_THREADS = 3, ROW_THREADS = 1 << LOG2_ROW_THREADS;
constexpr int TILE_THREADS = TILE_ROWS * ROW_THREADS;
constexpr int ROUNDS = (TILE_ROWS << LOG2_ROW_LANES) / TILE_THREADS;
static_assert(PIECE_WIDTH << LOG2_ROW_LANES == TILE_COLUMNS);

// The elements are the cache's. Rows are padded against bank conflicts.
struct kv_tile {
    alignas(16) char keys[TILE_ROWS][2 * TILE_COLUMNS + 16];
    char values[TILE_ROWS][2 * TILE_COLUMNS + 8];
    int32_t slots[TILE_ROWS];
};

struct tile_origin {
    int32_t row, head;
    int column;
    int64_t end_row;
};

HK_DEVICE tile_origin origin_of(const kv_params &p, int64_t block) {
    const hk_division heads = hk_divide((int32_t)block, p.heads);
    const hk_division tiles = hk_divide(heads.quotient, p.tiles_across);
    const int32_t row = tiles.quotient * p.tile_rows;
    return {row, heads.remainder, tiles.remainder * TILE_COLUMNS,
            lesser((int64_t)row + p.tile_rows, p.rows.count)};
}

// Restates as constants what the kernels know of their parameters, so that other code folds away.
HK_DEVICE kv_params specialize_for_tiles(kv_params p) {
    p.log2_lanes = LOG2_ROW_LANES;
    p.halves[HK_KEYS].cache.row_run_gap = p.halves[HK_VALUES].cache.column_run_gap = 0;
    UNROLL
    for (hk_kv_half &half : p.halves)
        assume_16bit(half.tensor, 2);
    return p;
}

// A thread's piece on the tensor's side.
struct tile_piece {
    int row, column; // in the tile
    head_lane lane;
};

HK_DEVICE tile_piece piece_of(const tile_origin &origin, int round) {
    const int index = round * TILE_THREADS + thread_index(), row = index >> LOG2_ROW_LANES;
    const int column = index * PIECE_WIDTH % TILE_COLUMNS;
    return {row, column, {origin.row + row, origin.head, column, TILE_COLUMNS}};
}

template <typename Element>
HK_DEVICE char *in_tile(kv_tile &tile, int half, int row, int column) {
    return (half == HK_KEYS ? tile.keys[row] : tile.values[row]) + column * sizeof(Element);
}

// A row of values starts on 8 bytes, so its pieces move in parts of that size.
template <typename Element>
HK_DEVICE void put_piece(kv_tile &tile, int half, const tile_piece &at, const raw_piece &raw) {
    char *to = in_tile<Element>(tile, half, at.row, at.column);
    for_each<sizeof(Element)>(
        [&](int i) { store(to + i * sizeof(bytes8), bytes8{{raw.at[2 * i], raw.at[2 * i + 1]}}); });
}

template <typename Element>
HK_DEVICE raw_piece take_piece(kv_tile &tile, int half, const tile_piece &at) {
    const char *from = in_tile<Element>(tile, half, at.row, at.column);
    raw_piece raw = {};
    for_each<sizeof(Element)>([&](int i) {
        const auto part = load<bytes8>(from + i * sizeof(bytes8));
        raw.at[2 * i] = part.at[0];
        raw.at[2 * i + 1] = part.at[1];
    });
    return raw;
}

// What a thread moves on the cache's side: every ROW_THREADS-th unit of one row. A unit is a run of
// 16 bytes of a key, or one element of a value.
template <typename Element, int HALF, typename Unit>
struct row_share {
    static constexpr int UNIT_COLUMNS = HALF == HK_KEYS ? 16 / sizeof(Element) : 1;
    static constexpr int STEP = ROW_THREADS * UNIT_COLUMNS, UNITS = TILE_COLUMNS / STEP;

    char *staged, *cached;
    int64_t cached_step;
    int columns_left; // none for padding

    // If the middle of the tile has consecutive slots, neighbouring lanes take the rows that are
    // neighbours in the cache. If not, they take neighbouring columns. Only speed depends on this.
    HK_DEVICE row_share(const kv_params &p, kv_tile &tile, const tile_origin &origin) {
        const int middle = p.tile_rows / 2;
        const hk_kv_view &cache = p.halves[HALF].cache;
        const int32_t middle_slot = greater(tile.slots[middle], 0);
        const bool is_run =
            tile.slots[middle - 1] + 1 == middle_slot || tile.slots[middle + 1] == middle_slot + 1;
        const int log2_rows = !is_run           ? 0
                              : HALF == HK_KEYS ? HK_KV_LOG2_TILE_ROWS
                                                : p.log2_adjacent_rows;
        const int thread = thread_index(), low = thread & ((1 << log2_rows) - 1);
        const int rank = thread >> (log2_rows + LOG2_ROW_THREADS) << log2_rows | low;
        // A run may start anywhere in its page, so the rows rotate until their groups are aligned.
        const int row = (rank + middle - row_in_page(cache, middle_slot)) & (TILE_ROWS - 1);
        const int column = (thread >> log2_rows) % ROW_THREADS * UNIT_COLUMNS;
        const piece_place place =
            place_in_cache(cache, tile.slots[row], origin.head, origin.column + column);
        staged = in_tile<Element>(tile, HALF, row, column);
        cached = place.base + place.offset;
        cached_step = STEP * cache.column_stride + ROW_THREADS * cache.column_run_gap;
        columns_left = place.count;
    }

    HK_DEVICE void write_to_cache() const {
        for_each<UNITS>([&](int i) {
            const auto unit = load<Unit>(staged + i * ROW_THREADS * sizeof(Unit));
            if (i * STEP < columns_left)
                store(cached + i * cached_step, unit);
        });
    }

    HK_DEVICE void read_from_cache(Unit (&held)[UNITS]) const {
        for_each<UNITS>([&](int i) {
            held[i] = i * STEP < columns_left ? load<Unit>(cached + i * cached_step) : Unit{};
        });
    }

    HK_DEVICE void write_to_tile(const Unit (&held)[UNITS]) const {
        for_each<UNITS>([&](int i) { store(staged + i * ROW_THREADS * sizeof(Unit), held[i]); });
    }
};

template <typename Element>
using key_share = row_share<Element, HK_KEYS, bytes16>;
template <typename Element>
using value_share = row_share<Element, HK_VALUES, Element>;

template <typename Element>
HK_DEVICE void set_tile(const kv_params &p, const tile_origin &origin) {
    kv_tile &tile = shared_memory<kv_tile>();
    const int64_t live = lesser(live_rows(p.rows), origin.end_row);
    raw_piece raws[ROUNDS][HK_HALVES];
    for_each<ROUNDS, HK_HALVES>([&](int round, int i) {
        const tile_piece at = piece_of(origin, round);
        raws[round][i] = load_raw<true>(
            place_in_tensor(p.halves[i], at.lane, origin.column + at.column, at.lane.row < live));
    });
    // This load comes second, so that it overlaps with those of the rows.
    if (thread_index() < TILE_ROWS) {
        const int32_t row = origin.row + thread_index();
        tile.slots[thread_index()] = row < live ? listed_slot(p.slots, p.rows, row) : -1;
    }

    constexpr bool MAY_HAVE_SCALES = sizeof(Element) == 1;
    const bool makes_scales = MAY_HAVE_SCALES && p.makes_scales;
    float scales[ROUNDS][HK_HALVES];
    for_each<ROUNDS, HK_HALVES>([&](int round, int i) {
        const hk_kv_half &half = p.halves[i];
        const tile_piece at = piece_of(origin, round);
        float &scale = scales[round][i] = 1;
        if (makes_scales)
            scale = make_head_scale<true, false>(p, half, at.lane, at.lane.row < live);
        else if (MAY_HAVE_SCALES && half.conversion.is_to_scaled)
            scale = load<float>(scale_at(half.cache, 0, origin.head));
        put_piece<Element>(tile, i, at,
                           convert_piece<true>(half.conversion, half.tensor.dtype, half.cache.dtype,
                                               raws[round][i], 1, scale));
    });
    block_barrier();

    key_share<Element>(p, tile, origin).write_to_cache();
    value_share<Element>(p, tile, origin).write_to_cache();
    if (makes_scales)
        for_each<ROUNDS, HK_HALVES>([&](int round, int i) {
            const tile_piece at = piece_of(origin, round);
            if (const int32_t slot = tile.slots[at.row];
                slot >= 0 && origin.column + at.column == 0)
                store(scale_at(p.halves[i].cache, slot, origin.head), scales[round][i]);
        });
}

template <typename Element>
HK_DEVICE void get_tile(const kv_params &p, const tile_origin &origin) {
    kv_tile &tile = shared_memory<kv_tile>();
    if (thread_index() < TILE_ROWS) {
        const int32_t row = origin.row + thread_index();
        tile.slots[thread_index()] = slot_to_read(p.slots, p.sequences, p.rows, row,
                                                  row < lesser(live_rows(p.rows), origin.end_row));
    }
    block_barrier();

    const key_share<Element> keys(p, tile, origin);
    const value_share<Element> values(p, tile, origin);
    bytes16 held_keys[key_share<Element>::UNITS];
    Element held_values[value_share<Element>::UNITS];
    keys.read_from_cache(held_keys);
    values.read_from_cache(held_values);
    float scales[ROUNDS][HK_HALVES];
    for_each<ROUNDS, HK_HALVES>([&](int round, int i) {
        const hk_kv_half &half = p.halves[i];
        const int32_t slot = tile.slots[piece_of(origin, round).row];
        scales[round][i] = sizeof(Element) == 1 && half.conversion.is_from_scaled && slot >= 0
                               ? load<float>(scale_at(half.cache, slot, origin.head))
                               : 1;
    });
    keys.write_to_tile(held_keys);
    values.write_to_tile(held_values);
    block_barrier();

    for_each<ROUNDS, HK_HALVES>([&](int round, int i) {
        const hk_kv_half &half = p.halves[i];
        const tile_piece at = piece_of(origin, round);
        store_raw<true>(
            place_in_tensor(half, at.lane, origin.column + at.column, at.lane.row < origin.end_row),
            convert_piece<true>(half.conversion, half.cache.dtype, half.tensor.dtype,
                                take_piece<Element>(tile, i, at), scales[round][i], 1));
    });
}

template <bool IS_SET>
__global__ void HK_LAUNCH_BOUNDS(TILE_THREADS, 5)
    kv_move_tiles(HK_KERNEL_ARGUMENT kv_params given, int64_t first_block) {
    kv_params p = specialize_for_tiles(given);
    const tile_origin origin = origin_of(p, begin_block(given, first_block));
    const auto move = [&](auto element) {
        if constexpr (IS_SET)
            set_tile<decltype(element)>(p, origin);
        else
            get_tile<decltype(element)>(p, origin);
    };
    UNROLL
    for (hk_kv_half &half : p.halves)
        if (!IS_SET)
            half.conversion.sanitized_infinity = 0;
    const hipkv_dtype dtype = p.halves[HK_VALUES].cache.dtype = p.halves[HK_KEYS].cache.dtype;
    if (is_fp8(dtype))
        move(uint8_t{});
    else
        move(uint16_t{});
}

} // namespace hipkv

hk_kernel hk_kv_set_tiles_kernel = HK_KERNEL("kv_set_tiles", hipkv::TILE_THREADS,
                                             sizeof(hipkv::kv_tile), hipkv::kv_move_tiles<true>);
hk_kernel hk_kv_get_tiles_kernel = HK_KERNEL("kv_get_tiles", hipkv::TILE_THREADS,
                                             sizeof(hipkv::kv_tile), hipkv::kv_move_tiles<false>);
