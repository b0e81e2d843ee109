// The loader of the codecs whose tile holds the cache's own bytes.
#ifndef HK_KERNELS_ATTENTION_CODECS_COPY_LOADER_H
#define HK_KERNELS_ATTENTION_CODECS_COPY_LOADER_H

#include "kernels/attention/codecs/codec.h"

namespace hipkv {

// A row's last slab lies GAP bytes further on. If the row ends in the middle of that slab, the slab
// holds its first half twice. A row has SKIPPED bytes that are not copied, in that gap or at its
// end.
template <typename Filler, int ROW_BYTES, int GAP = 0, int SKIPPED = GAP>
struct copy_loader {
    static constexpr int STEP_BYTES = Filler::SLABS_AT_ONCE * SLAB_ROW_BYTES;
    static_assert(GAP == 0 || Filler::SLABS_AT_ONCE == 1);

    struct in_flight {
        bytes16 pieces[Filler::PASSES][Filler::STEPS];
    };

    HK_DEVICE explicit copy_loader(const hk_cache_view &) {}

    template <typename Rows>
    HK_DEVICE void fetch(const Rows &rows, in_flight &held) const {
        for_each<Filler::PASSES>([&](int pass) {
            const char *row = rows.bytes(pass);
            for_each<Filler::STEPS>([&](int step) {
                held.pieces[pass][step] = load_global<bytes16>(piece_of(row, step));
            });
        });
    }

    template <typename Rows, typename Stage>
    HK_DEVICE void decode(const hk_cache_view &, const Rows &, const in_flight &held,
                          const Stage &to) const {
        for_each<Filler::PASSES>([&](int pass) {
            Filler::for_each_step({}, [&](int step) {
                store(Filler::target(to.k, pass, step), held.pieces[pass][step]);
            });
        });
    }

    template <typename Rows, typename Stage>
    HK_DEVICE void copy(const Rows &rows, const Stage &to, step_range steps) const {
        const char *bytes[Filler::PASSES];
        for_each<Filler::PASSES>([&](int pass) { bytes[pass] = rows.bytes(pass); });
        for_each<Filler::PASSES>([&](int pass) {
            Filler::for_each_step(steps, [&](int step) {
                copy_async<(ROW_BYTES + SKIPPED) % SLAB_ROW_BYTES == 0>(
                    Filler::target(to.k, pass, step), piece_of(bytes[pass], step), bytes[pass]);
            });
        });
    }

    template <typename Stage>
    HK_DEVICE void load_unaligned(const hk_cache_view &, int32_t /* slot */, const char *row,
                                  int pass, const Stage &to, step_range steps) const {
        Filler::loop_over_steps(steps, [&](int step) {
            store(Filler::target(to.k, pass, step),
                  load_anywhere<bytes16>(piece_of(row, step), false));
        });
    }

  private:
    static constexpr bool IS_REGULAR =
        ROW_BYTES % SLAB_ROW_BYTES == 0 && Filler::SLABS % Filler::SLABS_AT_ONCE == 0;
    const unsigned last_offset = 2 * Filler::last_column() -
                                 (2 * Filler::last_column() < ROW_BYTES ? 0 : SLAB_ROW_BYTES / 2);

    HK_DEVICE const char *piece_of(const char *row, int step) const {
        const int gap = step == Filler::STEPS - 1 ? GAP : 0;
        return step == Filler::STEPS - 1 && !IS_REGULAR
                   ? row + last_offset + gap
                   : row + 2 * Filler::column(0) + (step * STEP_BYTES + gap);
    }
};

} // namespace hipkv

#endif
