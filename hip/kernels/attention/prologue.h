// The prologue of a main loop: Q goes to shared memory in the output's type, then in the MMA's.
#ifndef HK_KERNELS_ATTENTION_PROLOGUE_H
#define HK_KERNELS_ATTENTION_PROLOGUE_H

#include "device/formats/16bit.h"
#include "device/indices.h"
#include "kernels/attention/bf16_as_fp16.h"
#include "kernels/attention/query_tile.h"
#include "kernels/attention/tile.h"

namespace hipkv {

struct q_piece {
    const hk_view &part;
    const char *from;

    template <typename Element>
    HK_DEVICE auto load() const {
        return load_elements<Element>(from, part.strides[2], part.is_packed);
    }
};

HK_DEVICE q_piece q_piece_at(const hk_attention_params &params, query_row row, int column) {
    const bool is_rope = column >= params.q_width;
    const hk_view &part = is_rope ? params.q_rope : params.q;
    return {part,
            element_at(part, row.token, row.head, is_rope ? column - params.q_width : column)};
}

// Every fp8 value is exact in both 16-bit types; the query's scale joins the softmax scale.
HK_DEVICE bytes16 load_q_piece(const hk_attention_params &params, hipkv_dtype dtype, query_row row,
                               int column) {
    const q_piece at = q_piece_at(params, row, column);
    if (at.part.dtype == dtype)
        return at.load<uint16_t>();
    return encode_16bit(dtype, decode_fp8(at.part.dtype, at.load<uint8_t>(), 1));
}

// An fp8 query's pieces of one row, with all of its loads in flight at once.
template <typename Filler, typename Tile>
HK_DEVICE void decode_packed_q(const hk_attention_params &params, hipkv_dtype dtype, query_row row,
                               int pass, Tile &to) {
    bytes8 held[Filler::STEPS];
    for_each<Filler::STEPS>([&](int step) {
        const int column = step < Filler::STEPS - 1 ? Filler::column(step) : Filler::last_column();
        held[step] = load<bytes8>(step < Filler::STEPS - 1 || column < params.q_width
                                      ? element_at(params.q, row.token, row.head) + column
                                      : element_at(params.q_rope, row.token, row.head) +
                                            (column - params.q_width));
    });
    Filler::for_each_step({}, [&](int step) { store(Filler::target(to, pass, step), held[step]); });
    Filler::loop_over_steps({}, [&](int step) {
        char *at = Filler::target(to, pass, step);
        store(at, encode_16bit(dtype, decode_fp8(params.q.dtype, load<bytes8>(at), 1)));
    });
}

// Fills `to` with ROWS rows of the query tile, from first_row on. Heads past the last are zeros.
// With HAS_ASYNC_COPY, the caller commits and waits for the copies.
template <int THREADS, int ROWS, int WIDTH, bool IS_ANEW = false, typename Tile>
HK_DEVICE void load_q(const hk_attention_params &params, hipkv_dtype dtype, const kv_split &split,
                      int first_row, Tile &to) {
    using filler = tile_filler<THREADS, ROWS, WIDTH, IS_ANEW>;
    const bool is_split = params.q_width < WIDTH;
    const bool is_packed = params.q.is_packed && (!is_split || params.q_rope.is_packed);
    NO_UNROLL
    for (int pass = 0; pass < filler::PASSES; pass++) {
        const query_row row = query_row_of(params, split, first_row + filler::row(pass));
        if (__builtin_expect(!is_packed || row.head >= params.heads, 0)) {
            filler::loop_over_steps({}, [&](int step) {
                store(filler::target(to, pass, step),
                      row.head < params.heads
                          ? load_q_piece(params, dtype, row, filler::column(step))
                          : bytes16{});
            });
            continue;
        }
        if (__builtin_expect(params.q.dtype != dtype, 0)) {
            decode_packed_q<filler>(params, dtype, row, pass, to);
            continue;
        }
        // A separate RoPE part is the last slab.
        const char *from = element_at(params.q, row.token, row.head) + 16 * filler::piece();
        const char *last =
            is_split ? element_at(params.q_rope, row.token, row.head) + 16 * filler::piece()
                     : from + (filler::SLABS - 1) * SLAB_ROW_BYTES;
        const auto source = [&](int step) {
            const int slab = filler::slab(step);
            return slab < filler::SLABS - 1 ? from + slab * SLAB_ROW_BYTES : last;
        };
        [[maybe_unused]] bytes16 held[filler::STEPS];
        if constexpr (!HAS_ASYNC_COPY)
            for_each<filler::STEPS>([&](int step) { held[step] = load<bytes16>(source(step)); });
        filler::for_each_step({}, [&](int step) {
            if constexpr (HAS_ASYNC_COPY)
                copy_async(filler::target(to, pass, step), source(step), true);
            else
                store(filler::target(to, pass, step), held[step]);
        });
    }
}

// The same for fp8 products: the tile holds the query's codes, and then zeros.
template <int THREADS, int ROWS, int WIDTH, typename Tile>
HK_DEVICE void load_q_codes(const hk_attention_params &params, const kv_split &split, int first_row,
                            Tile &to) {
    using filler = tile_filler<THREADS, ROWS, Tile::SLABS * SLAB_WIDTH>;
    NO_UNROLL
    for (int pass = 0; pass < filler::PASSES; pass++) {
        const query_row row = query_row_of(params, split, first_row + filler::row(pass));
        const auto has_codes = [&](int step) {
            return row.head < params.heads && 2 * filler::column(step) < WIDTH;
        };
        const auto piece_at = [&](int step, int half) {
            return q_piece_at(params, row, 2 * filler::column(step) + half * PIECE_WIDTH);
        };
        if (__builtin_expect(
                !params.q.is_packed || (params.q_width < WIDTH && !params.q_rope.is_packed), 0)) {
            filler::loop_over_steps({}, [&](int step) {
                for_each<2>([&](int half) {
                    store(filler::target(to, pass, step) + half * PIECE_WIDTH,
                          has_codes(step) ? piece_at(step, half).template load<uint8_t>()
                                          : bytes8{});
                });
            });
            continue;
        }
        [[maybe_unused]] bytes16 held[filler::STEPS];
        if constexpr (!HAS_ASYNC_COPY)
            for_each<filler::STEPS>([&](int step) {
                held[step] = load<bytes16>(has_codes(step) ? piece_at(step, 0).from : zero_bytes());
            });
        filler::for_each_step({}, [&](int step) {
            if constexpr (HAS_ASYNC_COPY)
                copy_async(filler::target(to, pass, step), piece_at(step, 0).from, has_codes(step));
            else
                store(filler::target(to, pass, step), held[step]);
        });
    }
}

// Turns the tile's first ROWS rows from bf16 into fp16, each over a power of two that its scores
// must be multiplied by. The threads meet at a barrier before and after.
template <int THREADS, int ROWS, int WIDTH, bool IS_ANEW = false, typename Tile>
HK_DEVICE void convert_q_to_fp16(Tile &heads, float *factors) {
    constexpr int LANES = THREADS / ROWS, CHUNKS = WIDTH / PIECE_WIDTH;
    const unsigned thread = IS_ANEW ? thread_index_anew() : thread_index();
    const int head = thread / LANES, lane = thread % LANES;
    // A lane past the row's end repeats its first chunk.
    constexpr int OWN = (CHUNKS + LANES - 1) / LANES;
    const auto chunk_at = [&](int i) {
        return heads.at(0, 0, head,
                        (i + 1) * LANES <= CHUNKS || lane + i * LANES < CHUNKS ? lane + i * LANES
                                                                               : lane);
    };
    bytes16 chunks[OWN];
    int exponent = 1;
    for_each<OWN>([&](int i) { chunks[i] = load<bytes16>(chunk_at(i)); });
    for_each<OWN>([&](int i) { exponent = greater(exponent, exponent_for_fp16(chunks[i])); });
    const power_of_two power = {wave_greatest<LANES>(exponent)};
    for_each<OWN>([&](int i) { store(chunk_at(i), bf16_as_fp16(chunks[i], power)); });
    if (lane == 0)
        factors[head] = power.value();
}

} // namespace hipkv

#endif
