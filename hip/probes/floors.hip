// Kernels that move an operation's bytes and do nothing else.
#include "probes/floors.h"

#include "device/entry.h"

namespace hipkv {

__global__ void HK_LAUNCH_BOUNDS(HK_FLOOR_THREADS, 1)
    copy_floor(HK_KERNEL_ARGUMENT hk_copy_floor_params p, int64_t first_block) {
    const int64_t first = begin_block(p, first_block) * HK_COPY_FLOOR_PIECES + thread_index();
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

using row_addresses = const char *[HK_GATHER_FLOOR_MOST_ROWS];

__global__ void HK_LAUNCH_BOUNDS(HK_FLOOR_THREADS, 6)
    gather_floor(HK_KERNEL_ARGUMENT hk_gather_floor_params p, int64_t first_block) {
    constexpr int DEPTH = HK_GATHER_FLOOR_DEPTH;
    const int64_t first_row = begin_block(p, first_block) * p.block_rows;
    const int rows =
        (int)lesser<int64_t>(p.block_rows, p.parts[0].count + p.parts[1].count - first_row);
    row_addresses &addresses = shared_memory<row_addresses>();
    if (thread_index() < rows) {
        const int64_t index = first_row + thread_index();
        const bool is_extra = index >= p.parts[0].count;
        const auto &part = p.parts[is_extra];
        const int32_t slot = part.slots[is_extra ? index - p.parts[0].count : index];
        addresses[thread_index()] = part.data + hipkv_row_offset(part.rows, slot);
    }
    block_barrier();

    const int pieces = rows * p.row_pieces.value;
    uint32_t digest = 0;
    NO_UNROLL
    for (int first = thread_index(); first < pieces; first += DEPTH * HK_FLOOR_THREADS) {
        bytes16 held[DEPTH];
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            // Past the end, the last piece is read again: that costs less than a branch.
            const hk_division at =
                hk_divide(lesser(first + i * HK_FLOOR_THREADS, pieces - 1), p.row_pieces);
            held[i] = load<bytes16>(addresses[at.quotient] + int64_t{16} * at.remainder);
        }

        UNROLL
        for (int i = 0; i < DEPTH; i++)
            digest += held[i].at[0] ^ held[i].at[1] ^ held[i].at[2] ^ held[i].at[3];
    }
    if (digest == 0x9E3779B9)
        *p.sink = digest;
}

} // namespace hipkv

hk_kernel hk_copy_floor_kernel = HK_KERNEL("copy_floor", HK_FLOOR_THREADS, 0, hipkv::copy_floor);
hk_kernel hk_gather_floor_kernel =
    HK_KERNEL("gather_floor", HK_FLOOR_THREADS, sizeof(hipkv::row_addresses), hipkv::gather_floor);
