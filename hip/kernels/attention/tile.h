// Rows of 16-bit elements in shared memory.
#ifndef HK_KERNELS_ATTENTION_TILE_H
#define HK_KERNELS_ATTENTION_TILE_H

#include "device/formats/row.h"
#include "device/wave.h"

namespace hipkv {

constexpr int SLAB_PIECES = SLAB_WIDTH / PIECE_WIDTH, SLAB_ROW_BYTES = 2 * SLAB_WIDTH;

// Slab by slab, with a row's pieces permuted by row % 8. Reads along rows and along columns are
// then free of bank conflicts, and it is the layout that wgmma calls the 128-byte swizzle.
template <int ROWS, int WIDTH>
struct alignas(1024) tile {
    static constexpr int SLABS = WIDTH / SLAB_WIDTH;
    char slabs[SLABS][ROWS * SLAB_ROW_BYTES];

    // Keep what is constant in `slab` and `first_row`, a multiple of 8: it then costs no register.
    HK_DEVICE char *at(int slab, int first_row, int row, int chunk) {
        const unsigned position = chunk;
        const unsigned offset = position / SLAB_PIECES * sizeof slabs[0] + row * SLAB_ROW_BYTES +
                                (position ^ row) % SLAB_PIECES * 16;
        return slabs[slab] + first_row * SLAB_ROW_BYTES + offset;
    }
};

// Some of a filler's steps, for a tile that is filled in parts.
struct step_range {
    int first = 0, end = INT32_MAX;
    HK_DEVICE bool has(int step) const { return step >= first && step < end; }
};

// How THREADS threads fill a tile: eight neighbours move one row of a slab, a whole cache line. A
// thread has one row in each pass, and one piece of that row in each step. With IS_ANEW its
// addresses take instructions at each use, and no registers in between.
template <int THREADS, int ROWS, int WIDTH, bool IS_ANEW = false>
struct tile_filler {
    static constexpr int SLABS = WIDTH / SLAB_WIDTH;
    static constexpr int TEAMS = THREADS / SLAB_PIECES;
    static constexpr int ROWS_AT_ONCE = TEAMS < ROWS ? TEAMS : ROWS;
    static constexpr int PASSES = ROWS / ROWS_AT_ONCE;
    static constexpr int SLABS_AT_ONCE = TEAMS / ROWS_AT_ONCE;
    static constexpr int STEPS = (SLABS + SLABS_AT_ONCE - 1) / SLABS_AT_ONCE;

    static HK_DEVICE unsigned thread() { return IS_ANEW ? thread_index_anew() : thread_index(); }
    static HK_DEVICE unsigned team() { return thread() % THREADS / SLAB_PIECES; }
    static HK_DEVICE int piece() { return (int)(thread() % SLAB_PIECES); }
    static HK_DEVICE int row(int pass) { return pass * ROWS_AT_ONCE + team() % ROWS_AT_ONCE; }
    static HK_DEVICE int slab(int step) { return step * SLABS_AT_ONCE + team() / ROWS_AT_ONCE; }
    static HK_DEVICE int column(int step) {
        return slab(step) * SLAB_WIDTH + piece() * PIECE_WIDTH;
    }
    static HK_DEVICE bool has(int step) { return SLABS % SLABS_AT_ONCE == 0 || slab(step) < SLABS; }

    // A thread that has no last step gets a column that it may read all the same.
    static HK_DEVICE int last_column() {
        return lesser(column(STEPS - 1), WIDTH - SLAB_WIDTH + piece() * PIECE_WIDTH);
    }

    template <typename Body>
    static HK_DEVICE void for_each_step(step_range steps, Body body) {
        for_each<STEPS>([&](int step) {
            if (steps.has(step) && has(step))
                body(step);
        });
    }

    // The same, not unrolled, for slow paths.
    template <typename Body>
    static HK_DEVICE void loop_over_steps(step_range steps, Body body) {
        NO_UNROLL
        for (int step = steps.first; step < lesser(STEPS, steps.end) && has(step); step++)
            body(step);
    }

    template <typename Tile>
    static HK_DEVICE char *target(Tile &to, int pass, int step) {
        return to.at(slab(step), pass * ROWS_AT_ONCE, row(0), piece());
    }
};

} // namespace hipkv

#endif
