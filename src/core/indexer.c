#include "core/indexer.h"

#include <inttypes.h>

hk_key_view hk_key_view_of(const hk_cache *cache) {
    return (hk_key_view){.data = cache->view.data,
                         .scales = cache->view.scales,
                         .rows = cache->view.rows,
                         .scale_rows = cache->view.scale_rows,
                         .element_stride = 1,
                         .dtype = cache->given.dtype,
                         .is_shuffled = cache->format->shuffled_rows > 0,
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
    return hk_check_scaling(call, given, dtype, HK_VLLM_LEAST_AMAX);
}

/* Each of these two returns the most keys that a row can have. */
static int64_t check_paged(hk_call *call, const hipkv_indexer_keys *keys, int64_t rows,
                           hk_visible_keys *visible) {
    HK_REQUIRE(call, !hk_is_given(&keys->data) && !hk_is_given(&keys->scales),
               "keys has a cache; expected no data or scales with it");
    HK_SUPPORT(call, !hk_is_given(&keys->starts), "keys has a cache; expected no starts with it");
    const hk_cache cache = hk_check_indexer_cache(call, "keys.cache", keys->cache, rows > 0);
    const int64_t requests =
        hk_is_given(&keys->requests) ? 0 : hk_count_requests(&visible->ranges, rows);
    visible->is_paged = true;
    visible->keys = hk_key_view_of(&cache);
    visible->table = hk_check_cache_table(call, "keys.table", keys->table, requests,
                                          cache.given.page_size, cache.given.num_pages);
    return (int64_t)visible->table.num_columns * cache.given.page_size;
}

static int64_t check_ragged(hk_call *call, const hipkv_indexer_keys *keys, int64_t rows,
                            hk_visible_keys *visible) {
    HK_REQUIRE(call, !keys->table, "keys has no cache; expected no table without one");
    HK_SUPPORT(call, keys->pool_size <= 1, "keys has no cache; expected no pool_size without one");
    const int32_t width = hk_check_indexer_width(call, "keys.data", &keys->data, 2);
    const hk_tensor data =
        hk_check_tensor(call, "keys.data", &keys->data, HK_E4M3_TYPES, HK_SHAPE(HK_ANY, width));
    const hk_view scales = hk_check_tensor(call, "keys.scales", &keys->scales, HK_TYPE(HIPKV_FP32),
                                           HK_SHAPE(data.shape[0]))
                               .view;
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
                                      int64_t most_keys) {
    hipkv_indexer_keys given;
    hk_read_struct(call, "keys", &given, sizeof given, keys);
    hk_check_flags(call, "keys.flags", given.flags, 0);
    hk_visible_keys visible = {.ranges =
                                   hk_check_ranges(call, rows, given.rows_per_request, "", 0)};
    const int64_t columns =
        hk_min(most_keys, given.cache ? check_paged(call, &given, rows, &visible)
                                      : check_ragged(call, &given, rows, &visible));
    hk_check_size(call, "the most keys in a row", columns, 0, HIPKV_MAX_SCORES);
    visible.ranges.columns = call->status ? 0 : (int32_t)columns;
    hk_check_token_ends(call, &visible.ranges, rows, &given.ends, &given.positions,
                        given.pool_size ? given.pool_size : 1);
    visible.requests = hk_check_index_vector(call, "keys.requests", &given.requests, HK_OPTIONAL,
                                             hk_count_requests(&visible.ranges, rows));
    return visible;
}
