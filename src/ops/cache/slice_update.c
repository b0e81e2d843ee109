#include <hipkv/slice_update.h>

#include "core/cache.h"
#include "params/cache/slice_update.h"

/* Lengths are on the device. A group for each row of the mean slice fills the GPU; a few times that
 * keeps a prefill's whole pages quick among a decode's single rows. */
static int choose_log2_groups(int64_t rows, int64_t slices, int32_t page_size) {
    const int64_t mean = hk_ceil_div(rows, hk_max(slices, 1));
    const int64_t wanted = hk_max(mean, hk_min(4 * mean, page_size));
    int log2_groups = 0;
    while (INT64_C(1) << log2_groups < wanted)
        log2_groups++;
    return log2_groups;
}

hipkv_status hipkv_slice_update(const hipkv_slice_update_args *given, const hipkv_launch *launch) {
    hipkv_slice_update_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor slices =
        hk_check_tensor(&call, "slices", &args.slices, HK_INDEX_TYPES, HK_SHAPE(3, HK_ANY));
    const int64_t count = slices.shape[1];
    const hk_cache cache = hk_check_cache(&call, "cache", args.cache, HK_ALL_TYPES, count > 0);
    if (cache.given.format != HIPKV_FORMAT_PLAIN)
        hk_fail(&call, HIPKV_ERROR_UNSUPPORTED, "cache.format is %d; expected HIPKV_FORMAT_PLAIN",
                cache.given.format);
    const hk_tensor source =
        hk_check_tensor(&call, "source", &args.source, HK_SAME_TYPE(cache.given.dtype),
                        HK_SHAPE(HK_ANY, cache.view.width));
    const hk_slice_update_params params = {
        .count = hk_check_rows(&call, count, args.live_count),
        .slices = slices.view,
        .source = source.view,
        .cache = cache.view.data,
        .cache_rows = cache.view.rows,
        .num_slots = cache.view.num_slots,
        .source_rows = (int32_t)source.shape[0],
        .width = cache.view.width,
        .element_bytes = hk_dtype_bytes(cache.given.dtype),
        .log2_lanes = hk_copy_log2_lanes(cache.row_bytes),
        .log2_groups = choose_log2_groups(source.shape[0], count, cache.given.page_size),
    };
    hk_launch(&call, &hk_slice_update_kernel,
              hk_copy_blocks(count << params.log2_groups, params.log2_lanes), &params);
    return hk_end(&call);
}
