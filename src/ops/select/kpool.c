#include <hipkv/kpool.h>

#include "core/indexer.h"
#include "ops/select/kpool.h"
#include "params/select/kpool.h"

static void check_rings(hk_call *call, const hipkv_kpool_set_args *args,
                        hk_kpool_set_params *params) {
    const uint32_t allowed = HK_SAME_TYPE(params->keys.dtype) | HK_OUTPUT;
    const hk_tensor keys =
        hk_check_tensor(call, "key_rings", &args->key_rings, allowed,
                        HK_SHAPE(HK_ANY, HK_AT_LEAST(params->pool_size), HIPKV_INDEXER_DIM));
    params->key_rings = keys.view;
    params->gate_rings = hk_check_tensor(call, "gate_rings", &args->gate_rings, allowed,
                                         HK_SHAPE(keys.shape[0], keys.shape[1], HIPKV_INDEXER_DIM))
                             .view;
    params->num_states = (int32_t)keys.shape[0];
    params->ring_size = hk_divisor_of(keys.shape[1]);
    const hk_tensor states =
        hk_check_tensor(call, "states", &args->states, HK_INDEX_TYPES | HK_OPTIONAL,
                        HK_SHAPE(HK_AT_LEAST(params->requests.dtype ? 0 : params->rows.count)));
    params->states = states.view;
    if (states.view.dtype)
        params->table.num_requests = (int32_t)hk_min(params->table.num_requests, states.shape[0]);
}

hipkv_status hipkv_kpool_set(const hipkv_kpool_set_args *given, const hipkv_launch *launch) {
    hipkv_kpool_set_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor positions =
        hk_check_tensor(&call, "positions", &args.positions, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t rows = positions.shape[0];
    const hk_cache cache = hk_check_indexer_cache(&call, "cache", args.cache, rows > 0);
    hk_check_supported(&call, "cache", "nope_dim", cache.view.width, 0, HIPKV_INDEXER_DIM,
                       HIPKV_INDEXER_DIM);
    HK_SUPPORT(&call, !hk_has_mxfp4(cache.format), "cache has MXFP4 keys; expected fp8");
    hk_kpool_set_params params = {.rows = hk_check_rows(&call, rows, args.live_count),
                                  .cache = hk_key_view_of(&cache),
                                  .positions = positions.view};
    params.requests = hk_check_index_vector(&call, "requests", &args.requests, HK_OPTIONAL, rows);
    params.table =
        hk_check_cache_table(&call, "table", args.table, params.requests.dtype ? 0 : rows,
                             cache.given.page_size, cache.given.num_pages);
    const hk_shape shape = HK_SHAPE(HK_AT_LEAST(rows), HIPKV_INDEXER_DIM);
    params.keys = hk_check_tensor(&call, "keys", &args.keys, HK_UNSCALED_TYPES, shape).view;
    params.gates =
        hk_check_tensor(&call, "gates", &args.gates, HK_SAME_TYPE(params.keys.dtype), shape).view;
    const hk_tensor bias = hk_check_tensor(&call, "gate_bias", &args.gate_bias, HK_UNSCALED_TYPES,
                                           HK_SHAPE(HK_ANY, HIPKV_INDEXER_DIM));
    params.gate_bias = bias.view;
    params.log2_pool_size =
        hk_check_pool_size(&call, "the number of rows in gate_bias", bias.shape[0]);
    params.pool_size = 1 << params.log2_pool_size;
    check_rings(&call, &args, &params);
    if (args.scaling.divisor == 0)
        args.scaling.divisor = hk_largest_value(cache.given.dtype);
    params.scaling = hk_check_indexer_scaling(&call, args.scaling, cache.given.dtype);
    params.scaling.is_power_of_two = true;
    params.angles = hk_check_row_rotation(&call, args.rotation, rows, HIPKV_INDEXER_DIM);
    params.norm = HK_CHECK_NORM(&call, &args, norm, HIPKV_INDEXER_DIM);

    const int64_t blocks = hk_ceil_div(rows, HK_INDEXER_BLOCK_ROWS);
    hk_launch(&call, &hk_kpool_pool_kernel, blocks, &params);
    hk_launch(&call, &hk_kpool_ring_kernel, blocks, &params);
    return hk_end(&call);
}

/* A row of no columns still has a count. */
static int64_t expansion_blocks(const hk_expand_params *params) {
    return hk_max(hk_ceil_div(params->width, HK_EXPAND_COLUMNS), 1);
}

void hk_check_expansion(hk_call *call, const hk_expand_params *params) {
    hk_check_limit(call, "the number of rows of this width", params->rows.count,
                   INT32_MAX / expansion_blocks(params));
}

void hk_launch_expansion(hk_call *call, const hk_expand_params *params, hk_view pools,
                         const hk_extent *extents) {
    const int64_t blocks = expansion_blocks(params);
    const hk_kpool_expand_params all = {*params, pools, extents, hk_divisor_of(blocks)};
    hk_launch(call, &hk_kpool_expand_kernel, params->rows.count * blocks, &all);
}

hipkv_status hipkv_kpool_expand(const hipkv_kpool_expand_args *given, const hipkv_launch *launch) {
    hipkv_kpool_expand_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor pools =
        hk_check_tensor(&call, "pools", &args.pools, HK_INDEX_TYPES, HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t rows = pools.shape[0], k = pools.shape[1];
    hk_expand_params params = {
        .rows = hk_check_rows(&call, rows, args.live_count),
        .ranges = hk_check_ranges(&call, rows, args.rows_per_request, "the width of pools", k),
        .k = (int32_t)k};
    hk_check_token_ends(&call, &params.ranges, rows, &args.ends, &args.positions, args.pool_size);
    const hk_tensor tokens =
        hk_check_tensor(&call, "tokens", &args.tokens, HK_INDEX_TYPES | HK_OUTPUT,
                        HK_SHAPE(rows, HK_AT_LEAST(((k + 1) << params.ranges.log2_pool_size) - 1)));
    params.tokens = tokens.view;
    params.counts =
        hk_check_index_vector(&call, "lengths", &args.lengths, HK_OUTPUT | HK_OPTIONAL, rows);
    params.width = (int32_t)tokens.shape[1];
    hk_check_limit(&call, "the width of a row of tokens", tokens.shape[1], HIPKV_MAX_SCORES);
    hk_check_expansion(&call, &params);
    hk_launch_expansion(&call, &params, pools.view, NULL);
    return hk_end(&call);
}
