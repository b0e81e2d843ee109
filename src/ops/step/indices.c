#include <hipkv/indices.h>
#include <inttypes.h>
#include <string.h>

#include "core/block_table.h"
#include "core/cache.h"
#include "params/step/index_to_slot.h"
#include "params/step/kpool_fit.h"
#include "params/step/row_offsets.h"

/* What listed indices and windows have in common. */
static hk_index_to_slot_params check_mapping(hk_call *call, const hipkv_index_to_slot_args *args,
                                             int64_t rows) {
    hk_index_to_slot_params params = {.rows = hk_check_rows(call, rows, args->live_count),
                                      .compacts = (args->flags & HIPKV_SLOTS_COMPACT) != 0};
    params.table =
        hk_check_block_table(call, "table", args->table, hk_is_given(&args->requests) ? 0 : rows);
    params.requests = hk_check_index_vector(call, "requests", &args->requests, HK_OPTIONAL, rows);
    params.counts =
        hk_check_index_vector(call, "counts", &args->counts, HK_OPTIONAL | HK_OUTPUT, rows);
    return params;
}

hipkv_status hipkv_index_to_slot(const hipkv_index_to_slot_args *given,
                                 const hipkv_launch *launch) {
    hipkv_index_to_slot_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_SLOTS_COMPACT, launch);
    const hk_tensor indices =
        hk_check_tensor(&call, "indices", &args.indices, HK_INDEX_TYPES, HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t rows = indices.shape[0], width = indices.shape[1];
    hk_index_to_slot_params params = check_mapping(&call, &args, rows);
    if (rows > 0)
        params.indptr = hk_check_index_vector(&call, "indptr", &args.indptr, HK_OPTIONAL, rows + 1);
    const hk_tensor slots =
        hk_check_tensor(&call, "slots", &args.slots, HK_INDEX_TYPES | HK_OUTPUT,
                        hk_is_given(&args.indptr) ? HK_SHAPE(HK_ANY) : HK_SHAPE(rows, width));
    params.indices = indices.view;
    params.slots = slots.view;
    params.width = (int32_t)width;
    params.total = (int32_t)slots.shape[0];
    hk_launch(&call, &hk_index_to_slot_kernel, rows, &params);
    return hk_end(&call);
}

hipkv_status hipkv_window_slots(const hipkv_window_slots_args *given, const hipkv_launch *launch) {
    hipkv_window_slots_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_SLOTS_COMPACT, launch);
    const hk_tensor slots = hk_check_tensor(&call, "slots", &args.slots, HK_INDEX_TYPES | HK_OUTPUT,
                                            HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t rows = slots.shape[0];
    const hipkv_index_to_slot_args common = {.flags = args.flags,
                                             .table = args.table,
                                             .requests = args.requests,
                                             .counts = args.counts,
                                             .live_count = args.live_count};
    hk_index_to_slot_params params = check_mapping(&call, &common, rows);
    hk_check_size(&call, "compression", args.compression, 0, INT32_MAX);
    params.indices = hk_check_index_vector(&call, "positions", &args.positions, 0, rows);
    params.starts = hk_check_index_vector(&call, "starts", &args.starts, HK_OPTIONAL, rows);
    params.ends = hk_check_index_vector(&call, "ends", &args.ends, HK_OPTIONAL, rows);
    params.slots = slots.view;
    params.width = (int32_t)slots.shape[1];
    params.compression = hk_divisor_of(call.status ? 0 : args.compression);
    hk_launch(&call, &hk_window_slots_kernel, rows, &params);
    return hk_end(&call);
}

hipkv_status hipkv_kpool_fit(const hipkv_kpool_fit_args *given, const hipkv_launch *launch) {
    hipkv_kpool_fit_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor indices =
        hk_check_tensor(&call, "indices", &args.indices, HK_INDEX_TYPES, HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t rows = indices.shape[0], width = indices.shape[1], topk = args.topk_tokens;
    hk_check_size(&call, "topk_tokens", topk, 1, INT32_MAX);
    HK_REQUIRE(&call, width >= topk,
               "indices has %" PRId64 " columns; expected at least topk_tokens, %" PRId64, width,
               topk);
    if (call.status || (width == topk && !hk_is_given(&args.out)))
        return hk_end(&call);
    const hk_tensor out =
        hk_check_tensor(&call, "out", &args.out, HK_SAME_TYPE(indices.view.dtype) | HK_OUTPUT,
                        HK_SHAPE(rows, topk));
    HK_SUPPORT(&call, width > topk || !memcmp(&out.view, &indices.view, sizeof out.view),
               "out is a tensor of its own; expected none, or indices, which already fits");
    const hk_kpool_fit_params params = {
        .rows = hk_check_rows(&call, rows, args.live_count),
        .indices = indices.view,
        .out = out.view,
        .width = (int32_t)width,
        .topk = (int32_t)topk,
        .is_packed = indices.view.is_packed && out.view.is_packed &&
                     out.view.dtype == HIPKV_INT32 && topk % 4 == 0,
    };
    hk_launch(&call, &hk_kpool_fit_kernel, width > topk ? rows : 0, &params);
    return hk_end(&call);
}

hipkv_status hipkv_row_offsets(const hipkv_row_offsets_args *given, const hipkv_launch *launch) {
    hipkv_row_offsets_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor slots =
        hk_check_tensor(&call, "slots", &args.slots, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t rows = slots.shape[0];
    const hk_tensor offsets = hk_check_tensor(&call, "offsets", &args.offsets,
                                              HK_TYPE(HIPKV_INT64) | HK_OUTPUT, HK_SHAPE(rows));
    const hk_cache cache = hk_check_cache(&call, "cache", args.cache, HK_ALL_TYPES, false);
    if (call.status)
        return hk_end(&call);
    const hk_row_offsets_params params = {
        .rows = hk_check_rows(&call, rows, args.live_count),
        .slots = slots.view,
        .offsets = offsets.view,
        .addressing = hipkv_addressing_of(cache.given.page_size, cache.given.page_stride,
                                          cache.given.row_stride),
        .num_slots = cache.view.num_slots,
    };
    hk_launch(&call, &hk_row_offsets_kernel, hk_ceil_div(rows, HK_ROW_OFFSETS_THREADS), &params);
    return hk_end(&call);
}
