// Keys and values between tensors and an ordinary cache.
#include "device/copy.h"
#include "device/entry.h"
#include "device/slots.h"
#include "kernels/cache/kv_heads.h"

namespace hipkv {

// Restates as constants what the kernel knows of its parameters, so that other code folds away.
template <bool IS_FAST_PATH, bool IS_SET>
HK_DEVICE kv_params specialize(kv_params p) {
    UNROLL
    for (hk_kv_half &half : p.halves) {
        if (IS_FAST_PATH) {
            assume_16bit(half.tensor, 2);
            half.cache.row_run_gap = 0;
        }
        if (!IS_SET)
            half.conversion.sanitized_infinity = 0;
    }
    return p;
}

HK_DEVICE head_lane head_lane_of(const kv_params &p, int64_t block, int columns) {
    const lane_group group = lane_group_of(block, p.log2_lanes);
    const hk_division heads = hk_divide((int32_t)lesser<int64_t>(group.row, INT32_MAX), p.heads);
    return {heads.quotient, heads.remainder, group.lane * columns, group.lanes * columns};
}

// A piece's first columns.
template <int COLUMNS>
HK_DEVICE piece_place cut(piece_place place) {
    if constexpr (COLUMNS < PIECE_WIDTH) {
        place.count = lesser(place.count, COLUMNS);
        place.is_packed = false;
    }
    return place;
}

HK_DEVICE int widest(const kv_params &p) {
    return greater(p.halves[HK_KEYS].cache.width, p.halves[HK_VALUES].cache.width);
}

template <bool IS_FAST_PATH, int COLUMNS = PIECE_WIDTH>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, IS_FAST_PATH ? 12 : 6)
    kv_set(HK_KERNEL_ARGUMENT kv_params given, int64_t first_block) {
    const kv_params p = specialize<IS_FAST_PATH, true>(given);
    const head_lane lane = head_lane_of(p, begin_block(given, first_block), COLUMNS);
    const bool is_live = lane.row < live_rows(p.rows);
    float scales[HK_HALVES] = {1, 1};
    UNROLL
    for (int i = 0; i < HK_HALVES; i++)
        if (p.makes_scales)
            scales[i] = make_head_scale<IS_FAST_PATH>(p, p.halves[i], lane, is_live);
        else if (p.halves[i].conversion.is_to_scaled)
            scales[i] = load<float>(scale_at(p.halves[i].cache, 0, lane.head));
    if (!is_live)
        return;

    NO_UNROLL
    for (int column = lane.first_column; column < widest(p); column += lane.step) {
        raw_piece raws[HK_HALVES];
        UNROLL
        for (int i = 0; i < HK_HALVES; i++)
            raws[i] = load_raw<IS_FAST_PATH>(
                cut<COLUMNS>(place_in_tensor(p.halves[i], lane, column, true)));
        // This load comes second, so that it overlaps with those of the row.
        const int32_t slot = listed_slot(p.slots, p.rows, lane.row);
        if (slot < 0)
            return;
        UNROLL
        for (int i = 0; i < HK_HALVES; i++) {
            const hk_kv_half &half = p.halves[i];
            store_raw<IS_FAST_PATH>(
                cut<COLUMNS>(place_in_cache(half.cache, slot, lane.head, column)),
                convert_piece<IS_FAST_PATH>(half.conversion, half.tensor.dtype, half.cache.dtype,
                                            raws[i], 1, scales[i]));
            if (p.makes_scales && column == 0)
                store(scale_at(half.cache, slot, lane.head), scales[i]);
        }
        if (IS_FAST_PATH)
            break;
    }
}

template <bool IS_FAST_PATH, int COLUMNS = PIECE_WIDTH>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, IS_FAST_PATH ? 12 : 6)
    kv_get(HK_KERNEL_ARGUMENT kv_params given, int64_t first_block) {
    const kv_params p = specialize<IS_FAST_PATH, false>(given);
    const head_lane lane = head_lane_of(p, begin_block(given, first_block), COLUMNS);
    if (lane.row >= p.rows.count)
        return;
    const int32_t slot =
        slot_to_read(p.slots, p.sequences, p.rows, lane.row, lane.row < live_rows(p.rows));
    NO_UNROLL
    for (int column = lane.first_column; column < widest(p); column += lane.step) {
        raw_piece raws[HK_HALVES];
        float scales[HK_HALVES] = {1, 1};
        UNROLL
        for (int i = 0; i < HK_HALVES; i++) {
            const hk_kv_half &half = p.halves[i];
            raws[i] = load_raw<IS_FAST_PATH>(
                cut<COLUMNS>(place_in_cache(half.cache, slot, lane.head, column)));
            if (half.conversion.is_from_scaled && slot >= 0)
                scales[i] = load<float>(scale_at(half.cache, slot, lane.head));
        }

        UNROLL
        for (int i = 0; i < HK_HALVES; i++) {
            const hk_kv_half &half = p.halves[i];
            store_raw<IS_FAST_PATH>(cut<COLUMNS>(place_in_tensor(half, lane, column, true)),
                                    convert_piece<IS_FAST_PATH>(half.conversion, half.cache.dtype,
                                                                half.tensor.dtype, raws[i],
                                                                scales[i], 1));
        }
        if (IS_FAST_PATH)
            break;
    }
}

} // namespace hipkv

hk_kernel hk_kv_set_kernel = HK_KERNEL("kv_set", HK_COPY_THREADS, 0, hipkv::kv_set<true>);
hk_kernel hk_kv_get_kernel = HK_KERNEL("kv_get", HK_COPY_THREADS, 0, hipkv::kv_get<true>);
hk_kernel hk_kv_set_any_kernel = HK_KERNEL("kv_set_any", HK_COPY_THREADS, 0, hipkv::kv_set<false>);
hk_kernel hk_kv_get_any_kernel = HK_KERNEL("kv_get_any", HK_COPY_THREADS, 0, hipkv::kv_get<false>);
hk_kernel hk_kv_set_fp32_kernel =
    HK_KERNEL("kv_set_fp32_any", HK_COPY_THREADS, 0, hipkv::kv_set<false, HK_KV_FP32_COLUMNS>);
hk_kernel hk_kv_get_fp32_kernel =
    HK_KERNEL("kv_get_fp32_any", HK_COPY_THREADS, 0, hipkv::kv_get<false, HK_KV_FP32_COLUMNS>);
