// Copying a row's bytes, by a group of lanes.
#ifndef HK_DEVICE_COPY_H
#define HK_DEVICE_COPY_H

#include "params/copy.h"
#include "target/target.h"

namespace hipkv {

struct lane_group {
    int64_t row;
    int lane;
    int lanes;
};

HK_DEVICE lane_group lane_group_of(int64_t block, int log2_lanes) {
    const int64_t thread = block * HK_COPY_THREADS + thread_index();
    return {thread >> log2_lanes, thread_index() & ((1 << log2_lanes) - 1), 1 << log2_lanes};
}

// Calls write(i, read(i)) for each 16-byte piece, with several reads in flight.
template <typename Read, typename Write>
HK_DEVICE void copy_pieces(const lane_group &group, int pieces, Read read, Write write) {
    NO_UNROLL
    for (int first = group.lane; first < pieces; first += HK_COPY_DEPTH * group.lanes) {
        bytes16 held[HK_COPY_DEPTH] = {};
        UNROLL
        for (int i = 0; i < HK_COPY_DEPTH; i++)
            if (first + i * group.lanes < pieces)
                held[i] = read(first + i * group.lanes);
        UNROLL
        for (int i = 0; i < HK_COPY_DEPTH; i++)
            if (first + i * group.lanes < pieces)
                write(first + i * group.lanes, held[i]);
    }
}

// The path for any strides. A null source writes zeros.
HK_DEVICE void copy_elements(const lane_group &group, int count, int element_bytes, char *to,
                             int64_t to_stride, const char *from, int64_t from_stride) {
    NO_UNROLL
    for (int i = group.lane; i < count; i += group.lanes) {
        NO_UNROLL
        for (int byte = 0; byte < element_bytes; byte++)
            to[i * to_stride + byte] = from ? from[i * from_stride + byte] : '\0';
    }
}

} // namespace hipkv

#endif
