// Gathering a span's keys from the cache into shared memory, in the type of the products.
//
// Tiles are counted from the span's first, and go through start and finish in order, with other
// work between. Rows that are padding become zeros, since a weight of 0 would not cancel a NaN.
#ifndef HK_KERNELS_ATTENTION_GATHER_H
#define HK_KERNELS_ATTENTION_GATHER_H

#include "kernels/attention/codecs/fp8_scaled.h"
#include "kernels/attention/sources/listed.h"

namespace hipkv {

// Some of a filler's steps, for a tile that is gathered in parts.
struct step_range {
    int first = 0, end = INT32_MAX;
    HK_DEVICE bool has(int step) const { return step >= first && step < end; }
};

template <int THREADS, int KEYS, int WIDTH, hk_codec CODEC>
struct key_gather {
    static constexpr bool IS_FP8 = CODEC != HK_WIDE_ROWS, IS_SCALED = CODEC == HK_SCALED_FP8;
    using filler = tile_filler<THREADS, KEYS, WIDTH>;
    using key_tile = tile<KEYS, WIDTH>;
    using scales = tile_scales<KEYS, WIDTH, IS_SCALED>;
    static constexpr int PASSES = filler::PASSES, STEPS = filler::STEPS;
    // Otherwise rows wait in registers between start and finish.
    static constexpr bool IS_ASYNC = HAS_ASYNC_COPY && !IS_FP8;
    // Finding a row is a long chain of instructions. So the eight threads that move the same rows
    // each find a different one, which serves so many tiles.
    static constexpr int BATCH = SLAB_PIECES / PASSES;

    using stored_piece = packet<uint32_t, IS_FP8 ? 2 : 4>;
    struct in_flight {
        stored_piece pieces[PASSES][STEPS];
        packet<bytes8, 2>
            wide[PASSES]; // a piece of an fp8 row's last slab; codes take the first half
        // The row's eight threads each have one slab's scale, and share them when they decode.
        uint32_t scale_word[PASSES];
        packet<uint32_t, PASSES> multipliers;
    };

    const hk_attention_params &p;
    const hk_cache_view &format = p.lists[0].cache; // for what both lists have in common
    key_locator<KEYS> locator;
    raw_slot next_slot = locator.read(locator.source(own_tile()), own_tile(), own_row());
    key_location own = {};
    // Where this thread's pieces lie in a row, if not at a constant distance from its first.
    const int last_column =
        lesser(filler::column(STEPS - 1), WIDTH - SLAB_WIDTH + filler::piece() * PIECE_WIDTH);
    const unsigned last_offset = !IS_FP8 ? 2 * last_column : is_wide(STEPS - 1) ? 0 : last_column;
    const unsigned wide_offset = IS_FP8 ? keep(wide_offset_in(format)) : 0;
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
                copy_slowly(index, to, steps);
        }
    }

    // Without IS_ASYNC, this writes the tile. The caller passes is_direct(), perhaps as a constant.
    HK_DEVICE void finish(bool has_whole_pieces, unsigned index, in_flight &held, key_tile &to,
                          uint8_t *is_key, scales &to_scales, step_range steps = {}) {
        mark_key(index, is_key, steps);
        const hk_cache_view &cache = locator.source(index).list.cache;
        if constexpr (IS_FP8) {
            if (!has_whole_pieces)
                return decode_slowly(index, to, to_scales, steps);
            if (steps.has(0))
                held.multipliers =
                    multipliers_of<PASSES>(cache, held.scale_word, held.wide, to_scales, 0);
            with_fp8_dtype(cache.fp8_dtype,
                           [&](auto dtype) { decode_rows(dtype, held, to, steps); });
            if constexpr (IS_SCALED)
                if (steps.has(0))
                    discount_zero_rows(index, held, to_scales);
        } else {
            for_each<PASSES>([&](int pass) {
                for_each_step(steps, [&](int step) {
                    store(filler::target(to, pass, step), held.pieces[pass][step]);
                });
            });
        }
    }

  private:
    static_assert(2 * WIDTH <= ZERO_BYTES && (IS_FP8 || IS_ASYNC || !LOADS_NEED_ALIGNMENT));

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

    // The next two are for rows that the target cannot load in whole pieces.
    HK_DEVICE int32_t slot_of(unsigned index, int pass) {
        const tile_source from = locator.source(index);
        return locator.check(from, filler::row(pass), locator.read(from, index, filler::row(pass)));
    }

    HK_DEVICE void copy_slowly(unsigned index, key_tile &to, step_range steps) {
        NO_UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const int32_t slot = slot_of(index, pass);
            const char *row =
                slot < 0 ? zero_bytes() : row_at(locator.source(index).list.cache, slot);
            NO_UNROLL
            for (int step = steps.first; step < lesser(STEPS, steps.end) && filler::has(step);
                 step++)
                store(filler::target(to, pass, step),
                      load_anywhere<bytes16>(row + 2 * filler::column(step), false));
        }
    }

    HK_DEVICE void decode_slowly(unsigned index, key_tile &to, scales &to_scales,
                                 step_range steps) {
        const hk_cache_view &cache = locator.source(index).list.cache;
        NO_UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const int32_t slot = slot_of(index, pass);
            const char *row = slot < 0 ? zero_bytes() : row_at(cache, slot);
            packet<bytes8, 2> wide;
            for_each<2>([&](int half) {
                wide.at[half] = load_anywhere<bytes8>(row + wide_offset_of(half), false);
            });
            const uint32_t word = slot < 0 ? 0 : load_scale_word(cache, slot, filler::piece());
            const uint32_t multiplier =
                multipliers_of<1>(cache, &word, &wide, to_scales, pass).at[0];
            if constexpr (IS_SCALED)
                discount_zero_row(cache, row, to_scales, filler::row(pass));
            NO_UNROLL
            for (int step = steps.first; step < lesser(STEPS, steps.end) && filler::has(step);
                 step++)
                store(filler::target(to, pass, step),
                      is_wide(step)
                          ? decode_wide_piece(wide, multiplier)
                          : decode(cache.fp8_dtype,
                                   load_anywhere<bytes8>(row + filler::column(step), false),
                                   from_piece(multiplier, filler::slab(step) % SLAB_PIECES)));
        }
    }

    static HK_DEVICE unsigned wide_offset_in(const hk_cache_view &cache) {
        return cache.fp8_width < WIDTH ? cache.offset_16bit + 16 * filler::piece()
                                       : WIDTH - SLAB_WIDTH + filler::piece() * PIECE_WIDTH;
    }

    HK_DEVICE unsigned wide_offset_of(int half) const {
        return wide_offset + (half && format.fp8_width < WIDTH ? 8 : 0);
    }

    // Every thread loads the last slab, for the row's factor. Mostly that is its last step too.
    static HK_DEVICE bool is_in_wide(int step) {
        return IS_FP8 && step == STEPS - 1 && filler::SLABS_AT_ONCE == 1;
    }

    HK_DEVICE bool is_wide(int step) const {
        return step == STEPS - 1 && last_column >= format.fp8_width;
    }

    HK_DEVICE void fetch_rows(unsigned index, in_flight &held, step_range steps) const {
        constexpr int ELEMENT_BYTES = IS_FP8 ? 1 : 2, LAST = STEPS - 1;
        constexpr int STEP_BYTES = filler::SLABS_AT_ONCE * SLAB_WIDTH * ELEMENT_BYTES;
        const int first = ELEMENT_BYTES * filler::column(0);
        const char *rows[PASSES] = {};
        const auto fetch_scale_and_wide = [&](int pass) {
            if (steps.has(LAST))
                for_each<2>([&](int half) {
                    held.wide[pass].at[half] =
                        load_global<bytes8>(rows[pass] + wide_offset_of(half));
                });
            if (steps.has(IS_SCALED ? LAST : 0))
                held.scale_word[pass] =
                    load_global<uint32_t>(of_row(own.scales, index, pass) + scale_offset);
        };
        // split_scales starts with these, so they come first. A first part has no registers for
        // them, and only brings them near.
        if (IS_SCALED)
            for_each<PASSES>([&](int pass) {
                rows[pass] = of_row(own.row, index, pass);
                fetch_scale_and_wide(pass);
                if (!steps.has(LAST))
                    prefetch_line(rows[pass] + wide_offset);
            });
        for_each<PASSES>([&](int pass) {
            if (!IS_SCALED)
                rows[pass] = of_row(own.row, index, pass);
            for_each<STEPS>([&](int step) {
                if (steps.has(step) && !is_in_wide(step))
                    held.pieces[pass][step] = load_global<stored_piece>(
                        step == LAST ? rows[pass] + last_offset
                                     : rows[pass] + first + step * STEP_BYTES);
            });
            if (CODEC == HK_POWER_FP8)
                fetch_scale_and_wide(pass);
        });
    }

    // For so many passes from `pass` on: what decode multiplies this thread's slab by.
    template <int COUNT>
    HK_DEVICE packet<uint32_t, COUNT>
    multipliers_of(const hk_cache_view &cache, const uint32_t *words,
                   const packet<bytes8, 2> *wides, scales &to, int pass) const {
        packet<uint32_t, COUNT> multipliers;
        if constexpr (IS_SCALED)
            multipliers = split_scales<COUNT>(cache, WIDTH, words, wides, to, filler::row(pass),
                                              filler::ROWS_AT_ONCE);
        else
            for_each<COUNT>([&](int i) {
                multipliers.at[i] =
                    bits_as<uint32_t>(decode_scale(format, words[i], filler::piece()));
            });
        return multipliers;
    }

    // Such rows are rare, so each row's owner looks at one piece, and only then are rows read
    // again.
    HK_DEVICE void discount_zero_rows(unsigned index, const in_flight &held, scales &to) const {
        bool may_be_zero = false;
        for_each<PASSES>([&](int pass) {
            may_be_zero |= (filler::piece() == (int)(index % BATCH) * PASSES + pass) &
                           are_zeros(held.pieces[pass][0]);
        });
        if (__builtin_expect(!wave_any(may_be_zero & own.is_key), 1))
            return;
        NO_UNROLL
        for (int pass = 0; pass < PASSES; pass++)
            discount_zero_row(format, of_row(own.row, index, pass), to, filler::row(pass));
    }

    static HK_DEVICE bytes16 decode(hipkv_dtype fp8_dtype, const bytes8 &codes,
                                    uint32_t multiplier) {
        bytes16 pairs;
        if constexpr (IS_SCALED) {
            pairs = bits_as<bytes16>(packet<bytes8, 2>{
                {fp8_as_fp16(fp8_dtype, codes.at[0]), fp8_as_fp16(fp8_dtype, codes.at[1])}});
            for_each<4>([&](int i) {
                pairs.at[i] =
                    multiply_fp16_pairs(pairs.at[i], pick_bytes<0, 1, 0, 1>(multiplier, 0));
            });
        } else {
            // The products are exact, so their high halves are their bf16.
            const auto bits = bits_as<packet<uint32_t, PIECE_WIDTH>>(
                decode_fp8(fp8_dtype, codes, bits_as<float>(multiplier)));
            for_each<4>([&](int i) {
                pairs.at[i] = pick_bytes<2, 3, 6, 7>(bits.at[2 * i], bits.at[2 * i + 1]);
            });
        }
        return pairs;
    }

    static HK_DEVICE bytes16 decode_wide_piece(const packet<bytes8, 2> &wide, uint32_t multiplier) {
        return IS_SCALED ? bf16_as_fp16(bits_as<bytes16>(wide), {(int)(multiplier >> 16)})
                         : bits_as<bytes16>(wide);
    }

    HK_DEVICE void decode_rows(hipkv_dtype fp8_dtype, const in_flight &held, key_tile &to,
                               step_range steps) const {
        uint32_t multipliers[PASSES];
        for_each<STEPS>([&](int step) {
            if (!steps.has(step))
                return;
            for_each<PASSES>([&](int pass) {
                multipliers[pass] =
                    from_piece(held.multipliers.at[pass], filler::slab(step) % SLAB_PIECES);
            });
            if (!filler::has(step))
                return;
            if (is_wide(step))
                return for_each<PASSES>([&](int pass) {
                    store(filler::target(to, pass, step),
                          decode_wide_piece(held.wide[pass], held.multipliers.at[pass]));
                });
            for_each<PASSES>([&](int pass) {
                const bytes8 &codes =
                    is_in_wide(step) ? held.wide[pass].at[0] : held.pieces[pass][step];
                store(filler::target(to, pass, step), decode(fp8_dtype, codes, multipliers[pass]));
            });
        });
    }
};

} // namespace hipkv

#endif
