#include "ops/attention/queries.h"
#include "ops/attention/schedule.h"

typedef struct key_names {
    const char *keys, *flags, *cache, *slots, *lengths, *indptr;
} key_names;
#define KEY_NAMES(keys)                                                                            \
    ((key_names){keys, keys ".flags", keys ".cache", keys ".slots", keys ".lengths",               \
                 keys ".indptr"})

static hipkv_cache check_keys(hk_call *call, key_names names, const hipkv_keys *given,
                              const hk_attention_params *params, hk_key_list *list) {
    const int64_t rows = params->rows.count;
    hipkv_keys keys;
    hk_read_struct(call, names.keys, &keys, sizeof keys, given);
    hk_check_flags(call, names.flags, keys.flags, 0);
    const hk_cache cache = hk_check_attention_cache(call, names.cache, keys.cache, params);
    list->cache = cache.view;
    list->entry_bound = cache.view.num_slots;
    list->is_ragged = hk_is_given(&keys.indptr);

    const hk_tensor slots =
        hk_check_tensor(call, names.slots, &keys.slots, HK_INDEX_TYPES,
                        list->is_ragged ? HK_SHAPE(HK_ANY) : HK_SHAPE(rows, HK_ANY));
    list->entries = slots.view;
    list->width = (int32_t)slots.shape[list->is_ragged ? 0 : 1];
    if (list->is_ragged) {
        HK_REQUIRE(call, !hk_is_given(&keys.lengths), "%s is set; expected it left out beside %s",
                   names.lengths, names.indptr);
        list->entries.strides[1] = slots.view.strides[0];
        list->entries.strides[0] = 0;
        /* With no rows, indptr may be empty too. */
        const hk_shape shape = HK_SHAPE(rows ? rows + 1 : HK_ANY);
        list->bounds =
            hk_check_tensor(call, names.indptr, &keys.indptr, HK_INDEX_TYPES, shape).view;
    } else {
        list->bounds = hk_check_tensor(call, names.lengths, &keys.lengths,
                                       HK_INDEX_TYPES | HK_OPTIONAL, HK_SHAPE(rows))
                           .view;
    }
    return cache.given;
}

static void check_extra_keys(hk_call *call, const hipkv_keys *keys, const hipkv_cache *first,
                             hk_attention_params *params) {
    const hipkv_cache second =
        check_keys(call, KEY_NAMES("extra_keys"), keys, params, &params->lists[1]);
    if (second.format != first->format || second.nope_dim != first->nope_dim ||
        second.rope_dim != first->rope_dim ||
        hk_dtype_bytes(second.dtype) != hk_dtype_bytes(first->dtype))
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                "extra_keys.cache is format %d, %s, %d + %d; expected the format, element size and "
                "widths of keys.cache: format %d, %s, %d + %d",
                second.format, hipkv_dtype_name(second.dtype), second.nope_dim, second.rope_dim,
                first->format, hipkv_dtype_name(first->dtype), first->nope_dim, first->rope_dim);
    params->num_lists = 2;
    /* The gather takes one path for both. */
    params->lists[1].cache.is_aligned &= params->lists[0].cache.is_aligned;
    params->lists[0].cache.is_aligned = params->lists[1].cache.is_aligned;
}

hipkv_status hipkv_sparse_mla(const hipkv_sparse_mla_args *given, const hipkv_launch *launch) {
    hipkv_sparse_mla_args args;
    hk_call call =
        HK_BEGIN(args, given,
                 HIPKV_SPARSE_MLA_BATCH_INVARIANT | HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE, launch);
    hk_attention_params params = hk_check_attention_output(&call, &args);
    const hipkv_cache cache =
        check_keys(&call, KEY_NAMES("keys"), args.keys, &params, &params.lists[0]);
    if (args.extra_keys)
        check_extra_keys(&call, args.extra_keys, &cache, &params);
    hk_check_attention_queries(&call, &args, &cache, &params);
    hk_run_attention(&call, &args, &params);
    return hk_end(&call);
}
