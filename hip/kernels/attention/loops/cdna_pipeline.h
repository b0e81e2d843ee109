// How the CDNA loops order their work. A SIMD runs one wave or two, so little else fills a stall.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_PIPELINE_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_PIPELINE_H

#include "target/target.h"

namespace hipkv {

// Keeps AHEAD of COUNT values on their way. They are taken in order.
template <int COUNT, int AHEAD, typename Read>
struct read_ahead {
    HK_DEVICE explicit read_ahead(Read from) : read(from) {
        for_each<AHEAD>([&](int i) { held[i] = read(i); });
    }

    HK_DEVICE auto operator[](int i) const { return held[i % AHEAD]; }

    HK_DEVICE void replace(int i) {
        if (i + AHEAD < COUNT)
            held[i % AHEAD] = read(i + AHEAD);
    }

  private:
    Read read;
    decltype(read(0)) held[AHEAD];
};

template <int COUNT, int AHEAD, typename Read>
HK_DEVICE auto start_reading(Read read) {
    return read_ahead<COUNT, AHEAD, Read>(read);
}

// Calls attend(tile) until that expects padding, then skip(tile) for as long as that does skip, and
// so on. Around a branch between the two, the compiler would copy all of the accumulators.
template <typename Attend, typename Skip>
HK_DEVICE void for_each_tile(int tiles, Attend attend, Skip skip) {
    int tile = 0;
    NO_UNROLL
    do {
        NO_UNROLL
        for (int end = tiles; tile < end; tile++)
            end = attend(tile) ? 0 : end;
        NO_UNROLL
        while (tile < tiles && skip(tile))
            tile++;
    } while (tile < tiles);
}

// Calls body(step) for those of STEPS steps that fall to one of so many turns.
template <int STEPS, typename Body>
HK_DEVICE void spread(int turn, int turns, Body body) {
    for_each<STEPS>([&](int step) {
        if (step * turns / STEPS == turn)
            body(step);
    });
}

} // namespace hipkv

#endif
