#include <hipkv/block_table.h>
#include <inttypes.h>

#include "core/tensor.h"
#include "params/step/split_pages.h"

/* All but the output. */
static hk_split_pages_params check_split(hk_call *call, const hk_tensor *pages, int64_t factor,
                                         int32_t num_heads, const int32_t *live_count) {
    const int64_t columns = pages->shape[1];
    hk_check_size(call, "factor", factor, 1, INT32_MAX / hk_max(hk_max(columns, num_heads), 1));
    if (call->status)
        return (hk_split_pages_params){0};
    return (hk_split_pages_params){
        .rows = hk_check_rows(call, pages->shape[0], live_count),
        .pages = pages->view,
        .factor = hk_divisor_of(factor),
        .num_heads = num_heads,
        .num_pages = (int32_t)(INT32_MAX / (factor * num_heads)),
        .entries = (int32_t)(columns * factor),
    };
}

hipkv_status hipkv_split_pages(const hipkv_split_pages_args *given, const hipkv_launch *launch) {
    hipkv_split_pages_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor pages =
        hk_check_tensor(&call, "pages", &args.pages, HK_INDEX_TYPES, HK_SHAPE(HK_ANY, HK_ANY));
    hk_split_pages_params params = check_split(&call, &pages, args.factor, 1, args.live_count);
    const hk_tensor out = hk_check_tensor(&call, "out", &args.out, HK_INDEX_TYPES | HK_OUTPUT,
                                          HK_SHAPE(pages.shape[0], params.entries));
    params.out = out.view;
    params.blocks_per_row = (int32_t)hk_ceil_div(params.entries, HK_SPLIT_RUN);
    hk_launch(&call, &hk_split_pages_kernel, params.rows.count * params.blocks_per_row, &params);
    return hk_end(&call);
}

static int64_t least_factor(int64_t columns) {
    int64_t factor = 1;
    while (columns * factor % HK_TRANSFORM_PARTITIONS)
        factor *= 2;
    return factor;
}

hipkv_status hipkv_block_table_transform(const hipkv_block_table_transform_args *given,
                                         const hipkv_launch *launch) {
    enum { PARTITIONS = HK_TRANSFORM_PARTITIONS };
    hipkv_block_table_transform_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor pages =
        hk_check_tensor(&call, "pages", &args.pages, HK_INDEX_TYPES, HK_SHAPE(HK_ANY, HK_ANY));
    const int32_t num_heads = args.num_heads ? args.num_heads : 1;
    const int64_t factor = args.factor ? args.factor : least_factor(pages.shape[1]);
    hk_check_size(&call, "num_heads", num_heads, 1, INT32_MAX);
    hk_check_range(&call, "head", args.head, 0, (int64_t)num_heads - 1);
    hk_split_pages_params params = check_split(&call, &pages, factor, num_heads, args.live_count);
    HK_REQUIRE(&call, params.entries % PARTITIONS == 0,
               "factor is %" PRId64 ", for %" PRId64
               " pages in a tile; expected their product to be a multiple of %d",
               factor, pages.shape[1], PARTITIONS);
    const int64_t tiles = hk_ceil_div(pages.shape[0], PARTITIONS) * PARTITIONS;
    const hk_tensor out = hk_check_tensor(&call, "out", &args.out, HK_TYPE(HIPKV_INT32) | HK_OUTPUT,
                                          HK_SHAPE(params.entries / PARTITIONS, PARTITIONS, tiles));
    params.out = out.view;
    params.head = args.head;
    params.blocks_per_row = params.entries / HK_TRANSFORM_SQUARE;
    hk_launch(&call, &hk_block_table_transform_kernel,
              tiles / HK_TRANSFORM_SQUARE * params.blocks_per_row, &params);
    return hk_end(&call);
}
