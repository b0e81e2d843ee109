// Moves a token's bytes to where a layout with an x has them, or back, and does nothing else.
#include "probes/scatter_floor.h"

#include "device/entry.h"

namespace hipkv {

template <typename Element>
HK_DEVICE void scatter_token(const hk_scatter_floor_params &p, int64_t token) {
    constexpr int ELEMENTS = HK_SCATTER_HEADS * HK_SCATTER_WIDTH,
                  DEPTH = ELEMENTS / HK_SCATTER_THREADS;
    constexpr int64_t BYTES = ELEMENTS * sizeof(Element);
    const int64_t slot = p.slots[token], row = slot % HK_SCATTER_PAGE, page = (slot - row) * BYTES;
    const int64_t thread = thread_index(), adjacent = row & ((1 << p.log2_adjacent_rows) - 1);
    // Side 0 is the tensor's, and side 1 the cache's.
    const auto key_at = [&](bool side) {
        return side ? p.cached_keys + page + 16 * (thread * HK_SCATTER_PAGE + row)
                    : p.keys + token * BYTES + 16 * thread;
    };
    const auto value_at = [&](bool side, int64_t i) {
        const int64_t index = i * HK_SCATTER_THREADS + thread, column = index % HK_SCATTER_WIDTH;
        const int64_t in_page = (index - column) * HK_SCATTER_PAGE +
                                (row - adjacent) * HK_SCATTER_WIDTH +
                                (column << p.log2_adjacent_rows) + adjacent;
        return side ? p.cached_values + page + in_page * sizeof(Element)
                    : p.values + token * BYTES + index * sizeof(Element);
    };
    const bool has_key = 16 * thread < BYTES;
    const bytes16 key = has_key ? load<bytes16>(key_at(p.is_gather)) : bytes16{};
    Element held[DEPTH];
    for_each<DEPTH>([&](int i) { held[i] = load<Element>(value_at(p.is_gather, i)); });
    if (has_key)
        store(key_at(!p.is_gather), key);
    for_each<DEPTH>([&](int i) { store(value_at(!p.is_gather, i), held[i]); });
}

__global__ void HK_LAUNCH_BOUNDS(HK_SCATTER_THREADS, 1)
    scatter_floor(HK_KERNEL_ARGUMENT hk_scatter_floor_params p, int64_t first_block) {
    const int64_t token = begin_block(p, first_block);
    if (p.element_bytes == 1)
        scatter_token<uint8_t>(p, token);
    else
        scatter_token<uint16_t>(p, token);
}

} // namespace hipkv

hk_kernel hk_scatter_floor_kernel =
    HK_KERNEL("scatter_floor", HK_SCATTER_THREADS, 0, hipkv::scatter_floor);
