// Pieces of a row, and their loads and stores at any strides.
#ifndef HK_DEVICE_PIECES_H
#define HK_DEVICE_PIECES_H

#include "params/views.h"
#include "target/target.h"

namespace hipkv {

constexpr float FLOAT_INFINITY = __builtin_huge_valf();

// Kernels move rows in pieces of eight elements.
constexpr int PIECE_WIDTH = 8;
using piece = packet<float, PIECE_WIDTH>;

// Eight elements that lie `stride` bytes apart. Unless they are packed, those from `count` on are
// neither read nor written.
template <typename Element>
HK_DEVICE auto load_elements(const char *from, int64_t stride, bool is_packed,
                             int count = PIECE_WIDTH) {
    constexpr int PER_WORD = 4 / sizeof(Element);
    using words = packet<uint32_t, PIECE_WIDTH / PER_WORD>;
    if (is_packed)
        return load<words>(from);
    words bits = {};
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++)
        if (i < count)
            bits.at[i / PER_WORD] |= (uint32_t)load<Element>(from + i * stride)
                                     << i % PER_WORD * (32 / PER_WORD);
    return bits;
}

template <typename Element, typename Words>
HK_DEVICE void store_elements(char *to, int64_t stride, bool is_packed, const Words &bits,
                              int count = PIECE_WIDTH) {
    constexpr int PER_WORD = 4 / sizeof(Element);
    if (is_packed)
        return store(to, bits);
    UNROLL
    for (int i = 0; i < (int)(sizeof(Words) / sizeof(Element)); i++)
        if (i < count)
            store(to + i * stride,
                  (Element)(bits.at[i / PER_WORD] >> i % PER_WORD * (32 / PER_WORD)));
}

} // namespace hipkv

#endif
