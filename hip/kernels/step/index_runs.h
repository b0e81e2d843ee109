// Several indices of one row, with all their loads in flight.
#ifndef HK_KERNELS_STEP_INDEX_RUNS_H
#define HK_KERNELS_STEP_INDEX_RUNS_H

#include "device/indices.h"

namespace hipkv {

// One row of a matrix, as a vector.
HK_DEVICE hk_view row_of(const hk_view &matrix, int64_t row) {
    return {element_at(matrix, row), {matrix.strides[1]}, matrix.dtype, matrix.is_packed};
}

// vector[place_of(i)] for each i, or -1 where that is not in [0, length). A loop of load_index
// would wait for each int32 in turn, to widen it.
template <int COUNT, typename PlaceOf>
HK_DEVICE packet<int64_t, COUNT> load_indices(const hk_view &vector, int32_t length,
                                              PlaceOf place_of) {
    const auto load_as = [&](auto padding) {
        using Index = decltype(padding);
        Index given[COUNT];
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            const uint32_t place = (uint32_t)place_of(i);
            given[i] = place < (uint32_t)length ? load<Index>(element_at(vector, place)) : padding;
        }
        packet<int64_t, COUNT> wide;
        UNROLL
        for (int i = 0; i < COUNT; i++)
            wide.at[i] = given[i];
        return wide;
    };
    return vector.dtype == HIPKV_INT64 ? load_as(int64_t{-1}) : load_as(int32_t{-1});
}

} // namespace hipkv

#endif
