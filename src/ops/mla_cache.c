#include <hipkv/mla_cache.h>

#include "core/cache.h"
#include "kernels/mla_copy.h"

/* What set and get have in common. `usage` says whether nope and rope are outputs. */
static hk_mla_copy_params check_copy(hk_call *call, const hipkv_mla_get_args *args,
                                     uint32_t usage) {
    const hk_tensor slots =
        hk_check_tensor(call, "slots", &args->slots, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t rows = slots.shape[0];
    const hk_cache cache = hk_check_cache(call, "cache", args->cache, HK_ALL_TYPES, rows > 0);
    if (cache.given.format != HIPKV_FORMAT_PLAIN)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "cache.format is %d; expected HIPKV_FORMAT_PLAIN",
                cache.given.format);
    const uint32_t allowed = HK_TYPE(cache.given.dtype) | usage;
    const int32_t nope_dim = cache.given.nope_dim, rope_dim = cache.given.rope_dim;
    const hk_tensor nope =
        hk_check_tensor(call, "nope", &args->nope, allowed, HK_SHAPE(HK_AT_LEAST(rows), nope_dim));
    const hk_tensor rope =
        hk_check_tensor(call, "rope", &args->rope, allowed | (rope_dim ? 0 : HK_OPTIONAL),
                        HK_SHAPE(HK_AT_LEAST(rows), rope_dim));

    const int element_bytes = hk_dtype_bytes(cache.given.dtype);
    const int32_t nope_bytes = nope_dim * element_bytes;
    return (hk_mla_copy_params){
        .rows = hk_check_rows(call, rows, args->live_count),
        .slots = slots.view,
        .nope = nope.view,
        .rope = rope.view,
        .cache = cache.view.data,
        .cache_rows = cache.view.rows,
        .num_slots = cache.view.num_slots,
        .log2_lanes = hk_copy_log2_lanes(cache.row_bytes),
        .nope_bytes = nope_bytes,
        .row_bytes = cache.row_bytes,
        .element_bytes = element_bytes,
        .is_packed = cache.view.is_aligned && nope.view.is_packed &&
                     (!rope_dim || rope.view.is_packed) && (nope_bytes | cache.row_bytes) % 16 == 0,
    };
}

hipkv_status hipkv_mla_set(const hipkv_mla_set_args *given, const hipkv_launch *launch) {
    hipkv_mla_set_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_WRITE_SKIP_RESERVED, launch);
    const hipkv_mla_get_args common = {.cache = args.cache,
                                       .slots = args.slots,
                                       .nope = args.nope,
                                       .rope = args.rope,
                                       .live_count = args.live_count};
    hk_mla_copy_params params = check_copy(&call, &common, 0);
    params.reserved_slot = hk_check_reserved_slot(&call, args.flags, args.reserved_slot);
    hk_launch(&call, &hk_mla_set_kernel, hk_copy_blocks(params.rows.count, params.log2_lanes),
              &params);
    return hk_end(&call);
}

hipkv_status hipkv_mla_get(const hipkv_mla_get_args *given, const hipkv_launch *launch) {
    hipkv_mla_get_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_mla_copy_params params = check_copy(&call, &args, HK_OUTPUT);
    hk_launch(&call, &hk_mla_get_kernel, hk_copy_blocks(params.rows.count, params.log2_lanes),
              &params);
    return hk_end(&call);
}
