#include "probes/primitives.h"

#include "device/entry.h"
#include "device/formats/fp8.h"
#include "device/scan.h"
#include "target/matrix.h"
#include "target/wgmma_panel.h"

#define PROBE(name)                                                                                \
    __global__ void HK_LAUNCH_BOUNDS(HK_PROBE_THREADS, 1)                                          \
        name(HK_KERNEL_ARGUMENT hk_probe_params p, int64_t first_block)

namespace hipkv {

template <typename Record>
HK_DEVICE Record &begin_record(const hk_probe_params &p, int64_t first_block) {
    return static_cast<Record *>(
        p.records)[begin_block(p, first_block) * HK_PROBE_THREADS + thread_index()];
}

struct thread_exchange {
    uint32_t values[HK_PROBE_THREADS], sum;
};

template <int LANES = 2>
HK_DEVICE void sum_groups(uint32_t value, uint32_t *sums) {
    *sums = wave_sum<LANES>(value);
    if constexpr (LANES < WAVE_SIZE)
        sum_groups<2 * LANES>(value, sums + 1);
}

PROBE(probe_threads) {
    hk_thread_record &r = begin_record<hk_thread_record>(p, first_block);
    thread_exchange &shared = shared_memory<thread_exchange>();
    r.thread = thread_index();
    r.lane = lane_index();
    r.block = (uint32_t)first_block + block_index_in_launch();
    r.wave_size = WAVE_SIZE;
    r.shuffled = wave_shuffle_bits(r.value, (int)(r.source % WAVE_SIZE));
    r.shuffled_in_group = wave_shuffle_bits<8>(r.value, (int)(r.source % 8));
    r.uniform = wave_uniform(thread_index() / WAVE_SIZE);
    sum_groups(r.value, r.group_sums);
    r.running_sum = wave_running_sum(r.value);
    r.broadcast = wave_broadcast_bits(r.value, wave_index());
    if constexpr (HK_HAS(HK_SWAPS_LANES))
        for_each<2, 2>([&](int far, int i) {
            r.swapped[far][i] = wave_swap_bits(r.value, r.source, 16 << far).at[i];
        });
    r.ballot = wave_ballot(r.value & 1);
    atomic_max(&static_cast<hk_thread_record *>(p.records)->largest,
               uint64_t{r.value} << 32 | r.source);

    if (thread_index() == 0)
        shared.sum = 0;
    shared.values[thread_index()] = r.value;
    wave_barrier();
    r.from_wave = shared.values[thread_index() ^ 17];
    block_barrier();
    r.from_block = shared.values[HK_PROBE_THREADS - 1 - thread_index()];
    add_to_shared(&shared.sum, r.value);
    block_barrier();
    r.block_sum = shared.sum;
}

PROBE(probe_shared) {
    begin_block(p, first_block);
    uint32_t *words = static_cast<uint32_t *>(p.records), *shared = &shared_memory<uint32_t>();
    for (int i = thread_index(); i < p.count; i += HK_PROBE_THREADS)
        shared[i] = words[i];
    block_barrier();
    for (int i = thread_index(); i < p.count; i += HK_PROBE_THREADS)
        words[i] = shared[p.count - 1 - i];
}

PROBE(probe_arithmetic) {
    hk_arithmetic_record &r = begin_record<hk_arithmetic_record>(p, first_block);
    r.max = float_max(r.a, r.b);
    r.min = float_min(r.a, r.b);
    r.fused = fused_multiply_add(r.a, r.b, r.c);
    r.unfused = r.a * r.b + r.c;
    r.quotient = r.a / r.b;
    r.exp2 = fast_exp2(r.c);
    r.log2 = fast_log2(r.b < 0 ? -r.b : r.b);
    r.reciprocal = fast_reciprocal(r.b);
    r.bit_count = count_bits(uint64_t{r.bits[1]} << 32 | r.bits[0]);
    r.lowest_bit = lowest_bit(r.bits[0]);
    r.picked = pick_bytes<6, 1, 4, 3>(r.bits[0], r.bits[1]);
}

// Records are aligned to four bytes only.
template <typename Value>
HK_DEVICE void put(void *to, const Value &value) {
    __builtin_memcpy(to, &value, sizeof value);
}

// Each target converts one e4m3 encoding by itself, or none; the others go through software.
PROBE(probe_conversions) {
    hk_conversion_record &r = begin_record<hk_conversion_record>(p, first_block);
    const piece values = bits_as<piece>(r.values);
    put(r.bf16, encode_16bit(HIPKV_BF16, values));
    put(r.fp16, encode_16bit(HIPKV_FP16, values));
    for (int i = 0; i < PIECE_WIDTH; i += 2) {
        const float low = with_short_payload(values.at[i]),
                    high = with_short_payload(values.at[i + 1]);
        put(&r.quick_bf16[i], pack_bf16_quickly(low, high));
        put(&r.quick_fp16[i], pack_fp16_quickly(low, high));
    }
    r.from_fp16 = fp16_to_float((uint16_t)r.codes);
    for (int i = 0; i < HK_PROBE_FP8_TYPES; i++) {
        put(r.fp8[i], encode_fp8(HIPKV_FP8_E4M3 + i, values));
        put(r.from_fp8[i], decode_fp8_word(HIPKV_FP8_E4M3 + i, r.codes));
    }
}

using copied_pieces = bytes16[HK_PROBE_THREADS];

PROBE(probe_memory) {
    begin_block(p, first_block);
    hk_memory_record &r = *static_cast<hk_memory_record *>(p.records);
    const char *bytes = reinterpret_cast<const char *>(r.bytes);
    const int64_t thread = thread_index();
    prefetch_line(bytes + 16 * thread);
    store(r.loaded[thread], load_anywhere<bytes16>(bytes + thread, thread % 16 == 0));
    store(r.if_wanted[thread],
          load_or_zero(thread % 2 ? nullptr : bytes + 16 * thread, thread % 2 == 0));
    const char *zeros = zero_bytes() + thread / 2 * 16 % ZERO_BYTES;
    store(r.chosen[thread], load_global<bytes16>(thread % 2 ? zeros : bytes + 16 * thread));

    bytes16 &shared = shared_memory<copied_pieces>()[thread];
    shared = {{1, 2, 3, 4}};
    if constexpr (HAS_ASYNC_COPY) {
        copy_async(reinterpret_cast<char *>(&shared), bytes + 16 * thread, thread % 2 == 0);
        commit_async_copies();
        wait_for_async_copies<0>();
    } else {
        shared = thread % 2 ? bytes16{} : load<bytes16>(bytes + 16 * thread);
    }
    store(r.copied[thread], shared);
}

using operand_row = uint8_t[HK_PROBE_ROW_BYTES];
constexpr int STEP_BYTES = 2 * matrix::DEPTH, STEPS = HK_PROBE_ROW_BYTES / STEP_BYTES;

// The chunks of a block of an operand that starts at this byte of these rows.
template <typename Row>
HK_DEVICE auto chunks_from(Row *rows, int byte) {
    return [=](int row, int chunk) {
        return reinterpret_cast<char *>(rows + row) + byte + 16 * chunk;
    };
}

template <typename Operand>
HK_DEVICE Operand assemble(const operand_row *rows, int step) {
    constexpr int WORDS = sizeof(Operand) / 4, SHARE_WORDS = sizeof(matrix::right) / 4;
    constexpr int LANE_ROWS = WORDS / SHARE_WORDS;
    const int share = step * matrix::SHARES + matrix::operand_part() % matrix::SHARES;
    Operand operand;
    for_each<WORDS>([&](int i) {
        operand.at[i] =
            load<uint32_t>(rows[matrix::operand_row() + i % LANE_ROWS * matrix::COLUMNS] +
                           4 * (share * SHARE_WORDS + i / LANE_ROWS));
    });
    return operand;
}

HK_DEVICE void store_tile(hk_matrix_record &r, int way, int row, int column,
                          const matrix::accumulator &total) {
    for_each<matrix::ACCUMULATORS>([&](int i) {
        r.products[way][column + matrix::column_of(i)][row + matrix::row_of(i)] = total.at[i];
    });
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_plain(hk_matrix_operands &in, int row, int column, hk_matrix_record &r) {
    matrix::accumulator loaded = {}, assembled = {}, paired = {};
    for (int step = 0; step < STEPS; step++) {
        matrix::multiply_add<DTYPE>(
            loaded, matrix::load_left(chunks_from(in.left + row, step * STEP_BYTES)),
            matrix::load_right(chunks_from(in.right + column, step * STEP_BYTES)));
        matrix::multiply_add<DTYPE>(assembled, assemble<matrix::left>(in.left + row, step),
                                    assemble<matrix::right>(in.right + column, step));
    }
    for (int step = 0; step < STEPS; step += 2)
        matrix::multiply_add_pair<DTYPE>(paired,
                                         {{assemble<matrix::left>(in.left + row, step),
                                           assemble<matrix::left>(in.left + row, step + 1)}},
                                         {{assemble<matrix::right>(in.right + column, step),
                                           assemble<matrix::right>(in.right + column, step + 1)}});
    store_tile(r, HK_BY_PAIRS, row, column, paired);
    store_tile(r, HK_BY_COORDINATES, row, column, loaded);
    matrix::store_transposed(loaded, HK_PROBE_ROWS, &r.products[HK_BY_STORE][column][row]);
    store_tile(r, HK_BY_REGISTERS, row, column, assembled);
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_transposed(hk_matrix_operands &in, int row, int column,
                                   hk_matrix_record &r) {
    constexpr int TILES = matrix::TRANSPOSED_TILES;
    matrix::accumulator totals[TILES] = {};
    for (int k = 0; k < HK_PROBE_ROW_BYTES / 2; k += matrix::DEPTH) {
        matrix::left tiles[TILES];
        matrix::load_left_transposed(tiles, chunks_from(in.transposed + k, 2 * row));
        const matrix::right right = matrix::load_right(chunks_from(in.right + column, 2 * k));
        UNROLL
        for (int t = 0; t < TILES; t++)
            matrix::multiply_add<DTYPE>(totals[t], tiles[t], right);
    }
    for_each<TILES, matrix::ACCUMULATORS>([&](int t, int i) {
        r.products[HK_BY_TRANSPOSED_LOAD][column + matrix::column_of(i)]
                  [row + matrix::transposed_column<matrix::TRANSPOSED_TILES>(
                             t, matrix::row_of(i))] = totals[t].at[i];
    });
}

struct matrix_memory {
    alignas(128) wgmma_panel::panel<wgmma_panel::FP8_STEPS> panel;
    hk_matrix_operands operands;
};

// Each wave takes a tile of rows.
HK_DEVICE void multiply_by_wgmma(matrix_memory &memory, hk_matrix_record &r) {
    const int row = thread_index() / WAVE_SIZE * matrix::ROWS;
    if (thread_index() < WAVE_SIZE)
        for_each<wgmma_panel::TILES, wgmma_panel::FP8_STEPS>([&](int tile, int step) {
            const auto right =
                assemble<matrix::right>(memory.operands.right + tile * matrix::COLUMNS, step);
            for_each<2>(
                [&](int word) { memory.panel[tile][step][word][lane_index()] = right.at[word]; });
        });
    wgmma_panel::publish_panels();
    block_barrier();
    packet<matrix::left, wgmma_panel::FP8_STEPS> left;
    for_each<wgmma_panel::FP8_STEPS>([&](int step) {
        left.at[step] = assemble<matrix::left>(memory.operands.left + row, step);
    });
    packet<matrix::accumulator, wgmma_panel::TILES> totals;
    wgmma_panel::multiply<HIPKV_FP8_E4M3>(totals, left, memory.panel);
    for_each<wgmma_panel::TILES>([&](int tile) {
        store_tile(r, HK_BY_WGMMA, row, tile * matrix::COLUMNS, totals.at[tile]);
    });
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_every_way(hk_matrix_record &r) {
    constexpr bool IS_FP8 = DTYPE == NATIVE_FP8;
    matrix_memory &memory = shared_memory<matrix_memory>();
    hk_matrix_operands &in = memory.operands;
    for (unsigned i = thread_index(); i < sizeof in / 16; i += HK_PROBE_THREADS)
        reinterpret_cast<bytes16 *>(&in)[i] = reinterpret_cast<bytes16 *>(&r.operands)[i];
    block_barrier();
    if constexpr (IS_FP8 && HK_HAS(HK_WGMMA))
        multiply_by_wgmma(memory, r);
    if (thread_index() >= WAVE_SIZE)
        return;
    for (int column = 0; column < HK_PROBE_COLUMNS; column += matrix::COLUMNS) {
        for (int row = 0; row < HK_PROBE_ROWS; row += matrix::ROWS)
            multiply_plain<DTYPE>(in, row, column, r);
        if constexpr (!IS_FP8)
            for (int row = 0; row < HK_PROBE_ROWS; row += matrix::ROWS * matrix::TRANSPOSED_TILES)
                multiply_transposed<DTYPE>(in, row, column, r);
    }
}

// A kernel has one name on all targets, so HIPKV_FP8_E4M3 stands for the target's own encoding.
template <hipkv_dtype DTYPE>
PROBE(probe_matrix) {
    begin_block(p, first_block);
    constexpr hipkv_dtype OWN_DTYPE = DTYPE == HIPKV_FP8_E4M3 ? NATIVE_FP8 : DTYPE;
    if constexpr (OWN_DTYPE != HIPKV_DTYPE_NONE)
        multiply_every_way<OWN_DTYPE>(*static_cast<hk_matrix_record *>(p.records));
}

__global__ void HK_LAUNCH_BOUNDS(HK_PROBE_THREADS, 1)
    late_copy(HK_KERNEL_ARGUMENT hk_late_copy_params p, int64_t first_block) {
    begin_block(p, first_block);
    // It never reaches 0, but the compiler cannot tell, and so must keep the loop.
    uint32_t noise = p.idles | 1;
    for (int i = 0; p.idles && i < 10000; i++)
        noise = (noise ^ noise >> 16) * 0x9E3779B9;
    for (int i = thread_index(); noise != 0 && i < p.words; i += HK_PROBE_THREADS)
        p.to[i] = p.from[i];
}

} // namespace hipkv

#define PROBE_KERNEL(name, shared_bytes, ...)                                                      \
    hk_kernel hk_##name##_kernel =                                                                 \
        HK_KERNEL(#name, HK_PROBE_THREADS, shared_bytes, hipkv::__VA_ARGS__)

PROBE_KERNEL(probe_threads, sizeof(hipkv::thread_exchange), probe_threads);
PROBE_KERNEL(probe_shared, 0, probe_shared);
PROBE_KERNEL(probe_arithmetic, 0, probe_arithmetic);
PROBE_KERNEL(probe_conversions, 0, probe_conversions);
PROBE_KERNEL(probe_memory, sizeof(hipkv::copied_pieces), probe_memory);
PROBE_KERNEL(probe_bf16_matrix, sizeof(hipkv::matrix_memory), probe_matrix<HIPKV_BF16>);
PROBE_KERNEL(probe_fp16_matrix, sizeof(hipkv::matrix_memory), probe_matrix<HIPKV_FP16>);
PROBE_KERNEL(probe_fp8_matrix, sizeof(hipkv::matrix_memory), probe_matrix<HIPKV_FP8_E4M3>);
PROBE_KERNEL(late_copy, 0, late_copy);
