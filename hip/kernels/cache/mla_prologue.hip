// A write of MLA rows that also normalises them, or joins and normalises the query's two parts.
#include "params/cache/mla_prologue.h"

#include "device/entry.h"
#include "device/norm.h"
#include "kernels/cache/mla_microscaled_rows.h"

namespace hipkv {

template <bool IS_FAST_PATH>
struct prologue_steps {
    const hk_norm &norm;
    const hk_query_join &join;

    HK_DEVICE void prepare_nope(hipkv_dtype dtype, loaded_piece (&loaded)[2]) const {
        if (!norm.width)
            return;
        piece values[2] = {decode_unscaled<IS_FAST_PATH>(dtype, loaded[0].raw),
                           decode_unscaled<IS_FAST_PATH>(dtype, loaded[1].raw)};
        const int columns[2] = {loaded[0].column, loaded[1].column};
        normalize<1 << HK_MLA_NORM_LOG2_LANES>(norm, values, columns);
        for_each<2>(
            [&](int i) { loaded[i].raw = encode_unscaled<IS_FAST_PATH>(dtype, values[i]); });
    }

    HK_DEVICE raw_piece finish_query(const raw_piece &raw) const {
        if (!join.width)
            return raw;
        return convert_piece<IS_FAST_PATH>(join.conversion, join.nope.dtype, join.out.dtype, raw, 1,
                                           join.scale ? *join.scale : 1);
    }

    HK_DEVICE void move_query_nope(const mla_params &p, int64_t thread) const {
        const auto [row, in_row] =
            hk_divide((int32_t)lesser<int64_t>(thread, INT32_MAX), join.threads_a_row);
        if (row >= p.rows.count)
            return;
        const hk_division head = hk_divide(in_row, join.threads_a_head);
        const column_run run = {head.remainder * PIECE_WIDTH,
                                join.width - head.remainder * PIECE_WIDTH};
        const bool is_live = row < live_rows(p.rows);
        const raw_piece raw =
            is_live ? load_raw<IS_FAST_PATH>(place_in_query(join.nope, row, head.quotient, run))
                    : raw_piece{};
        const bool is_padding = position_of(p.rotation.angles, p.rows, row, is_live) < 0;
        store_raw<IS_FAST_PATH>(place_in_query(join.out, row, head.quotient, run),
                                is_padding ? raw_piece{} : finish_query(raw));
    }

    // Every lane of the wave comes here.
    HK_DEVICE void normalize_query_head(const mla_params &p, int64_t thread) const {
        const hk_angles &angles = p.rotation.angles;
        const hk_division rows =
            hk_divide((int32_t)lesser<int64_t>(thread, INT32_MAX), join.threads_a_row);
        const int32_t row = rows.quotient, head = rows.remainder >> HK_MLA_NORM_LOG2_LANES;
        const int first = thread_index() % (1 << HK_MLA_NORM_LOG2_LANES) * HK_MLA_LANE_COLUMNS;
        const int columns[2] = {first, first + PIECE_WIDTH};
        const int count = row < p.rows.count && first < join.norm.width ? PIECE_WIDTH : 0;
        const bool is_live = row < live_rows(p.rows);
        const bool is_nope = first < join.width;
        const hk_view nope = join.nope, rope = p.rotation.query;
        const hk_view part = {either(is_nope, nope.data, rope.data),
                              {either(is_nope, nope.strides[0], rope.strides[0]),
                               either(is_nope, nope.strides[1], rope.strides[1]),
                               either(is_nope, nope.strides[2], rope.strides[2])},
                              nope.dtype,
                              nope.is_packed && rope.is_packed};
        raw_piece raws[2];
        for_each<2>([&](int i) {
            raws[i] = load_raw<IS_FAST_PATH>(place_in_query(
                part, row, head, {columns[i] - (is_nope ? 0 : join.width), is_live ? count : 0}));
        });
        const int32_t position = position_of(angles, p.rows, row, is_live);
        const lane_angles<2> loaded = load_lane_angles<2>(angles, position, first);
        piece values[2] = {decode_unscaled<IS_FAST_PATH>(join.nope.dtype, raws[0]),
                           decode_unscaled<IS_FAST_PATH>(join.nope.dtype, raws[1])};
        normalize<1 << HK_MLA_NORM_LOG2_LANES>(join.norm, values, columns);
        rotate_across_lanes(angles, loaded, first, values);
        for_each<2>([&](int i) {
            const raw_piece raw = encode_unscaled<IS_FAST_PATH>(join.nope.dtype, values[i]);
            store_raw<IS_FAST_PATH>(place_in_query(join.out, row, head, {columns[i], count}),
                                    position < 0 ? raw_piece{} : finish_query(raw));
        });
    }
};

template <bool IS_FAST_PATH>
HK_DEVICE hk_mla_prologue_params specialize(hk_mla_prologue_params p) {
    if (IS_FAST_PATH) {
        assume_write_of_16bit_tensors(p.write);
        assume_16bit(p.join.nope, 2);
        p.join.conversion.is_from_scaled = false;
        p.join.norm.weight = p.join.norm.bias = {};
        p.join.norm.subtracts_mean = false;
    }
    return p;
}

template <bool IS_FAST_PATH>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, IS_FAST_PATH ? 4 : 1)
    mla_prologue(HK_KERNEL_ARGUMENT hk_mla_prologue_params given, int64_t first_block) {
    const int64_t block = begin_block(given, first_block);
    const int64_t thread = (block - given.join.first_block) * HK_COPY_THREADS + thread_index();
    if (block >= given.join.first_block && given.join.norm.width) {
        // Read once for all branches, the parameters would spill on CDNA.
        const hk_mla_prologue_params p = specialize<IS_FAST_PATH>(read_anew(given));
        return prologue_steps<IS_FAST_PATH>{p.norm, p.join}.normalize_query_head(p.write, thread);
    }
    if (!IS_FAST_PATH && block < given.join.first_block) {
        const hk_mla_prologue_params &p = read_anew(given);
        return convert_or_rotate<false>(p.write, block, prologue_steps<false>{p.norm, p.join});
    }
    const hk_mla_prologue_params p = specialize<IS_FAST_PATH>(given);
    const prologue_steps<IS_FAST_PATH> steps = {read_anew(p).norm, p.join};
    if (block >= p.join.first_block)
        steps.move_query_nope(p.write, thread);
    else
        convert_or_rotate<IS_FAST_PATH>(p.write, block, steps);
}

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 4)
    mla_microscaled_rotate(HK_KERNEL_ARGUMENT hk_mla_prologue_params given, int64_t first_block) {
    const int64_t block = begin_block(given, first_block);
    hk_mla_prologue_params p = specialize<true>(given);
    p.norm.width = 0;
    p.write.makes_scales = true;
    const prologue_steps<true> steps = {p.norm, p.join};
    if (block >= p.join.first_block)
        steps.move_query_nope(p.write,
                              (block - p.join.first_block) * HK_COPY_THREADS + thread_index());
    else if (is_rotating(p.write, block))
        rotate_pairs<true>(p.write, block, steps);
    else
        microscaled_rows<true, false, true>::convert(p.write, block, steps);
}

__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    mla_microscaled_any(HK_KERNEL_ARGUMENT hk_mla_prologue_params given, int64_t first_block) {
    const int64_t block = begin_block(given, first_block);
    const hk_mla_prologue_params &p = read_anew(given);
    microscaled_rows<false, true, true>::convert(p.write, block,
                                                 prologue_steps<false>{p.norm, p.join});
}

} // namespace hipkv

hk_kernel hk_mla_prologue_kernel =
    HK_KERNEL("mla_prologue", HK_COPY_THREADS, 0, hipkv::mla_prologue<true>);
hk_kernel hk_mla_prologue_any_kernel =
    HK_KERNEL("mla_prologue_any", HK_COPY_THREADS, 0, hipkv::mla_prologue<false>);
hk_kernel hk_mla_microscaled_rotate_kernel =
    HK_KERNEL("mla_microscaled_rotate", HK_COPY_THREADS, 0, hipkv::mla_microscaled_rotate);
hk_kernel hk_mla_microscaled_any_kernel =
    HK_KERNEL("mla_microscaled_any", HK_COPY_THREADS, 0, hipkv::mla_microscaled_any);
