#include "ops/attention/keys.h"

#include "params/attention/unite_keys.h"

hipkv_keys hk_read_keys(hk_call *call, hk_key_names names, const hipkv_keys *given) {
    hipkv_keys keys;
    hk_read_struct(call, names.keys, &keys, sizeof keys, given);
    hk_check_flags(call, names.flags, keys.flags, HIPKV_KEYS_SHARED);
    hk_check_size(call, names.request_rows, keys.request_rows, 0, INT32_MAX);
    return keys;
}

hk_key_list hk_check_key_list(hk_call *call, hk_key_names names, const hipkv_keys *keys,
                              hk_cache_view cache, int64_t rows) {
    hk_key_list list = {cache, .entry_bound = cache.num_slots,
                        .is_ragged = hk_is_given(&keys->indptr)};
    const hk_tensor slots =
        hk_check_tensor(call, names.slots, &keys->slots, HK_INDEX_TYPES,
                        list.is_ragged ? HK_SHAPE(HK_ANY) : HK_SHAPE(rows, HK_ANY));
    list.entries = slots.view;
    list.width = (int32_t)slots.shape[list.is_ragged ? 0 : 1];
    if (list.is_ragged) {
        HK_REQUIRE(call, !hk_is_given(&keys->lengths), "%s is set; expected it left out beside %s",
                   names.lengths, names.indptr);
        list.entries.strides[1] = slots.view.strides[0];
        list.entries.strides[0] = 0;
        /* With no rows, indptr may be empty too. */
        const hk_shape shape = HK_SHAPE(rows ? rows + 1 : HK_ANY);
        list.bounds =
            hk_check_tensor(call, names.indptr, &keys->indptr, HK_INDEX_TYPES, shape).view;
    } else {
        list.bounds = hk_check_tensor(call, names.lengths, &keys->lengths,
                                      HK_INDEX_TYPES | HK_OPTIONAL, HK_SHAPE(rows))
                          .view;
    }
    return list;
}

hk_tensor hk_check_unions(hk_call *call, const char *name, const hipkv_tensor *unions,
                          uint32_t allowed, int64_t rows) {
    hk_tensor checked = hk_check_tensor(call, name, unions, HK_TYPE(HIPKV_INT32) | allowed,
                                        HK_SHAPE(rows, HK_AT_LEAST(HK_UNION_HEADER_WORDS)));
    const int64_t row_bytes = checked.shape[1] * (int64_t)sizeof(int32_t);
    HK_REQUIRE(call,
               checked.shape[0] == 0 ||
                   (checked.view.strides[1] == sizeof(int32_t) &&
                    (checked.shape[0] == 1 || checked.view.strides[0] == row_bytes)),
               "%s has gaps; expected a dense tensor", name);
    checked.view.strides[0] = row_bytes;
    return checked;
}
