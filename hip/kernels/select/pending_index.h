// load_index in two halves. Widening an int32 waits for it, so several load_index in a row take a
// trip to memory each; fetched first and read afterwards, they share one.
#ifndef HK_KERNELS_SELECT_PENDING_INDEX_H
#define HK_KERNELS_SELECT_PENDING_INDEX_H

#include "device/indices.h"

namespace hipkv {

struct pending_index {
    int32_t low, high;
};

// Unless it is wanted, nothing is read, and the index is `otherwise`.
HK_DEVICE pending_index fetch_index(bool is_wanted, int32_t otherwise, const hk_view &view,
                                    uint32_t i, uint32_t j = 0) {
    pending_index index = {otherwise, otherwise >> 31};
    if (is_wanted)
        index.low = load<int32_t>(element_at(view, i, j));
    if (is_wanted && view.dtype == HIPKV_INT64)
        index.high = load<int32_t>(element_at(view, i, j) + sizeof(int32_t));
    return index;
}

HK_DEVICE int64_t read_index(const hk_view &view, pending_index index) {
    return view.dtype == HIPKV_INT64 ? bits_as<int64_t>(index) : index.low;
}

} // namespace hipkv

#endif
