#include "core/kv_cache.h"

#include "core/convert.h"
#include "params/cache/kv_move.h"

static hk_kv_half check_half(hk_call *call, const char *name, const hipkv_tensor *tensor,
                             const hk_kv_cache *cache, const hk_kv_view *view, int64_t rows,
                             uint32_t usage) {
    const uint32_t allowed =
        hk_row_types(view->dtype, cache->has_shared_scales, cache->has_token_scales) | usage;
    const hk_shape shape = HK_SHAPE(HK_AT_LEAST(rows), cache->given.num_heads, view->width);
    return (hk_kv_half){.tensor = hk_check_tensor(call, name, tensor, allowed, shape).view,
                        .cache = *view};
}

/* Rows of the cache's own type are already under its scales. */
static bool is_rescaled(const hk_kv_half *half) {
    return half->cache.scales.dtype && half->tensor.dtype != half->cache.dtype;
}

static bool has_usual_tensor(const hk_kv_half *half) {
    return hk_fits_fast_path(&half->tensor, half->cache.width) &&
           hk_dtype_bytes(half->tensor.dtype) == 2;
}

typedef struct move_kernels {
    hk_kernel *fast, *any, *fp32, *tiles;
} move_kernels;

static bool launch_tiles(hk_call *call, hk_kernel *kernel, hk_kv_move_params *p) {
    const hk_kv_half *keys = &p->halves[HK_KEYS], *values = &p->halves[HK_VALUES];
    const int64_t size = hk_dtype_bytes(keys->cache.dtype);
    const int64_t across =
        (hk_max(keys->cache.width, values->cache.width) - 1) / HK_KV_TILE_COLUMNS + 1;
    if (call->status || size > 2 || values->cache.column_stride == size || !keys->cache.is_packed ||
        !has_usual_tensor(keys) || !has_usual_tensor(values))
        return false;
    /* A unit scatters only so fast, so few rows are spread over more blocks. */
    enum { LEAST_TILE_ROWS = 4, ENOUGH_BLOCKS = 128 };
    const int64_t row_blocks = across * p->heads.value;
    p->tile_rows = HK_KV_TILE_ROWS;
    while (p->tile_rows > LEAST_TILE_ROWS &&
           p->rows.count * row_blocks < ENOUGH_BLOCKS * (int64_t)p->tile_rows)
        p->tile_rows /= 2;
    const int64_t blocks = hk_ceil_div(p->rows.count, p->tile_rows) * row_blocks;
    if (blocks > INT32_MAX)
        return false;
    p->tiles_across = hk_divisor_of(across);
    while (p->log2_adjacent_rows < HK_KV_LOG2_TILE_ROWS &&
           2 * size << p->log2_adjacent_rows <= values->cache.column_stride)
        p->log2_adjacent_rows++;
    hk_launch(call, kernel, blocks, p);
    return true;
}

static void launch_move(hk_call *call, const move_kernels *kernels, int64_t heads,
                        hk_kv_move_params *p) {
    hk_check_size(call, "the number of rows", p->rows.count, 0, INT32_MAX / hk_max(heads, 1));
    p->heads = hk_divisor_of(heads);
    if (launch_tiles(call, kernels->tiles, p))
        return;
    const bool is_fp32 = p->halves[HK_KEYS].cache.dtype == HIPKV_FP32;
    const int columns = is_fp32 ? HK_KV_FP32_COLUMNS : 8;
    bool is_fast = true;
    for (int i = 0; i < HK_HALVES; i++) {
        const hk_kv_half *half = &p->halves[i];
        is_fast &= half->cache.is_packed && has_usual_tensor(half) &&
                   half->cache.width <= 8 << HK_KV_MOST_LOG2_LANES;
        while (p->log2_lanes < HK_KV_MOST_LOG2_LANES &&
               columns << p->log2_lanes < half->cache.width)
            p->log2_lanes++;
    }
    hk_launch(call,
              is_fp32   ? kernels->fp32
              : is_fast ? kernels->fast
                        : kernels->any,
              hk_copy_blocks(p->rows.count * heads, p->log2_lanes), p);
}

hipkv_status hipkv_kv_set(const hipkv_kv_set_args *given, const hipkv_launch *launch) {
    hipkv_kv_set_args args;
    hk_call call = HK_BEGIN(args, given, HK_WRITE_FLAGS, launch);
    const int64_t rows = hk_count_rows(&args.slots, NULL, NULL);
    const hk_kv_cache cache = hk_check_kv_cache(&call, args.cache, rows > 0, true);
    const int64_t reserved = hk_check_reserved_slot(&call, args.flags, args.reserved_slot);
    hk_kv_move_params p = {.rows = hk_check_rows(&call, rows, args.live_count),
                           .makes_scales = cache.has_token_scales};
    p.slots = hk_check_slots(&call, "slots", &args.slots, HK_ANY,
                             (int32_t)(cache.given.num_pages * cache.given.page_size), reserved);
    p.halves[HK_KEYS] = check_half(&call, "keys", &args.keys, &cache, &cache.keys, rows, 0);
    p.halves[HK_VALUES] = check_half(&call, "values", &args.values, &cache, &cache.values, rows, 0);
    p.scaling =
        hk_check_optional_scaling(&call, args.scaling, p.makes_scales, cache.given.dtype, 0);
    for (hk_kv_half *half = p.halves; half < p.halves + HK_HALVES; half++)
        half->conversion = hk_plan_conversion(half->tensor.dtype, false, half->cache.dtype,
                                              is_rescaled(half), args.flags);
    const move_kernels kernels = {&hk_kv_set_kernel, &hk_kv_set_any_kernel, &hk_kv_set_fp32_kernel,
                                  &hk_kv_set_tiles_kernel};
    launch_move(&call, &kernels, cache.given.num_heads, &p);
    return hk_end(&call);
}

hipkv_status hipkv_kv_get(const hipkv_kv_get_args *given, const hipkv_launch *launch) {
    hipkv_kv_get_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const int64_t rows = hk_count_rows(&args.slots, args.sequences, &args.keys);
    const hk_kv_cache cache = hk_check_kv_cache(&call, args.cache, rows > 0, false);
    hk_kv_move_params p = {.rows = hk_check_rows(&call, rows, args.live_count)};
    p.slots = hk_check_gathered_slots(&call, &args.slots, args.sequences, cache.given.page_size,
                                      cache.given.num_pages, &p.sequences);
    p.halves[HK_KEYS] = check_half(&call, "keys", &args.keys, &cache, &cache.keys, rows, HK_OUTPUT);
    p.halves[HK_VALUES] =
        check_half(&call, "values", &args.values, &cache, &cache.values, rows, HK_OUTPUT);
    for (hk_kv_half *half = p.halves; half < p.halves + HK_HALVES; half++)
        half->conversion =
            hk_plan_conversion(half->cache.dtype, is_rescaled(half), half->tensor.dtype, false, 0);
    const move_kernels kernels = {&hk_kv_get_kernel, &hk_kv_get_any_kernel, &hk_kv_get_fp32_kernel,
                                  &hk_kv_get_tiles_kernel};
    launch_move(&call, &kernels, cache.given.num_heads, &p);
    return hk_end(&call);
}
