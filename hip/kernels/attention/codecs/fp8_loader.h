// The loader of the codecs that decode. A row is fp8 codes, whose last slab, its tail, may be bf16.
//
// The row's eight threads each load one slab's scale, and Codec::multipliers turns it into the word
// that Codec::decode and Codec::decode_tail take. The threads trade those words as they decode.
#ifndef HK_KERNELS_ATTENTION_CODECS_FP8_LOADER_H
#define HK_KERNELS_ATTENTION_CODECS_FP8_LOADER_H

#include "kernels/attention/codecs/codec.h"

namespace hipkv {

// A thread's piece of the tail. Codes take only the first half.
using tail_piece = packet<bytes8, 2>;

HK_DEVICE bool are_zeros(const bytes8 &codes) {
    return ((codes.at[0] | codes.at[1]) & 0x7F7F7F7F) == 0;
}

template <typename Filler, typename Codec>
struct fp8_loader {
    static constexpr int PASSES = Filler::PASSES, STEPS = Filler::STEPS, LAST = STEPS - 1;

    struct in_flight {
        bytes8 pieces[PASSES][STEPS];
        tail_piece tail[PASSES];
        uint32_t scale_word[PASSES];
        packet<uint32_t, PASSES> multipliers;
    };

    const hk_cache_view &format; // what all of the call's caches have in common
    // Where this thread's pieces lie in a row, if not at a constant distance from its first.
    const int last_column = Filler::last_column();
    const unsigned last_offset = is_16bit(LAST) ? 0 : last_column;
    // The codec without factors reads one layout. Its offsets take no register, since a spilled one
    // would be reloaded only after the rows' loads.
    static constexpr bool HAS_ONE_LAYOUT = !Codec::HAS_FACTORS;
    const unsigned tail_offset =
        HAS_ONE_LAYOUT
            ? Codec::WIDTH - SLAB_WIDTH + 16 * Filler::piece()
            : keep(has_16bit_tail() ? format.offset_16bit + 16 * Filler::piece()
                                    : Codec::WIDTH - SLAB_WIDTH + Filler::piece() * PIECE_WIDTH);
    const unsigned scale_offset =
        HAS_ONE_LAYOUT ? Filler::piece() & ~3 : keep(scale_word_offset(format, own_group()));

    HK_DEVICE explicit fp8_loader(const hk_cache_view &cache) : format(cache) {}

    template <typename Rows>
    HK_DEVICE void fetch(const Rows &rows, in_flight &held) const {
        const int first = Filler::column(0);
        const char *bytes[PASSES] = {};
        // Decoding begins with these.
        for_each<PASSES>([&](int pass) {
            bytes[pass] = rows.bytes(pass);
            for_each<2>([&](int half) {
                held.tail[pass].at[half] = load_global<bytes8>(bytes[pass] + tail_offset_of(half));
            });
            held.scale_word[pass] = load_global<uint32_t>(rows.scales(pass) + scale_offset);
        });
        for_each<PASSES, STEPS>([&](int pass, int step) {
            if (!is_in_tail(step))
                held.pieces[pass][step] = load_global<bytes8>(
                    step == LAST ? bytes[pass] + last_offset
                                 : bytes[pass] + first + step * Filler::SLABS_AT_ONCE * SLAB_WIDTH);
        });
    }

    template <typename Rows, typename Stage>
    HK_DEVICE void decode(const hk_cache_view &cache, const Rows &rows, in_flight &held,
                          const Stage &to) const {
        held.multipliers = Codec::template multipliers<Filler, PASSES>(cache, held.scale_word,
                                                                       held.tail, to.scales, 0);
        const bool may_be_zero = Codec::HAS_FACTORS && starts_with_zeros(rows, held);
        with_fp8_dtype(cache.code_dtype, [&](auto dtype) { decode_as(dtype, held, to.k); });
        if constexpr (Codec::HAS_FACTORS)
            if (__builtin_expect(may_be_zero, 0)) {
                NO_UNROLL
                for (int pass = 0; pass < PASSES; pass++)
                    Codec::discount_zero_row(format, rows.bytes(pass), to.scales,
                                             Filler::row(pass));
            }
    }

    template <typename Stage>
    HK_DEVICE void load_unaligned(const hk_cache_view &cache, int32_t slot, const char *row,
                                  int pass, const Stage &to, step_range steps) const {
        tail_piece tail;
        for_each<2>([&](int half) {
            tail.at[half] = load_anywhere<bytes8>(row + tail_offset_of(half), false);
        });
        const uint32_t word = slot < 0 ? 0 : load_scale_word(cache, slot, own_group());
        const uint32_t multiplier =
            Codec::template multipliers<Filler, 1>(cache, &word, &tail, to.scales, pass).at[0];
        if constexpr (Codec::HAS_FACTORS)
            Codec::discount_zero_row(cache, row, to.scales, Filler::row(pass));
        Filler::loop_over_steps(steps, [&](int step) {
            store(Filler::target(to.k, pass, step),
                  is_16bit(step)
                      ? Codec::decode_tail(tail, multiplier)
                      : Codec::decode(cache.code_dtype,
                                      load_anywhere<bytes8>(row + Filler::column(step), false),
                                      of_slab(multiplier, step)));
        });
    }

  private:
    HK_DEVICE int own_group() const { return scale_group_of(format, Filler::piece() * SLAB_WIDTH); }

    HK_DEVICE bool has_16bit_tail() const {
        return HAS_ONE_LAYOUT || format.code_width < Codec::WIDTH;
    }

    HK_DEVICE unsigned tail_offset_of(int half) const {
        return tail_offset + (half && has_16bit_tail() ? 8 : 0);
    }

    // Every thread loads the tail, for the row's factor. Mostly that is its last step too.
    static HK_DEVICE bool is_in_tail(int step) {
        return step == LAST && Filler::SLABS_AT_ONCE == 1;
    }

    HK_DEVICE bool is_16bit(int step) const {
        return step == LAST && has_16bit_tail() &&
               (is_in_tail(step) || last_column >= Codec::WIDTH - SLAB_WIDTH);
    }

    static HK_DEVICE uint32_t of_slab(uint32_t multiplier, int step) {
        return wave_shuffle<SLAB_PIECES>(multiplier, Filler::slab(step) % SLAB_PIECES);
    }

    template <typename Tile>
    HK_DEVICE void decode_as(hipkv_dtype fp8_dtype, const in_flight &held, Tile &to) const {
        uint32_t multipliers[PASSES];
        for_each<STEPS>([&](int step) {
            for_each<PASSES>(
                [&](int pass) { multipliers[pass] = of_slab(held.multipliers.at[pass], step); });
            if (!Filler::has(step))
                return;
            if (is_16bit(step))
                return for_each<PASSES>([&](int pass) {
                    store(Filler::target(to, pass, step),
                          Codec::decode_tail(held.tail[pass], held.multipliers.at[pass]));
                });
            for_each<PASSES>([&](int pass) {
                const bytes8 &codes =
                    is_in_tail(step) ? held.tail[pass].at[0] : held.pieces[pass][step];
                store(Filler::target(to, pass, step),
                      Codec::decode(fp8_dtype, codes, multipliers[pass]));
            });
        });
    }

    // Rows of zeros are rare, so the thread that found a row looks at one piece of it. Only if that
    // is zero are the wave's rows read again.
    template <typename Rows>
    HK_DEVICE bool starts_with_zeros(const Rows &rows, const in_flight &held) const {
        bool is_zero = false;
        for_each<PASSES>([&](int pass) {
            const bool is_mine = rows.has_found_key(pass);
            is_zero |= are_zeros(held.pieces[pass][0]) && is_mine;
        });
        return wave_any(is_zero);
    }
};

} // namespace hipkv

#endif
