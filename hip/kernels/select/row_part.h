// A block's part of a row of scores, and how it is read.
#ifndef HK_KERNELS_SELECT_ROW_PART_H
#define HK_KERNELS_SELECT_ROW_PART_H

#include "device/formats/16bit.h"
#include "kernels/select/ranges.h"
#include "kernels/select/segment.h"

namespace hipkv {

// `select` has checked the row's range already.
HK_DEVICE column_range columns_of(const hk_topk_params &p, int32_t row) {
    if (p.extents)
        return bits_as<column_range>(load<bytes8>(&p.extents[row]));
    return p.has_whole_rows ? column_range{0, p.ranges.columns} : range_of(p.ranges, p.rows, row);
}

// As in hk_topk_params, but a kernel may know more.
struct sharing {
    int log2_most_parts, level;
    bool is_cluster;
};

// See hk_topk_kernels for what is usual.
template <bool IS_USUAL>
struct row_part {
    const hk_topk_params &p;
    int32_t row; // of the call
    int32_t row_in_chunk;
    int32_t start, length; // the row's columns; positions count from its start
    const char *scores;    // at position 0
    int32_t index, parts;  // this block has nothing to do unless the first is the lesser
    int32_t level;
    int32_t first, end; // positions

    // A row of one segment, of SLOTS, has one part.
    template <int SLOTS>
    static HK_DEVICE row_part of(const hk_topk_params &p, const hk_chunk &chunk,
                                 int32_t row_in_chunk, int32_t index, sharing shared) {
        const int32_t row = chunk.first_row + row_in_chunk;
        const column_range range = as_uniform(columns_of(p, row));
        const int32_t columns = range.end - range.start;
        const int needed = 32 - __builtin_clz((columns - 1) | 1) - p.log2_least_part;
        const int log2_given =
            columns <= SLOTS ? 0 : lesser(greater(needed, 0), shared.log2_most_parts);
        const int32_t start = shared.level ? 0 : range.start;
        const int32_t length = shared.level ? p.k << log2_given : columns;
        const int log2_parts = shared.level ? 0 : log2_given;
        const int32_t size = (((length - 1) >> log2_parts) + 32) & -32;
        const int64_t row_bytes = shared.level ? p.given.scores.strides[0] : chunk.row_bytes;
        return {p,
                row,
                row_in_chunk,
                start,
                length,
                element_at(p.given.scores, 0, start) + row_in_chunk * row_bytes,
                index,
                shared.level && log2_given == 0 ? 0 : 1 << log2_parts,
                shared.level,
                index * size,
                lesser((index + 1) * size, length)};
    }

    HK_DEVICE hipkv_dtype dtype() const { return IS_USUAL ? HIPKV_FP32 : p.given.scores.dtype; }
    HK_DEVICE int64_t stride() const {
        return IS_USUAL ? sizeof(float) : p.given.scores.strides[1];
    }
    HK_DEVICE bool has_caller_ids() const { return !IS_USUAL && p.has_caller_ids; }
    HK_DEVICE bool has_ids() const { return level || has_caller_ids(); }
    HK_DEVICE const char *at(int32_t position) const {
        return scores + (uint32_t)position * stride();
    }

    HK_DEVICE uint32_t unused_bits() const {
        return either(dtype() == HIPKV_FP32, 0U, either(dtype() == HIPKV_FP16, 0x1FFFU, 0xFFFFU));
    }

    HK_DEVICE int32_t id_at(int32_t position) const {
        if (!has_ids())
            return position;
        return load<int32_t>(element_at(p.given.ids, row_in_chunk, start + position));
    }

    HK_DEVICE bool is_forced(int32_t position) const {
        return !IS_USUAL && (position < p.first_keys || position >= length - p.latest_keys);
    }

    // Nothing waits for this until it is widened.
    HK_DEVICE uint32_t fetch(int32_t position) const {
        return dtype() == HIPKV_FP32 ? load<uint32_t>(at(position)) : load<uint16_t>(at(position));
    }

    HK_DEVICE uint32_t widen(uint32_t fetched) const {
        const float widened = either(dtype() == HIPKV_FP16, unpack_16bit(HIPKV_FP16, fetched, 0),
                                     unpack_16bit(HIPKV_BF16, fetched, 0));
        return either(dtype() == HIPKV_FP32, fetched, bits_as<uint32_t>(widened));
    }

    HK_DEVICE uint32_t score_bits(int32_t position, uint32_t fetched) const {
        return either(is_forced(position), INFINITY_BITS, widen(fetched));
    }

    // A wave's scores. This thread's are at `position` and every 32nd after it, below `limit`.
    HK_DEVICE void load_scores(segment &to, int32_t position, int32_t limit, bool is_full) const {
        const char *from = at(position);
        const int32_t left = limit - position;
        const auto load_strided = [&](auto element) {
            // The low half of NAN_BITS is NaN in both 16-bit types.
            for_each<THREAD_SCORES>([&](int i) {
                to.words[i] = 32 * i < left ? load<decltype(element)>(from) : NAN_BITS;
                from += 32 * stride();
            });
        };
        const auto widen_all = [&](hipkv_dtype known) {
            for_each<THREAD_SCORES>([&](int i) {
                to.words[i] = bits_as<uint32_t>(unpack_16bit(known, to.words[i], 0));
            });
        };
        if (dtype() != HIPKV_FP32) {
            load_strided(uint16_t{});
            dtype() == HIPKV_BF16 ? widen_all(HIPKV_BF16) : widen_all(HIPKV_FP16);
        } else if (is_full && stride() == sizeof(float)) {
            for_each<THREAD_SCORES>(
                [&](int i) { to.words[i] = load<uint32_t>(from + 32 * sizeof(float) * i); });
        } else {
            load_strided(uint32_t{});
        }
        if (!IS_USUAL && p.first_keys | p.latest_keys)
            for_each<THREAD_SCORES>([&](int i) {
                if (32 * i < left && is_forced(position + 32 * i))
                    to.words[i] = INFINITY_BITS;
            });
        if (has_caller_ids())
            for_each<THREAD_SCORES>([&](int i) {
                if (32 * i < left && id_at(position + 32 * i) < 0)
                    to.words[i] = NAN_BITS;
            });
    }
};

} // namespace hipkv

#endif
