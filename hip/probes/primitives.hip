#include "probes/primitives.h"

#include "device/entry.h"
#include "device/formats/fp8.h"
#include "target/dots.h"
#include "target/matrix.h"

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

// The chunks of a block of an operand, from (row, column).
template <int WIDTH>
HK_DEVICE auto chunks_from(uint16_t (*operand)[WIDTH], int row, int column) {
    return [=](int i, int chunk) {
        return reinterpret_cast<char *>(&operand[row + i][column + 8 * chunk]);
    };
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_plain(hk_matrix_operands &in, int row, int column, hk_matrix_record &r) {
    matrix::accumulator total = {};
    for (int k = 0; k < HK_PROBE_DEPTH; k += matrix::DEPTH)
        matrix::multiply_add<DTYPE>(total, matrix::load_left(chunks_from(in.left, row, k)),
                                    matrix::load_right(chunks_from(in.right, column, k)));
    for (int i = 0; i < matrix::ACCUMULATORS; i++)
        r.by_coordinates[column + matrix::column_of(i)][row + matrix::row_of(i)] = total.at[i];
    matrix::store_transposed(total, HK_PROBE_ROWS, &r.by_store[column][row]);
}

template <hipkv_dtype DTYPE>
HK_DEVICE void multiply_transposed(hk_matrix_operands &in, int row, int column,
                                   hk_matrix_record &r) {
    constexpr int TILES = matrix::TRANSPOSED_TILES;
    matrix::accumulator totals[TILES] = {};
    for (int k = 0; k < HK_PROBE_DEPTH; k += matrix::DEPTH) {
        matrix::left tiles[TILES];
        matrix::load_left_transposed(tiles, chunks_from(in.transposed, k, row));
        const matrix::right right = matrix::load_right(chunks_from(in.right, column, k));
        UNROLL
        for (int t = 0; t < TILES; t++)
            matrix::multiply_add<DTYPE>(totals[t], tiles[t], right);
    }
    for_each<TILES, matrix::ACCUMULATORS>([&](int t, int i) {
        r.by_transposed_load[column + matrix::column_of(i)]
                            [row + matrix::transposed_column(t, matrix::row_of(i))] =
            totals[t].at[i];
    });
}

template <hipkv_dtype DTYPE>
PROBE(probe_matrix) {
    begin_block(p, first_block);
    hk_matrix_record &r = *static_cast<hk_matrix_record *>(p.records);
    hk_matrix_operands &in = shared_memory<hk_matrix_operands>();
    for (unsigned i = thread_index(); i < sizeof in / 16; i += HK_PROBE_THREADS)
        reinterpret_cast<bytes16 *>(&in)[i] = reinterpret_cast<bytes16 *>(&r.operands)[i];
    block_barrier();
    if (thread_index() >= WAVE_SIZE)
        return;
    for (int column = 0; column < HK_PROBE_COLUMNS; column += matrix::COLUMNS) {
        for (int row = 0; row < HK_PROBE_ROWS; row += matrix::ROWS)
            multiply_plain<DTYPE>(in, row, column, r);
        for (int row = 0; row < HK_PROBE_ROWS; row += matrix::ROWS * matrix::TRANSPOSED_TILES)
            multiply_transposed<DTYPE>(in, row, column, r);
    }
}

using dot_products = float[HK_PROBE_KEYS][HK_PROBE_HEADS];

// Every wave has the same sums.
HK_DEVICE void store_dots(dot_products &to, int first_key, int first_head,
                          const dots::sums &total) {
    if (thread_index() < WAVE_SIZE)
        for_each<dots::LANE_KEYS, sizeof total.at[0] / sizeof(float)>([&](int key, int i) {
            to[first_key + key * dots::TILE + dots::tile_row()][first_head + dots::head_of(i)] =
                total.at[key].at[i];
        });
}

template <typename Value, typename Row>
HK_DEVICE Value share_of(const Row *rows, int first_row, int step) {
    return reinterpret_cast<const Value *>(
        rows[first_row + dots::tile_row()])[step * dots::SHARES + dots::part() % dots::SHARES];
}

template <typename Row, typename Add>
HK_DEVICE void multiply_tiles(dot_products &to, const Row *rows, int first_key, Add add) {
    constexpr int STEPS = sizeof(Row) / (dots::SHARES * sizeof(dots::operand));
    for (int head = 0; head < HK_PROBE_HEADS; head += dots::TILE) {
        dots::sums total = {};
        for (int step = 0; step < STEPS; step++) {
            packet<dots::operand, dots::LANE_KEYS> keys;
            for (int i = 0; i < dots::LANE_KEYS; i++)
                keys.at[i] = share_of<dots::operand>(rows, first_key + i * dots::TILE, step);
            add(total, keys, share_of<dots::operand>(rows, HK_PROBE_KEYS + head, step));
        }
        store_dots(to, first_key, head, total);
    }
}

constexpr int PANEL_TILES = 8, PANEL_WORDS = 8;
using panel = uint32_t[PANEL_TILES][PANEL_WORDS][32];

template <typename Row>
HK_DEVICE void multiply_as_panel(dot_products &to, const Row *rows, int first_key) {
    panel &heads = shared_memory<panel>();
    block_barrier();
    if (thread_index() < WAVE_SIZE)
        for_each<PANEL_TILES, PANEL_WORDS>([&](int tile, int word) {
            heads[tile][word][lane_index()] =
                share_of<uint32_t>(rows, HK_PROBE_KEYS + tile * dots::TILE, word);
        });
    dots::publish_panels();
    block_barrier();
    packet<packet<uint32_t, dots::LANE_KEYS>, PANEL_WORDS> keys;
    for_each<PANEL_WORDS, dots::LANE_KEYS>([&](int word, int i) {
        keys.at[word].at[i] = share_of<uint32_t>(rows, first_key + i * dots::TILE, word);
    });
    packet<dots::sums, PANEL_TILES> totals;
    dots::multiply_panel(totals, keys, reinterpret_cast<const char *>(heads));
    UNROLL
    for (int tile = 0; tile < PANEL_TILES; tile++)
        store_dots(to, first_key, tile * dots::TILE, totals.at[tile]);
}

// A template, so that a target never names the products that it lacks.
template <typename Record>
PROBE(probe_dots) {
    begin_block(p, first_block);
    Record &r = *static_cast<Record *>(p.records);
    for (int key = 0; key < HK_PROBE_KEYS; key += dots::LANE_KEYS * dots::TILE) {
        multiply_tiles(r.by_fp16, r.fp16, key, [](auto &total, auto keys, auto heads) {
            dots::add_fp16(total, keys, heads);
        });
        if constexpr (dots::HAS_FP8)
            multiply_tiles(
                r.by_fp8, r.fp8[NATIVE_FP8 == HIPKV_FP8_E4M3_FNUZ], key,
                [](auto &total, auto keys, auto heads) { dots::add_fp8(total, keys, heads); });
        else if constexpr (TARGET == HK_SM90A)
            multiply_as_panel(r.by_fp8, r.fp8[0], key);
    }
    if (thread_index() == 0)
        r.has_fp8 = dots::HAS_FP8 || TARGET == HK_SM90A;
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
PROBE_KERNEL(probe_bf16_matrix, sizeof(hk_matrix_operands), probe_matrix<HIPKV_BF16>);
PROBE_KERNEL(probe_fp16_matrix, sizeof(hk_matrix_operands), probe_matrix<HIPKV_FP16>);
PROBE_KERNEL(probe_dots, sizeof(hipkv::panel), probe_dots<hk_dots_record>);
PROBE_KERNEL(late_copy, 0, late_copy);
