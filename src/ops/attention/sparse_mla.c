#include "ops/attention/inverse_rope.h"
#include "ops/attention/kernel_table.h"
#include "ops/attention/keys.h"
#include "ops/attention/queries.h"
#include "ops/attention/schedule.h"
#include "ops/attention/shared_keys.h"

/* Adds a list to `params`, and to `sharing` what it asks for. */
static hipkv_cache check_keys(hk_call *call, hk_key_names names, const hipkv_keys *given, int list,
                              hk_attention_params *params, hk_sharing *sharing) {
    const int64_t rows = params->rows.count;
    const hipkv_keys keys = hk_read_keys(call, names, given);
    const hk_cache cache = hk_check_attention_cache(call, names.cache, keys.cache, params);
    params->lists[list] = hk_check_key_list(call, names, &keys, cache.view, rows);
    sharing->unions[list] =
        hk_check_unions(call, names.unions, &keys.unions, HK_OPTIONAL, rows).view;
    sharing->is_wanted |= (keys.flags & HIPKV_KEYS_SHARED) || hk_is_given(&keys.unions);
    sharing->request_rows = sharing->request_rows ? sharing->request_rows : keys.request_rows;
    return cache.given;
}

static void check_extra_keys(hk_call *call, const hipkv_keys *keys, const hipkv_cache *first,
                             hk_attention_params *params, hk_sharing *sharing) {
    const hipkv_cache second =
        check_keys(call, HK_KEY_NAMES("extra_keys"), keys, 1, params, sharing);
    HK_SUPPORT(call, second.nope_dim == first->nope_dim && second.rope_dim == first->rope_dim,
               "extra_keys.cache has rows of %d + %d; expected those of keys.cache, %d + %d",
               second.nope_dim, second.rope_dim, first->nope_dim, first->rope_dim);
    params->num_lists = 2;
    HK_SUPPORT(call, hk_attention_reads_both(params),
               "extra_keys.cache is format %d, %s, and keys.cache format %d, %s; expected unlike "
               "caches only with a bf16 out, rows of 512 elements and no fp32 scale",
               second.format, hipkv_dtype_name(second.dtype), first->format,
               hipkv_dtype_name(first->dtype));
    /* The gather takes one path for both. */
    params->lists[1].cache.is_aligned &= params->lists[0].cache.is_aligned;
    params->lists[0].cache.is_aligned = params->lists[1].cache.is_aligned;
}

hipkv_status hipkv_sparse_mla(const hipkv_sparse_mla_args *given, const hipkv_launch *launch) {
    hipkv_sparse_mla_args args;
    hk_call call = HK_BEGIN(args, given,
                            HIPKV_SPARSE_MLA_BATCH_INVARIANT | HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE |
                                HIPKV_SPARSE_MLA_FP8_PRODUCTS,
                            launch);
    hk_attention_params params = hk_check_attention_output(&call, &args);
    hk_sharing sharing = {0};
    const hipkv_cache cache =
        check_keys(&call, HK_KEY_NAMES("keys"), args.keys, 0, &params, &sharing);
    if (args.extra_keys)
        check_extra_keys(&call, args.extra_keys, &cache, &params, &sharing);
    hk_check_attention_queries(&call, &args, &cache, &params);
    params.angles = hk_check_inverse_rotation(&call, args.inverse_rotation, params.rows.count,
                                              params.value_width);
    hk_check_limit(&call, "the width of inverse_rotation.cos_sin", 2 * (int64_t)params.angles.pairs,
                   HIPKV_MAX_INVERSE_ROPE_DIM);
    params.has_angles = params.angles.pairs > 0;
    if (sharing.is_wanted)
        hk_run_shared_attention(&call, &args, &sharing, &params);
    else
        hk_run_attention(&call, &args, &params);
    return hk_end(&call);
}
