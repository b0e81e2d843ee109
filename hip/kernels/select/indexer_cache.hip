// Quantising the indexer's keys and queries, and reading keys back.
#include "params/select/indexer_cache.h"

#include "device/entry.h"
#include "device/formats/mxfp4.h"
#include "device/slots.h"
#include "kernels/select/key_transforms.h"

namespace hipkv {
namespace {

constexpr int THREADS = HK_INDEXER_BLOCK_ROWS * ROW_LANES;

HK_DEVICE float load_weight(const hk_view &weights, int64_t row, int64_t head) {
    if (!weights.data)
        return 1;
    const char *at = element_at(weights, row, head);
    return weights.dtype == HIPKV_FP32 ? load<float>(at)
                                       : unpack_16bit(weights.dtype, load<uint16_t>(at), 0);
}

template <bool IS_NARROW>
HK_DEVICE int width_of(int32_t given) {
    return IS_NARROW ? given : HIPKV_INDEXER_DIM;
}

template <bool TRANSFORMS, bool IS_NARROW = false>
HK_DEVICE void cache_keys(const hk_indexer_cache_params &p, int64_t block) {
    const int64_t row = row_of_lanes<THREADS>(block);
    const bool is_live = row < live_rows(p.rows);
    const int width = width_of<IS_NARROW>(p.cache.width);
    const bool has_piece = !IS_NARROW || own_column() < width;
    const raw_piece raw =
        is_live && has_piece ? load_raw<false>(own_piece(p.keys, row)) : raw_piece{};
    int32_t slot = slot_to_write(p.slots, p.rows, row, is_live);
    piece values = decode_unscaled<false>(p.keys.dtype, raw);
    if (TRANSFORMS && p.norm.width)
        values = normalized(p.norm, p.keys.dtype, values);
    if (TRANSFORMS && p.angles.pairs) {
        const int32_t position = position_of(p.angles, p.rows, row, is_live);
        values = rotated(p.angles, position, p.keys.dtype, values);
        slot = position < 0 ? -1 : slot;
    }
    if (p.has_hadamard)
        values = hadamard(p.keys.dtype, values, width);
    store_any_key(p.cache, p.scaling, has_piece ? slot : -1, values);
}

template <bool TRANSFORMS, bool IS_NARROW = false>
HK_DEVICE void quantize_heads(const hk_indexer_quantize_params &p, int64_t block) {
    const int64_t index = row_of_lanes<THREADS>(block);
    const bool is_live = index < live_rows(p.rows) * p.heads.value;
    const auto [row, head] = hk_divide(is_live ? (int32_t)index : 0, p.heads);
    const float weight = is_live ? load_weight(p.weights, row, head) : 0;
    const int width = width_of<IS_NARROW>(p.width);
    const bool has_piece = is_live && (!IS_NARROW || own_column() < width);
    piece values = has_piece ? load_unscaled(own_piece(p.query, row, head)) : piece{};
    if (TRANSFORMS && p.angles.pairs)
        values =
            rotated(p.angles, position_of(p.angles, p.rows, row, is_live), p.query.dtype, values);
    if (p.has_hadamard)
        values = hadamard(p.query.dtype, values, width);
    float folded_scale = 1;
    if (!IS_NARROW && hk_is_mxfp4(p.out.dtype)) {
        const mxfp4_piece query = quantize_mxfp4(p.scaling, values);
        if (has_piece)
            store_mxfp4(element_at(p.out, row, head), p.out.strides[2], p.out.is_packed,
                        element_at(p.out_scales, row, head), p.out_scales.strides[2], query);
    } else {
        const quantized_piece query = quantize_row(p.out.dtype, p.scaling, values);
        folded_scale = query.scale;
        if (has_piece)
            store_raw<false>(own_piece(p.out, row, head), resized<raw_piece>(query.codes));
    }
    if (has_piece && own_column() == 0)
        store(element_at(p.out_weights, row, head), folded_scale * weight * p.weight_factor);
}

HK_DEVICE void get_mxfp4(const hk_indexer_cache_params &p, int64_t row, int32_t slot) {
    mxfp4_piece own = {};
    if (slot >= 0)
        own = {{{load_anywhere<uint32_t>(own_mxfp4_codes(p.cache, slot), p.cache.is_aligned)}},
               load<uint8_t>(own_mxfp4_scale(p.cache, slot))};
    store_mxfp4(element_at(p.keys, row), p.keys.strides[1], p.keys.is_packed,
                element_at(p.scales, row), p.scales.strides[1], own);
}

} // namespace

template <bool TRANSFORMS>
__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    indexer_set(HK_KERNEL_ARGUMENT hk_indexer_cache_params p, int64_t first_block) {
    cache_keys<TRANSFORMS>(p, begin_block(p, first_block));
}

template <bool TRANSFORMS>
__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    indexer_quantize(HK_KERNEL_ARGUMENT hk_indexer_quantize_params p, int64_t first_block) {
    quantize_heads<TRANSFORMS>(p, begin_block(p, first_block));
}

template <bool IS_NARROW>
__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    indexer_prologue(HK_KERNEL_ARGUMENT hk_indexer_prologue_params p, int64_t first_block) {
    const int64_t block = begin_block(p, first_block);
    if (block < p.key_blocks)
        cache_keys<true, IS_NARROW>(p.keys, block);
    else
        quantize_heads<true, IS_NARROW>(p.query, block - p.key_blocks);
}

template <bool IS_NARROW>
__global__ void HK_LAUNCH_BOUNDS(THREADS, 1)
    indexer_get(HK_KERNEL_ARGUMENT hk_indexer_cache_params p, int64_t first_block) {
    const int64_t row = row_of_lanes<THREADS>(begin_block(p, first_block));
    if (row >= p.rows.count || (IS_NARROW && own_column() >= p.cache.width))
        return;
    const int32_t slot = slot_to_read(p.slots, p.sequences, p.rows, row, row < live_rows(p.rows));
    if (!IS_NARROW && hk_is_mxfp4(p.cache.dtype))
        return get_mxfp4(p, row, slot);
    bytes8 codes = {};
    uint32_t scale = 0;
    if (slot >= 0) {
        codes = load_anywhere<bytes8>(own_codes(p.cache, slot), p.cache.is_aligned);
        scale = load_anywhere<uint32_t>(key_scale_at(p.cache, slot), p.cache.is_aligned);
    }
    store_raw<false>(own_piece(p.keys, row), resized<raw_piece>(codes));
    if (own_column() == 0)
        store(element_at(p.scales, row), scale);
}

} // namespace hipkv

#define ROW_KERNEL(name, ...) HK_KERNEL(name, hipkv::THREADS, 0, hipkv::__VA_ARGS__)
hk_kernel hk_indexer_get_kernels[] = {ROW_KERNEL("indexer_get", indexer_get<false>),
                                      ROW_KERNEL("indexer_get_narrow", indexer_get<true>)};
hk_kernel hk_indexer_prologue_kernel = ROW_KERNEL("indexer_prologue", indexer_prologue<false>);
hk_kernel hk_indexer_narrow_kernel = ROW_KERNEL("indexer_narrow", indexer_prologue<true>);
hk_kernel hk_indexer_set_kernels[] = {ROW_KERNEL("indexer_set", indexer_set<false>),
                                      ROW_KERNEL("indexer_set_rope", indexer_set<true>)};
hk_kernel hk_indexer_quantize_kernels[] = {
    ROW_KERNEL("indexer_quantize", indexer_quantize<false>),
    ROW_KERNEL("indexer_quantize_rope", indexer_quantize<true>)};
