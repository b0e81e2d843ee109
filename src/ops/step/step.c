#include <hipkv/step.h>
#include <inttypes.h>

#include "core/block_table.h"
#include "params/step/advance_step.h"
#include "params/step/slice_table.h"
#include "params/step/slot_mapping.h"

hipkv_status hipkv_advance_step(const hipkv_advance_step_args *given, const hipkv_launch *launch) {
    hipkv_advance_step_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_ADVANCE_RESET_PADDING, launch);
    const bool has_columns = args.sampled.rank == 2;
    const hk_tensor sampled =
        hk_check_tensor(&call, "sampled", &args.sampled, HK_INDEX_TYPES,
                        has_columns ? HK_SHAPE(HK_ANY, HK_AT_LEAST(1)) : HK_SHAPE(HK_ANY));
    const int64_t queries = sampled.shape[0];
    const hk_tensor seq_lens =
        hk_check_tensor(&call, "seq_lens", &args.seq_lens, HK_INDEX_TYPES | HK_OUTPUT,
                        HK_SHAPE(HK_AT_LEAST(queries)));
    const int64_t requests = seq_lens.shape[0];
    const bool resets_padding = args.flags & HIPKV_ADVANCE_RESET_PADDING;
    hk_advance_step_params params = {
        .queries = hk_check_rows(&call, queries, args.live_count),
        .sampled = sampled.view,
        .seq_lens = seq_lens.view,
        .num_written = (int32_t)(resets_padding ? requests : queries),
        .most_accepted = has_columns ? (int32_t)sampled.shape[1] : INT32_MAX,
        .resets_padding = resets_padding,
    };
    params.table = hk_check_block_table(&call, "table", args.table, queries);
    params.accepted =
        hk_check_index_vector(&call, "accepted", &args.accepted, HK_OPTIONAL, queries);
    params.tokens = hk_check_index_vector(&call, "tokens", &args.tokens, HK_OUTPUT, requests);
    params.positions =
        hk_check_index_vector(&call, "positions", &args.positions, HK_OUTPUT, requests);
    params.slots = hk_check_index_vector(&call, "slots", &args.slots, HK_OUTPUT, requests);
    hk_launch(&call, &hk_advance_step_kernel, hk_ceil_div(params.num_written, HK_ADVANCE_THREADS),
              &params);
    return hk_end(&call);
}

hipkv_status hipkv_slot_mapping(const hipkv_slot_mapping_args *given, const hipkv_launch *launch) {
    hipkv_slot_mapping_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const bool has_slots = args.table || hk_is_given(&args.slots) || !hk_is_given(&args.positions);
    /* Its length is the count of tokens. */
    const hk_tensor first = hk_check_tensor(&call, has_slots ? "slots" : "positions",
                                            has_slots ? &args.slots : &args.positions,
                                            HK_INDEX_TYPES | HK_OUTPUT, HK_SHAPE(HK_ANY));
    const hk_tensor seq_lens =
        hk_check_tensor(&call, "seq_lens", &args.seq_lens, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t tokens = first.shape[0], requests = seq_lens.shape[0];
    hk_slot_mapping_params params = {
        .rows = hk_check_rows(&call, requests, args.live_count),
        .seq_lens = seq_lens.view,
        .num_tokens = (int32_t)tokens,
        .tokens_each = hk_divisor_of(requests ? tokens / requests : 0),
    };
    if (has_slots) {
        params.slots = first.view;
        params.table = hk_check_block_table(&call, "table", args.table, requests);
    }
    if (requests > 0) {
        params.query_indptr = hk_check_index_vector(&call, "query_indptr", &args.query_indptr,
                                                    HK_OPTIONAL, requests + 1);
        HK_REQUIRE(&call, hk_is_given(&args.query_indptr) || tokens % requests == 0,
                   "query_indptr is missing; expected it, since %" PRId64
                   " requests cannot share %" PRId64 " tokens equally",
                   requests, tokens);
    }
    params.positions =
        hk_check_index_vector(&call, "positions", &args.positions, HK_OUTPUT | HK_OPTIONAL, tokens);
    params.requests =
        hk_check_index_vector(&call, "requests", &args.requests, HK_OUTPUT | HK_OPTIONAL, tokens);
    const int64_t threads = tokens ? hk_max(tokens, requests) : 0;
    hk_launch(&call, &hk_slot_mapping_kernel, hk_ceil_div(threads, HK_SLOT_MAPPING_THREADS),
              &params);
    return hk_end(&call);
}

hipkv_status hipkv_slice_table(const hipkv_slice_table_args *given, const hipkv_launch *launch) {
    hipkv_slice_table_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor slots =
        hk_check_tensor(&call, "slots", &args.slots, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const hk_tensor slices = hk_check_tensor(&call, "slices", &args.slices,
                                             HK_INDEX_TYPES | HK_OUTPUT, HK_SHAPE(3, HK_ANY));
    hk_check_size(&call, "page_size", args.page_size, 1, HIPKV_MAX_SLOTS);
    hk_slice_table_params params = {
        .tokens = hk_check_rows(&call, slots.shape[0], args.live_count),
        .slots = slots.view,
        .slices = slices.view,
        .capacity = (int32_t)slices.shape[1],
        .page_size = hk_divisor_of(call.status ? 0 : args.page_size),
    };
    if (slots.shape[0] == 0 && !args.count.data)
        return hk_end(&call);
    params.count = hk_check_index_vector(&call, "count", &args.count, HK_OUTPUT, 1);
    hk_launch(&call, &hk_slice_table_kernel, 1, &params);
    hk_launch(&call, &hk_slice_lengths_kernel,
              hk_ceil_div(params.capacity, hk_slice_lengths_kernel.threads), &params);
    return hk_end(&call);
}
