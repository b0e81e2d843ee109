#include "core/indexer.h"

#include <inttypes.h>

hk_cache hk_check_key_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                            const hipkv_cache *scale_cache, bool has_rows) {
    hk_cache keys = hk_check_indexer_cache(call, name, cache, has_rows);
    HK_REQUIRE(call, keys.given.format != HIPKV_FORMAT_INDEXER_MXFP4_SCALES,
               "%s has only scales; expected their codes, with it as scale_cache", name);
    if (keys.given.format != HIPKV_FORMAT_INDEXER_MXFP4_CODES) {
        HK_REQUIRE(call, !scale_cache,
                   "scale_cache is set; expected null, since %s has its own scales", name);
        return keys;
    }
    const hk_cache scales = hk_check_indexer_cache(call, "scale_cache", scale_cache, has_rows);
    hk_check_field(call, "scale_cache", "format", scales.given.format,
                   HIPKV_FORMAT_INDEXER_MXFP4_SCALES, HIPKV_FORMAT_INDEXER_MXFP4_SCALES);
    hk_check_field(call, "scale_cache", "page_size", scales.given.page_size, keys.given.page_size,
                   keys.given.page_size);
    hk_check_field(call, "scale_cache", "num_pages", scales.given.num_pages, keys.given.num_pages,
                   keys.given.num_pages);
    keys.view.scales = scales.view.scales;
    keys.view.scale_rows = scales.view.scale_rows;
    return keys;
}

hk_key_view hk_key_view_of(const hk_cache *cache) {
    return (hk_key_view){.data = cache->view.data,
                         .scales = cache->view.scales,
                         .rows = cache->view.rows,
                         .scale_rows = cache->view.scale_rows,
                         .element_stride = 1,
                         .dtype = cache->given.dtype,
                         .tile_rows = cache->format->shuffled_rows,
                         .is_aligned = cache->view.is_aligned,
                         .width = cache->view.width};
}

int32_t hk_check_indexer_width(hk_call *call, const char *name, const hipkv_tensor *tensor,
                               int rank) {
    const int64_t width = tensor->rank == rank ? tensor->shape[rank - 1] : 0;
    const bool is_narrow = width == HIPKV_INDEXER_DIM / 2 || width == HIPKV_INDEXER_DIM / 4;
    HK_SUPPORT(call, width <= 0 || is_narrow || width == HIPKV_INDEXER_DIM,
               "%s has a width of %" PRId64 "; expected 32, 64 or 128", name, width);
    return is_narrow ? (int32_t)width : HIPKV_INDEXER_DIM;
}

hipkv_scaling hk_check_indexer_scaling(hk_call *call, hipkv_scaling given, hipkv_dtype dtype) {
    hipkv_scaling scaling =
        hk_check_scaling(call, given, dtype, hk_is_mxfp4(dtype) ? 0 : HK_VLLM_LEAST_AMAX);
    scaling.is_power_of_two |= hk_is_mxfp4(dtype);
    return scaling;
}

hk_view hk_check_key_scales(hk_call *call, const char *name, const hipkv_tensor *scales,
                            hipkv_dtype dtype, uint32_t usage, int64_t rows) {
    const bool is_mxfp4 = hk_is_mxfp4(dtype);
    return hk_check_tensor(call, name, scales, HK_TYPE(is_mxfp4 ? HIPKV_UINT8 : HIPKV_FP32) | usage,
                           is_mxfp4 ? HK_SHAPE(rows, HK_MXFP4_GROUPS) : HK_SHAPE(rows))
        .view;
}

/* Each of these two returns the most keys that a row can have. */
static int64_t check_paged(hk_call *call, const hipkv_indexer_keys *keys, int64_t rows,
                           hk_visible_keys *visible) {
    HK_REQUIRE(call, !hk_is_given(&keys->data) && !hk_is_given(&keys->scales),
               "keys has a cache; expected no data or scales with it");
    HK_SUPPORT(call, !hk_is_given(&keys->starts), "keys has a cache; expected no starts with it");
    const hk_cache cache =
        hk_check_key_cache(call, "keys.cache", keys->cache, keys->scale_cache, rows > 0);
    const int64_t requests =
        hk_is_given(&keys->requests) ? 0 : hk_count_requests(&visible->ranges, rows);
    visible->is_paged = true;
    visible->keys = hk_key_view_of(&cache);
    visible->table = hk_check_cache_table(call, "keys.table", keys->table, requests,
                                          cache.given.page_size, cache.given.num_pages);
    return (int64_t)visible->table.num_columns * cache.given.page_size;
}

static int64_t check_ragged(hk_call *call, const hipkv_indexer_keys *keys, int64_t rows,
                            hk_visible_keys *visible, int64_t *scale_stride) {
    HK_REQUIRE(call, !keys->table && !keys->scale_cache,
               "keys has no cache; expected no table or scale_cache without one");
    HK_SUPPORT(call, keys->pool_size <= 1, "keys has no cache; expected no pool_size without one");
    const bool is_mxfp4 = hk_is_mxfp4(keys->data.dtype) && hk_is_mxfp4(keys->scales.dtype);
    const int32_t width =
        is_mxfp4 ? HIPKV_INDEXER_DIM : hk_check_indexer_width(call, "keys.data", &keys->data, 2);
    const hk_tensor data = hk_check_tensor(
        call, "keys.data", &keys->data, is_mxfp4 ? HK_TYPE(HIPKV_UINT8) : HK_E4M3_TYPES,
        HK_SHAPE(HK_ANY, hk_code_columns(keys->data.dtype, width)));
    const hk_view scales =
        hk_check_key_scales(call, "keys.scales", &keys->scales, data.view.dtype, 0, data.shape[0]);
    *scale_stride = scales.strides[1];
    const int64_t stride = data.view.strides[0];
    visible->keys =
        (hk_key_view){.data = data.view.data,
                      .scales = scales.data,
                      .rows = hipkv_addressing_of(1, stride, stride),
                      .scale_rows = hipkv_addressing_of(1, scales.strides[0], scales.strides[0]),
                      .element_stride = data.view.strides[1],
                      .dtype = data.view.dtype,
                      .is_aligned = data.view.is_packed,
                      .width = width};
    visible->ranges.starts = hk_check_index_vector(call, "keys.starts", &keys->starts, HK_OPTIONAL,
                                                   hk_count_requests(&visible->ranges, rows));
    return data.shape[0];
}

hk_visible_keys hk_check_visible_keys(hk_call *call, const hipkv_indexer_keys *keys, int64_t rows,
                                      int64_t most_keys, int64_t *scale_stride) {
    *scale_stride = 1;
    hipkv_indexer_keys given;
    hk_read_struct(call, "keys", &given, sizeof given, keys);
    hk_check_flags(call, "keys.flags", given.flags, 0);
    hk_visible_keys visible = {.ranges =
                                   hk_check_ranges(call, rows, given.rows_per_request, "", 0)};
    const int64_t columns =
        hk_min(most_keys, given.cache ? check_paged(call, &given, rows, &visible)
                                      : check_ragged(call, &given, rows, &visible, scale_stride));
    hk_check_size(call, "the most keys in a row", columns, 0, HIPKV_MAX_SCORES);
    visible.ranges.columns = call->status ? 0 : (int32_t)columns;
    hk_check_token_ends(call, &visible.ranges, rows, &given.ends, &given.positions,
                        given.pool_size ? given.pool_size : 1);
    visible.requests = hk_check_index_vector(call, "keys.requests", &given.requests, HK_OPTIONAL,
                                             hk_count_requests(&visible.ranges, rows));
    return visible;
}
