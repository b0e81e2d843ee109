#include "params/select/indexer_cache.h"

#include <float.h>
#include <math.h>

#include "core/indexer.h"

static hk_indexer_cache_params check_write(hk_call *call, const hipkv_indexer_set_args *args,
                                           int64_t rows) {
    const hk_cache cache =
        hk_check_key_cache(call, "cache", args->cache, args->scale_cache, rows > 0);
    hk_indexer_cache_params params = {.rows = hk_check_rows(call, rows, args->live_count),
                                      .cache = hk_key_view_of(&cache),
                                      .has_hadamard = (args->flags & HIPKV_INDEXER_HADAMARD) != 0};
    params.slots = hk_check_slots(call, "slots", &args->slots, rows, cache.view.num_slots,
                                  hk_check_reserved_slot(call, args->flags, args->reserved_slot));
    params.keys = hk_check_tensor(call, "keys", &args->keys, HK_UNSCALED_TYPES,
                                  HK_SHAPE(HK_AT_LEAST(rows), cache.view.width))
                      .view;
    params.scaling = hk_check_indexer_scaling(call, args->scaling, cache.given.dtype);
    params.angles = hk_check_row_rotation(call, args->rotation, rows, cache.view.width);
    params.norm = HK_CHECK_NORM(call, args, norm, cache.view.width);
    return params;
}

/* Either part may be null. */
static void launch_prologue(hk_call *call, const hk_indexer_cache_params *keys,
                            const hk_indexer_quantize_params *query) {
    const int64_t key_blocks = keys ? hk_ceil_div(keys->rows.count, HK_INDEXER_BLOCK_ROWS) : 0;
    const int64_t query_blocks =
        query ? hk_ceil_div(query->rows.count * query->heads.value, HK_INDEXER_BLOCK_ROWS) : 0;
    const bool is_narrow = (keys ? keys->cache.width : query->width) < HIPKV_INDEXER_DIM;
    if (is_narrow || (keys && query)) {
        hk_indexer_prologue_params both = {.key_blocks = key_blocks};
        if (keys)
            both.keys = *keys;
        if (query)
            both.query = *query;
        hk_launch(call, is_narrow ? &hk_indexer_narrow_kernel : &hk_indexer_prologue_kernel,
                  key_blocks + query_blocks, &both);
    } else if (keys) {
        hk_launch(call, &hk_indexer_set_kernels[keys->angles.pairs || keys->norm.width], key_blocks,
                  keys);
    } else {
        hk_launch(call, &hk_indexer_quantize_kernels[query->angles.pairs > 0], query_blocks, query);
    }
}

hipkv_status hipkv_indexer_set(const hipkv_indexer_set_args *given, const hipkv_launch *launch) {
    hipkv_indexer_set_args args;
    hk_call call = HK_BEGIN(args, given, HK_WRITE_FLAGS | HIPKV_INDEXER_HADAMARD, launch);
    HK_SUPPORT(&call, !(args.flags & HIPKV_WRITE_SANITIZE),
               "args.flags has HIPKV_WRITE_SANITIZE; expected it only in MLA and K/V writes");
    const int64_t rows = hk_count_rows(&args.slots, NULL, NULL);
    hk_indexer_cache_params params = check_write(&call, &args, rows);
    launch_prologue(&call, &params, NULL);
    return hk_end(&call);
}

hipkv_status hipkv_indexer_get(const hipkv_indexer_get_args *given, const hipkv_launch *launch) {
    hipkv_indexer_get_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const int64_t rows = hk_count_rows(&args.slots, args.sequences, &args.keys);
    const hk_cache cache =
        hk_check_key_cache(&call, "cache", args.cache, args.scale_cache, rows > 0);
    hk_indexer_cache_params params = {.rows = hk_check_rows(&call, rows, args.live_count),
                                      .cache = hk_key_view_of(&cache)};
    params.slots =
        hk_check_gathered_slots(&call, &args.slots, args.sequences, cache.given.page_size,
                                cache.given.num_pages, &params.sequences);
    params.keys =
        hk_check_tensor(
            &call, "keys", &args.keys, HK_SAME_TYPE(cache.given.dtype) | HK_OUTPUT,
            HK_SHAPE(HK_AT_LEAST(rows), hk_code_columns(cache.given.dtype, cache.view.width)))
            .view;
    params.scales = hk_check_key_scales(&call, "scales", &args.scales, cache.given.dtype, HK_OUTPUT,
                                        HK_AT_LEAST(rows));
    hk_launch(&call, &hk_indexer_get_kernels[cache.view.width < HIPKV_INDEXER_DIM],
              hk_ceil_div(rows, HK_INDEXER_BLOCK_ROWS), &params);
    return hk_end(&call);
}

static void launch_with_keys(hk_call *call, const hipkv_indexer_quantize_args *args,
                             const hk_indexer_quantize_params *query) {
    const hipkv_indexer_set_args write = {.flags = args->flags,
                                          .cache = args->cache,
                                          .slots = args->slots,
                                          .keys = args->keys,
                                          .scaling = args->scaling,
                                          .reserved_slot = args->reserved_slot,
                                          .live_count = args->live_count,
                                          .rotation = args->rotation,
                                          .norm = args->norm,
                                          .scale_cache = args->scale_cache};
    hk_indexer_cache_params keys = check_write(call, &write, query->rows.count);
    HK_REQUIRE(call, query->width == keys.cache.width,
               "query has a width of %d; expected that of the cache, %d", query->width,
               keys.cache.width);
    launch_prologue(call, &keys, query);
}

hipkv_status hipkv_indexer_quantize(const hipkv_indexer_quantize_args *given,
                                    const hipkv_launch *launch) {
    hipkv_indexer_quantize_args args;
    hk_call call =
        HK_BEGIN(args, given, HIPKV_INDEXER_HADAMARD | HIPKV_WRITE_SKIP_RESERVED, launch);
    HK_REQUIRE(
        &call,
        args.cache ||
            !(hk_is_given(&args.slots) || hk_is_given(&args.keys) || args.norm ||
              args.scale_cache || args.reserved_slot || args.flags & HIPKV_WRITE_SKIP_RESERVED),
        "cache is null; expected one with slots, keys, a norm, a scale_cache or a reserved slot");
    const int32_t width = hk_check_indexer_width(&call, "query", &args.query, 3);
    const hk_tensor query = hk_check_tensor(&call, "query", &args.query, HK_UNSCALED_TYPES,
                                            HK_SHAPE(HK_ANY, HK_AT_LEAST(1), width));
    const int64_t rows = query.shape[0], heads = query.shape[1];
    hk_check_size(&call, "rows * heads", rows * heads, 0, INT32_MAX);
    HK_REQUIRE(&call, fabs(args.weight_factor) <= FLT_MAX,
               "weight_factor is %g; expected a number that is finite in fp32", args.weight_factor);
    hk_indexer_quantize_params params = {
        .rows = hk_check_rows(&call, rows, args.live_count),
        .query = query.view,
        .heads = hk_divisor_of(heads),
        .width = width,
        .weight_factor = args.weight_factor == 0 ? 1 : (float)args.weight_factor,
        .has_hadamard = (args.flags & HIPKV_INDEXER_HADAMARD) != 0};
    params.weights = hk_check_tensor(&call, "weights", &args.weights,
                                     HK_UNSCALED_TYPES | HK_OPTIONAL, HK_SHAPE(rows, heads))
                         .view;
    const bool is_mxfp4 = hk_is_given(&args.out_scales);
    HK_SUPPORT(&call, !is_mxfp4 || width == HIPKV_INDEXER_DIM,
               "query has a width of %d; expected %d for MXFP4", width, HIPKV_INDEXER_DIM);
    params.out = hk_check_tensor(&call, "out", &args.out,
                                 (is_mxfp4 ? HK_TYPE(HIPKV_UINT8) : HK_E4M3_TYPES) | HK_OUTPUT,
                                 HK_SHAPE(rows, heads, hk_code_columns(args.out.dtype, width)))
                     .view;
    params.out_scales = hk_check_tensor(&call, "out_scales", &args.out_scales,
                                        HK_TYPE(HIPKV_UINT8) | HK_OUTPUT | HK_OPTIONAL,
                                        HK_SHAPE(rows, heads, HK_MXFP4_GROUPS))
                            .view;
    params.out_weights = hk_check_tensor(&call, "out_weights", &args.out_weights,
                                         HK_TYPE(HIPKV_FP32) | HK_OUTPUT, HK_SHAPE(rows, heads))
                             .view;
    params.scaling = hk_check_indexer_scaling(&call, args.scaling, params.out.dtype);
    params.angles = hk_check_row_rotation(&call, args.rotation, rows, width);
    if (args.cache)
        launch_with_keys(&call, &args, &params);
    else
        launch_prologue(&call, NULL, &params);
    return hk_end(&call);
}
