// A group's keys, whichever their source.
#ifndef HK_KERNELS_ATTENTION_SOURCES_SOURCES_H
#define HK_KERNELS_ATTENTION_SOURCES_SOURCES_H

#include "kernels/attention/sources/paged.h"
#include "kernels/attention/sources/united.h"

namespace hipkv {

HK_DEVICE group_keys keys_of(const hk_attention_params &params, int32_t group) {
    if (__builtin_expect(params.source == HK_PAGED_KEYS, 0))
        return paged_keys_of(params, group);
    if (__builtin_expect(params.unions[0].data != nullptr, 0)) {
        const bool is_group = params.source == HK_UNITED_KEYS;
        const group_keys united = united_keys_of(
            params, is_group ? group : hk_divide(group, params.union_tokens).quotient);
        if (is_group)
            return united;
        if (united.tokens)
            return without_keys(group, 0, group);
    }
    return listed_keys_of(params, group);
}

} // namespace hipkv

#endif
