// Kernels that move an operation's bytes and do nothing else.
#include "probes/floors.h"

#include "device/entry.h"

namespace hipkv {

__global__ void HK_LAUNCH_BOUNDS(HK_FLOOR_THREADS, 1)
    copy_floor(HK_KERNEL_ARGUMENT hk_copy_floor_params p, int64_t first_block) {
    const int64_t first = begin_block(first_block) * HK_COPY_FLOOR_PIECES + thread_index();
    bytes16 held[HK_COPY_FLOOR_DEPTH] = {};
    UNROLL
    for (int64_t i = 0; i < HK_COPY_FLOOR_DEPTH; i++)
        if (first + i * HK_FLOOR_THREADS < p.pieces)
            held[i] = load<bytes16>(p.from + 16 * (first + i * HK_FLOOR_THREADS));
    UNROLL
    for (int64_t i = 0; i < HK_COPY_FLOOR_DEPTH; i++)
        if (first + i * HK_FLOOR_THREADS < p.pieces)
            store(p.to + 16 * (first + i * HK_FLOOR_THREADS), held[i]);
}

__global__ void HK_LAUNCH_BOUNDS(HK_FLOOR_THREADS, 1)
    gather_floor(HK_KERNEL_ARGUMENT hk_gather_floor_params p, int64_t first_block) {
    constexpr int LANES = HK_GATHER_FLOOR_LANES, DEPTH = 5;
    int64_t index = begin_block(first_block) * HK_GATHER_FLOOR_ROWS + thread_index() / LANES;
    const bool is_extra = index >= p.parts[0].count;
    const auto &part = p.parts[is_extra];
    index -= is_extra ? p.parts[0].count : 0;
    if (index >= part.count)
        return;
    const char *row = part.data + hipkv_row_offset(part.rows, part.slots[index]);
    uint32_t digest = 0;
    for (int first = thread_index() % LANES; first < p.row_pieces; first += DEPTH * LANES) {
        bytes16 held[DEPTH] = {};
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            if (first + i * LANES < p.row_pieces)
                held[i] = load<bytes16>(row + int64_t{16} * (first + i * LANES));
        UNROLL
        for (int i = 0; i < DEPTH; i++)
            digest ^= held[i].at[0] ^ held[i].at[1] ^ held[i].at[2] ^ held[i].at[3];
    }
    if (digest == 0x9E3779B9)
        *p.sink = digest;
}

} // namespace hipkv

hk_kernel hk_copy_floor_kernel = HK_KERNEL("copy_floor", HK_FLOOR_THREADS, 0, hipkv::copy_floor);
hk_kernel hk_gather_floor_kernel =
    HK_KERNEL("gather_floor", HK_FLOOR_THREADS, 0, hipkv::gather_floor);
