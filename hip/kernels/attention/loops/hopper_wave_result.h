// A few rows of one wave's accumulators on their way out. They pass through shared memory, so that
// neighbouring lanes store neighbouring columns.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_WAVE_RESULT_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_WAVE_RESULT_H

#include "kernels/attention/epilogue.h"

namespace hipkv {

template <int ROWS, int WIDTH>
struct wave_result {
    HK_DEVICE void put(int row, int column, float first, float second) {
        store(&o[row][swizzled(row, column)], packet<float, 2>{{first, second}});
    }

    HK_DEVICE void store_rows(const hk_attention_params &params, hipkv_dtype dtype, bool is_whole,
                              const row_target *targets, int first_column) const {
        constexpr int AT_ONCE = 4;
        wave_barrier();
        with_quad_store(params, dtype, is_whole, [&](auto store_quad) {
            NO_UNROLL
            for (unsigned first = 0; first < ROWS * WIDTH; first += AT_ONCE * STEP) {
                quad held[AT_ONCE];
                row_target to[AT_ONCE];
                for_each<AT_ONCE>([&](int i) {
                    const int row = (int)(first / WIDTH) + row_of(i);
                    held[i] = load<quad>(&o[row][swizzled(row, column_of(i))]);
                    to[i] = targets[row];
                });
                for_each<AT_ONCE>([&](int i) {
                    if (to[i].to)
                        store_quad(to[i], first_column + column_of(i), held[i]);
                });
            }
        });
        wave_barrier();
    }

  private:
    static constexpr unsigned STEP = 4 * WAVE_SIZE;

    float o[ROWS][WIDTH];

    static HK_DEVICE int row_of(int step) { return (step * STEP + 4 * lane_index()) / WIDTH; }
    static HK_DEVICE int column_of(int step) { return (step * STEP + 4 * lane_index()) % WIDTH; }

    // Four rows that are neighbours, or all even or all odd, start in different banks.
    static HK_DEVICE unsigned swizzled(unsigned row, unsigned column) {
        return column ^ (row + row / 4 % 2) % 4 * 8;
    }
};

} // namespace hipkv

#endif
