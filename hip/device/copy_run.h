// Copying a run of bytes whose alignment is known only on the device.
#ifndef HK_DEVICE_COPY_RUN_H
#define HK_DEVICE_COPY_RUN_H

#include "device/copy.h"

namespace hipkv {

// A null source writes zeros.
HK_DEVICE void copy_run(const lane_group &group, char *to, const char *from, int bytes) {
    const uint32_t low_bits = (uint32_t)((uintptr_t)to | (uintptr_t)from) | (uint32_t)bytes;
    if (low_bits % 16 == 0) {
        copy_pieces(
            group, bytes / 16,
            [&](int piece) { return from ? load<bytes16>(from + 16 * piece) : bytes16{}; },
            [&](int piece, const bytes16 &bits) { store(to + 16 * piece, bits); });
    } else if (low_bits % 4 == 0) {
        NO_UNROLL
        for (int at = 4 * group.lane; at < bytes; at += 4 * group.lanes)
            store(to + at, from ? load<uint32_t>(from + at) : 0);
    } else {
        copy_elements(group, bytes, 1, to, 1, from, 1);
    }
}

// copy_elements, but as one run where both sides are dense.
HK_DEVICE void copy_row(const lane_group &group, int count, int element_bytes, char *to,
                        int64_t to_stride, const char *from, int64_t from_stride) {
    if (to_stride == element_bytes && from_stride == element_bytes)
        copy_run(group, to, from, count * element_bytes);
    else
        copy_elements(group, count, element_bytes, to, to_stride, from, from_stride);
}

} // namespace hipkv

#endif
