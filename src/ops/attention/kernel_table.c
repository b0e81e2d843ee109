#include "ops/attention/kernel_table.h"

#include <hipkv/attention.h>

#include "core/call.h"

hk_attention_kernel *const hk_attention_variants[] = {
#define HK_VARIANT(name) hk_sparse_mla_##name,
#include "params/attention/variants.def"
    NULL};

/* Where a codec takes a 16-bit tail after a row's codes, it has 64 elements. */
static uint32_t storage_of(const hk_cache_view *cache) {
    const int32_t tail = cache->width - cache->code_width;
    const int32_t group_width = 1 << cache->log2_group_width;
    if (cache->code_width == 0)
        return HK_STORED_16BIT;
    if (tail == 0 && (cache->scale_type == HK_SCALE_NONE || cache->scale_type == HK_SCALE_TENSOR))
        return HK_STORED_FP8;
    if (hk_is_microscaled(cache))
        return HK_STORED_MICROSCALED;
    if ((tail == 64 || tail == 0) && cache->scale_type == HK_SCALE_FP32 && group_width == 128)
        return HK_STORED_FP8_FP32_PER_128;
    if (tail == 64 && cache->scale_type == HK_SCALE_E8M0 && group_width == 64 &&
        cache->offset_16bit == cache->code_width)
        return HK_STORED_FP8_E8M0_PER_64;
    return HK_STORED_OTHERWISE;
}

static bool is_exact_in_bf16(const hk_cache_view *cache) {
    return cache->scale_type != HK_SCALE_TENSOR && cache->scale_type != HK_SCALE_FP32;
}

static uint32_t storage_of_lists(const hk_attention_params *params) {
    const hk_cache_view *first = &params->lists[0].cache,
                        *last = &params->lists[params->num_lists - 1].cache;
    return storage_of(first) == storage_of(last) ? storage_of(first) : HK_STORED_UNLIKE;
}

bool hk_attention_reads_both(const hk_attention_params *params) {
    const hk_key_list *lists = params->lists;
    return storage_of_lists(params) != HK_STORED_UNLIKE ||
           (params->out.dtype == HIPKV_BF16 && lists[0].cache.width == HK_MICROSCALED_WIDTH &&
            is_exact_in_bf16(&lists[0].cache) && is_exact_in_bf16(&lists[1].cache));
}

static bool has_alike_e4m3(const hk_attention_params *params) {
    const hk_cache_view *first = &params->lists[0].cache, *second = &params->lists[1].cache;
    if (first->code_dtype == HIPKV_FP8_E5M2)
        return false;
    return params->num_lists == 1 ||
           (first->code_dtype == second->code_dtype && first->scale_type != HK_SCALE_TENSOR &&
            second->scale_type != HK_SCALE_TENSOR);
}

static uint32_t conditions_of(const hk_device *device, const hk_attention_params *params) {
    const hipkv_dtype native = hk_traits_of(device->target).native_fp8;
    const bool has_fnuz = params->lists[0].cache.code_dtype == HIPKV_FP8_E4M3_FNUZ ||
                          params->lists[1].cache.code_dtype == HIPKV_FP8_E4M3_FNUZ;
    const uint32_t caches =
        (has_alike_e4m3(params) ? HK_IF_ALIKE_E4M3 : 0) |
        (!has_fnuz || native == HIPKV_FP8_E4M3_FNUZ ? HK_IF_NO_FOREIGN_FNUZ : 0);
    for (int i = 0; i < params->num_lists; i++)
        if (params->lists[i].cache.code_dtype != native)
            return caches;
    const bool has_products =
        params->allows_fp8_products && params->num_lists == 1 && params->q.dtype == native;
    return caches | HK_IF_NATIVE_CODES | (has_products ? HK_IF_FP8_PRODUCTS : 0);
}

hk_attention_features hk_attention_needs(const hk_device *device,
                                         const hk_attention_params *params) {
    const hk_cache_view *cache = &params->lists[0].cache;
    return (hk_attention_features){.targets = device->target,
                                   .storages = storage_of_lists(params),
                                   .conditions = conditions_of(device, params),
                                   .out_dtype = params->out.dtype,
                                   .key_width = cache->width};
}

bool hk_attention_runs_on(const hk_attention_kernel *kernel, const hk_device *device) {
    return (kernel->supports.targets & device->target) &&
           kernel->kernel.shared_bytes <= device->shared_bytes;
}

bool hk_attention_supports(const hk_attention_kernel *kernel, const hk_device *device,
                           const hk_attention_features *needs) {
    const hk_attention_features *has = &kernel->supports;
    return hk_attention_runs_on(kernel, device) && (has->storages & needs->storages) &&
           !(has->conditions & ~needs->conditions) &&
           (!has->out_dtype || has->out_dtype == needs->out_dtype) &&
           (!has->key_width || has->key_width == needs->key_width);
}

bool hk_attention_is_available(const hk_attention_kernel *variant, const hk_device *device) {
    for (; variant->kernel.name; variant++)
        if (hk_attention_runs_on(variant, device))
            return true;
    return false;
}

int32_t hk_attention_most_tile_rows(const hk_device *device) {
    int32_t rows = 0;
    for (hk_attention_kernel *const *variant = hk_attention_variants; *variant; variant++)
        if ((*variant)->cost.tile_rows > rows && hk_attention_is_available(*variant, device))
            rows = (*variant)->cost.tile_rows;
    return rows;
}

const char *hipkv_sparse_mla_variant(int32_t index) {
    hk_call call = {.operation = __func__};
    const hk_device *device = hk_current_device(&call);
    for (hk_attention_kernel *const *variant = hk_attention_variants;
         device && *variant && index >= 0; variant++)
        if (hk_attention_is_available(*variant, device) && index-- == 0)
            return (*variant)->kernel.name;
    return NULL;
}
