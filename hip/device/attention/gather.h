// Gathering a span's keys from the cache into shared memory, in the type of the products.
//
// Tiles are counted from the span's first, and go through start and finish in order, with other
// work between. Rows that are padding become zeros, since a weight of 0 would not cancel a NaN.
#ifndef HK_DEVICE_ATTENTION_GATHER_H
#define HK_DEVICE_ATTENTION_GATHER_H

#include "device/attention/locate.h"
#include "device/attention/tile.h"

namespace hipkv {

// Some of a filler's steps, for a tile that is gathered in parts.
struct step_range {
    int first = 0, end = INT32_MAX;
    HK_DEVICE bool has(int step) const { return step >= first && step < end; }
};

template <int THREADS, int KEYS, int WIDTH, hipkv_dtype DTYPE, bool IS_FP8>
struct key_gather {
    using filler = tile_filler<THREADS, KEYS, WIDTH>;
    using key_tile = tile<KEYS, WIDTH>;
    static constexpr int PASSES = filler::PASSES, STEPS = filler::STEPS;
    // Otherwise rows wait in registers between start and finish.
    static constexpr bool IS_ASYNC = HAS_ASYNC_COPY && !IS_FP8;
    // Finding a row is a long chain of instructions. So the eight threads that move the same rows
    // each find a different one, which serves so many tiles.
    static constexpr int BATCH = SLAB_PIECES / PASSES;

    // Only the last slab of an fp8 row can be 16-bit, so only the last step has a second half.
    using stored_piece = packet<uint32_t, IS_FP8 ? 2 : 4>;
    struct in_flight {
        stored_piece pieces[PASSES][STEPS];
        bytes8 second_half[PASSES];
        // The row's eight threads each have one slab's scale, and share them when they decode.
        uint32_t scale_word[PASSES];
        float scale[PASSES];
    };

    const hk_attention_params &p;
    const hk_cache_view &format = p.lists[0].cache; // for what both lists have in common
    key_locator<KEYS> locator;
    raw_slot next_slot = locator.read(locator.source(own_tile()), own_tile(), own_row());
    key_location own = {};
    // Where this thread's pieces lie in a row, if not at a constant distance from its first.
    const int last_column =
        lesser(filler::column(STEPS - 1), WIDTH - SLAB_WIDTH + filler::piece() * PIECE_WIDTH);
    const unsigned last_offset =
        IS_FP8 ? keep(column_offset(format, last_column)) : 2 * last_column;
    const unsigned scale_offset = IS_FP8 ? keep(scale_word_offset(format, filler::piece())) : 0;

    HK_DEVICE key_gather(const hk_attention_params &params, const block_work &work)
        : p(params), locator{params, work} {}

    // Call this before begin_block. The address of the zeros is as cold as a parameter.
    static HK_DEVICE void warm() {
        if (!IS_ASYNC)
            settle((uintptr_t)zero_bytes());
    }

    // Whether rows can be loaded in whole pieces.
    HK_DEVICE bool is_direct() const { return !LOADS_NEED_ALIGNMENT || format.is_aligned; }

    // With IS_ASYNC this writes the tile, and the caller commits and waits for the copies. Without,
    // it has no branch among its loads, since each would make the compiler wait for those before.
    HK_DEVICE void start(unsigned index, in_flight &held, key_tile &to, uint8_t *is_key,
                         step_range steps = {}) {
        if (steps.has(0) && index % BATCH == 0) {
            locator.advance(index + own_tile(), own_row(), BATCH, next_slot, own);
            // Padding is read from zeros, so that no load has a condition.
            if (!IS_ASYNC && !(own.is_key && is_direct()))
                own.row = own.scales = zero_bytes();
            if (IS_FP8 && !own.scales)
                own.scales = own.row;
        }
        if constexpr (!IS_ASYNC) {
            fetch_rows(index, held, steps);
        } else if (index < (unsigned)locator.tiles()) {
            mark_key(index, is_key, steps);
            if (is_direct())
                copy_rows(index, to, steps);
            else
                convert_rows(index, to, steps);
        }
    }

    // Without IS_ASYNC, this writes the tile.
    HK_DEVICE void finish(unsigned index, in_flight &held, key_tile &to, uint8_t *is_key,
                          step_range steps = {}) {
        mark_key(index, is_key, steps);
        const hk_cache_view &cache = locator.source(index).list.cache;
        if (IS_FP8 && steps.has(0))
            for_each<PASSES>([&](int pass) {
                const float given = decode_scale(format, held.scale_word[pass], filler::piece());
                held.scale[pass] =
                    cache.scale_kind == HK_SCALE_NONE ? 1 : with_short_payload(given);
            });
        if (!is_direct())
            convert_rows(index, to, steps);
        else if constexpr (IS_FP8)
            with_fp8_dtype(cache.fp8_dtype,
                           [&](auto dtype) { decode_rows(dtype, held, to, steps); });
        else
            for_each<PASSES>([&](int pass) {
                for_each_step(steps, [&](int step) {
                    store(filler::target(to, pass, step), held.pieces[pass][step]);
                });
            });
    }

  private:
    static_assert(2 * WIDTH <= ZERO_BYTES);

    static HK_DEVICE unsigned own_tile() { return (unsigned)filler::piece() / PASSES; }
    static HK_DEVICE unsigned own_row() { return filler::row((unsigned)filler::piece() % PASSES); }

    // What the thread with this piece of the same rows holds.
    template <typename Value>
    static HK_DEVICE Value from_piece(Value mine, int theirs) {
        return wave_shuffle<SLAB_PIECES>(mine, theirs);
    }

    static HK_DEVICE const char *of_row(const char *mine, unsigned index, int pass) {
        return from_piece(mine, (int)(index % BATCH) * PASSES + pass);
    }

    template <typename Body>
    static HK_DEVICE void for_each_step(step_range steps, Body body) {
        for_each<STEPS>([&](int step) {
            if (steps.has(step) && filler::has(step))
                body(step);
        });
    }

    HK_DEVICE void mark_key(unsigned index, uint8_t *is_key, step_range steps) const {
        if (steps.has(0) && filler::slab(0) == 0 && own_tile() == index % BATCH)
            is_key[own_row()] = own.is_key;
    }

    HK_DEVICE void copy_rows(unsigned index, key_tile &to, step_range steps) const {
        const char *rows[PASSES];
        for_each<PASSES>([&](int pass) { rows[pass] = of_row(own.row, index, pass); });
        for_each<PASSES>([&](int pass) {
            for_each_step(steps, [&](int step) {
                copy_async(filler::target(to, pass, step),
                           rows[pass] + 2 * filler::column(0) +
                               step * filler::SLABS_AT_ONCE * SLAB_ROW_BYTES,
                           rows[pass]);
            });
        });
    }

    // The path for rows that the target cannot load in whole pieces.
    HK_DEVICE void convert_rows(unsigned index, key_tile &to, step_range steps) {
        const tile_source from = locator.source(index);
        const hk_cache_view &cache = from.list.cache;
        NO_UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const unsigned row = filler::row(pass);
            const int32_t slot = locator.check(from, row, locator.read(from, index, row));
            NO_UNROLL
            for (int step = steps.first; step < lesser(STEPS, steps.end) && filler::has(step);
                 step++) {
                const int column = filler::column(step);
                bytes16 bits = {};
                if (slot >= 0)
                    bits = IS_FP8 ? encode_wide(DTYPE, load_cache_piece(cache, slot, column))
                                  : load_anywhere<bytes16>(row_at(cache, slot) + 2 * column, false);
                store(filler::target(to, pass, step), bits);
            }
        }
    }

    HK_DEVICE bool is_wide(int step) const {
        return step == STEPS - 1 && last_column >= format.fp8_width;
    }

    HK_DEVICE void fetch_rows(unsigned index, in_flight &held, step_range steps) const {
        constexpr int ELEMENT_BYTES = IS_FP8 ? 1 : 2, LAST = STEPS - 1;
        constexpr int STEP_BYTES = filler::SLABS_AT_ONCE * SLAB_WIDTH * ELEMENT_BYTES;
        const int first = ELEMENT_BYTES * filler::column(0);
        for_each<PASSES>([&](int pass) {
            const char *row = of_row(own.row, index, pass);
            for_each<STEPS>([&](int step) {
                if (steps.has(step))
                    held.pieces[pass][step] = load_global<stored_piece>(
                        step == LAST ? row + last_offset : row + first + step * STEP_BYTES);
            });
            if (IS_FP8 && steps.has(LAST))
                held.second_half[pass] =
                    load_global<bytes8>(row + (last_offset + (is_wide(LAST) ? 8 : 0)));
            if (IS_FP8 && steps.has(0))
                held.scale_word[pass] =
                    load_global<uint32_t>(of_row(own.scales, index, pass) + scale_offset);
        });
    }

    static HK_DEVICE bytes16 as_operands(const piece &values) {
        bytes16 bits;
        for_each<4>([&](int i) {
            bits.at[i] = pack_operands(DTYPE, values.at[2 * i], values.at[2 * i + 1]);
        });
        return bits;
    }

    HK_DEVICE void decode_rows(hipkv_dtype fp8_dtype, const in_flight &held, key_tile &to,
                               step_range steps) const {
        float scales[PASSES];
        for_each<STEPS>([&](int step) {
            if (!steps.has(step))
                return;
            for_each<PASSES>([&](int pass) {
                scales[pass] = from_piece(held.scale[pass], filler::slab(step) % SLAB_PIECES);
            });
            if (!filler::has(step))
                return;
            if (!is_wide(step))
                return for_each<PASSES>([&](int pass) {
                    store(
                        filler::target(to, pass, step),
                        as_operands(decode_fp8(fp8_dtype, held.pieces[pass][step], scales[pass])));
                });
            for_each<PASSES>([&](int pass) {
                const auto bits = bits_as<bytes16>(
                    packet<bytes8, 2>{{held.pieces[pass][step], held.second_half[pass]}});
                store(filler::target(to, pass, step),
                      DTYPE == HIPKV_BF16 ? bits
                                          : encode_wide(DTYPE, decode_wide(HIPKV_BF16, bits)));
            });
        });
    }
};

} // namespace hipkv

#endif
