// Gathering a tile of keys from the cache into shared memory, in the type of the products.
//
// A tile goes through read_slots, start and finish, with other work between them. Rows that are
// padding become zeros, since a weight of 0 would not cancel a NaN.
#ifndef HK_DEVICE_ATTENTION_GATHER_H
#define HK_DEVICE_ATTENTION_GATHER_H

#include "device/attention/spans.h"
#include "device/attention/tile.h"

namespace hipkv {

template <int THREADS, int KEYS, int WIDTH, hipkv_dtype DTYPE, bool IS_FP8>
struct key_gather {
    using filler = tile_filler<THREADS, KEYS, WIDTH>;
    using key_tile = tile<KEYS, WIDTH>;
    static constexpr int PASSES = filler::PASSES, STEPS = filler::STEPS;
    // Otherwise rows wait in registers between start and finish.
    static constexpr bool IS_ASYNC = HAS_ASYNC_COPY && !IS_FP8;

    // As loaded. Even widening them would wait for the loads.
    struct raw_slots {
        int32_t low[PASSES], high[PASSES];
    };

    // Only the last slab of an fp8 row can be 16-bit, so only the last step has a second half.
    struct in_flight {
        int32_t slots[PASSES];
        packet<uint32_t, IS_FP8 ? 2 : 4> pieces[PASSES][STEPS];
        bytes8 second_half[PASSES];
        uint32_t scale_word[PASSES];
    };

    const hk_attention_params &p;
    const block_work &work;
    uint32_t lowest_fault = UINT32_MAX;

    HK_DEVICE key_gather(const hk_attention_params &params, const block_work &mine)
        : p(params), work(mine) {}

    HK_DEVICE tile_source source(int index) const { return source_of(p, work.keys, index, KEYS); }

    HK_DEVICE void read_slots(int index, raw_slots &raw) const {
        if (index >= work.span.end_tile)
            return;
        const tile_source from = source(index);
        const hk_view &slots = from.list.slots;
        const char *row = element_at(slots, work.span.row, from.range.start);
        UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const uint32_t position =
                lesser<uint32_t>(from.first_position + filler::row(pass), from.range.length - 1);
            const char *at = row + position * slots.strides[1];
            raw.low[pass] = load<int32_t>(at);
            raw.high[pass] = load<int32_t>(at + (slots.dtype == HIPKV_INT64 ? 4 : 0));
        }
    }

    // The slot, or -1 for padding.
    HK_DEVICE int32_t check_slot(const tile_source &from, const raw_slots &raw, int pass) {
        const hk_key_list &list = from.list;
        const uint32_t position = from.first_position + filler::row(pass), low = raw.low[pass];
        const bool is_listed = position < (uint32_t)from.range.length && raw.high[pass] >= 0;
        const bool is_inside = low < (uint32_t)list.cache.num_slots &&
                               (list.slots.dtype != HIPKV_INT64 || raw.high[pass] == 0);
        if (is_listed && !is_inside)
            lowest_fault = lesser(lowest_fault, position);
        return is_listed && is_inside ? (int32_t)low : -1;
    }

    HK_DEVICE void report_faults() const {
        if (lowest_fault != UINT32_MAX)
            report_fault(p.rows, HIPKV_FAULT_SLOT, work.span.row, lowest_fault);
    }

    static HK_DEVICE bool is_direct(const hk_cache_view &cache) {
        return !LOADS_NEED_ALIGNMENT || cache.is_aligned;
    }

    // With IS_ASYNC this writes the tile, and the caller commits and waits for the copies.
    HK_DEVICE void start(int index, const raw_slots &raw, in_flight &held, key_tile &to,
                         uint8_t *is_key) {
        if (index >= work.span.end_tile)
            return;
        const hk_cache_view &cache = source(index).list.cache;
        UNROLL
        for (int pass = 0; pass < PASSES; pass++)
            held.slots[pass] = check_slot(source(index), raw, pass);
        if constexpr (IS_ASYNC) {
            mark_keys(held, is_key);
            if (is_direct(cache))
                copy_rows(cache, held, to);
            else
                convert_rows(cache, held, to);
        } else if (is_direct(cache)) {
            UNROLL
            for (int pass = 0; pass < PASSES; pass++)
                if (held.slots[pass] >= 0)
                    fetch_row(cache, pass, held);
        }
    }

    // Without IS_ASYNC, this writes the tile.
    HK_DEVICE void finish(int index, const in_flight &held, key_tile &to, uint8_t *is_key) const {
        const hk_cache_view &cache = source(index).list.cache;
        mark_keys(held, is_key);
        if (!is_direct(cache))
            return convert_rows(cache, held, to);
        if constexpr (IS_FP8) {
            with_fp8_dtype(cache.fp8_dtype,
                           [&](auto dtype) { decode_rows(cache, dtype, held, to); });
        } else {
            for_each_piece([&](int pass, int step) {
                store(filler::target(to, pass, step), held.pieces[pass][step]);
            });
        }
        // Padding is rare: overwriting what was stored for it is cheaper than a select for all.
        UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            if (held.slots[pass] >= 0)
                continue;
            NO_UNROLL
            for (int step = 0; step < STEPS && filler::has(step); step++)
                store(filler::target(to, pass, step), bytes16{});
        }
    }

  private:
    template <typename Body>
    static HK_DEVICE void for_each_piece(Body body) {
        for_each<PASSES, STEPS>([&](int pass, int step) {
            if (filler::has(step))
                body(pass, step);
        });
    }

    static HK_DEVICE void mark_keys(const in_flight &held, uint8_t *is_key) {
        UNROLL
        for (int pass = 0; pass < PASSES; pass++)
            if (filler::column(0) == 0)
                is_key[filler::row(pass)] = held.slots[pass] >= 0;
    }

    static HK_DEVICE void copy_rows(const hk_cache_view &cache, const in_flight &held,
                                    key_tile &to) {
        for_each_piece([&](int pass, int step) {
            const char *row = row_at(cache, greater(held.slots[pass], 0)) + 2 * filler::column(0);
            copy_async(filler::target(to, pass, step),
                       row + step * filler::SLABS_AT_ONCE * SLAB_ROW_BYTES, held.slots[pass] >= 0);
        });
    }

    // The path for rows that the target cannot load whole.
    static HK_DEVICE void convert_rows(const hk_cache_view &cache, const in_flight &held,
                                       key_tile &to) {
        NO_UNROLL
        for (int i = 0; i < PASSES * STEPS; i++) {
            const int pass = i / STEPS, step = i % STEPS;
            int32_t slot = -1;
            UNROLL
            for (int each = 0; each < PASSES; each++)
                slot = each == pass ? held.slots[each] : slot;
            if (filler::has(step))
                store(filler::target(to, pass, step),
                      slot < 0 ? bytes16{}
                               : encode_wide(DTYPE,
                                             load_cache_piece(cache, slot, filler::column(step))));
        }
    }

    static HK_DEVICE bool is_wide(const hk_cache_view &cache, int step) {
        return step == STEPS - 1 && filler::column(step) >= cache.fp8_width;
    }

    static HK_DEVICE void fetch_row(const hk_cache_view &cache, int pass, in_flight &held) {
        using stored = packet<uint32_t, IS_FP8 ? 2 : 4>;
        constexpr int ELEMENT_BYTES = IS_FP8 ? 1 : 2;
        const char *row = row_at(cache, held.slots[pass]);
        const char *first = row + ELEMENT_BYTES * filler::column(0);
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            const char *from = first + step * filler::SLABS_AT_ONCE * SLAB_WIDTH * ELEMENT_BYTES;
            if (!filler::has(step))
                continue;
            if (IS_FP8 && is_wide(cache, step)) {
                from = row + column_offset(cache, filler::column(step));
                held.second_half[pass] = load_anywhere<bytes8>(from + 8, true);
            }
            held.pieces[pass][step] = load_anywhere<stored>(from, true);
        }
        // The row's eight threads each load one slab's scale, and share them when they decode.
        if (IS_FP8 && cache.scale_kind != HK_SCALE_NONE)
            held.scale_word[pass] = load_anywhere<uint32_t>(
                scale_word_at(cache, held.slots[pass], filler::piece()), true);
    }

    static HK_DEVICE void decode_rows(const hk_cache_view &cache, hipkv_dtype fp8_dtype,
                                      const in_flight &held, key_tile &to) {
        const int first_lane = lane_index() - filler::piece();
        UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const float mine = cache.scale_kind == HK_SCALE_NONE
                                   ? 1
                                   : decode_scale(cache, held.scale_word[pass], filler::piece());
            UNROLL
            for (int step = 0; step < STEPS; step++) {
                const float scale =
                    wave_shuffle(mine, first_lane + filler::slab(step) % SLAB_PIECES);
                const bytes8 &codes = held.pieces[pass][step];
                bytes16 bits = {{codes.at[0], codes.at[1], held.second_half[pass].at[0],
                                 held.second_half[pass].at[1]}};
                if (!is_wide(cache, step))
                    bits = encode_wide(DTYPE, decode_fp8(fp8_dtype, codes, scale));
                else if (DTYPE != HIPKV_BF16)
                    bits = encode_wide(DTYPE, decode_wide(HIPKV_BF16, bits));
                if (filler::has(step))
                    store(filler::target(to, pass, step), bits);
            }
        }
    }
};

} // namespace hipkv

#endif
