// The key source of shared keys: a group attends to the union of its tokens' lists.
#ifndef HK_KERNELS_ATTENTION_SOURCES_UNITED_H
#define HK_KERNELS_ATTENTION_SOURCES_UNITED_H

#include "kernels/attention/sources/listed.h"
#include "params/attention/unite_keys.h"

namespace hipkv {

HK_DEVICE int32_t union_mark(int tokens, int token_runs) {
    return HK_UNION_MARK + (tokens << 8) + token_runs;
}

HK_DEVICE int32_t union_capacity(const hk_view &unions, int tokens) {
    const auto words = (uint32_t)lesser<int64_t>(tokens * (unions.strides[0] / 4), INT32_MAX);
    return (int32_t)((words - HK_UNION_HEADER_WORDS) / 5 * 4);
}

// Counted in words from the header's end.
HK_DEVICE uint32_t union_slot_word(uint32_t position) {
    return position + position / 4;
}

HK_DEVICE uint32_t slot_to_mask_words(uint32_t position) {
    return 4 - position % 4;
}

// It has no tokens unless each of its lists has a union, and those are worth it.
HK_DEVICE group_keys united_keys_of(const hk_attention_params &params, int32_t group) {
    const int32_t token = group * params.union_tokens.value;
    const auto tokens =
        (int32_t)lesser<int64_t>(params.rows.count - token, params.union_tokens.value);
    bool is_united = token + tokens <= live_rows(params.rows);
    int32_t lengths[2] = {};
    float spare = 0;
    for_each<2>([&](int list) {
        if (list >= params.num_lists)
            return;
        const auto header = load<hk_union_header>(element_at(params.unions[list], token));
        is_united &=
            header.mark == union_mark(tokens, params.token_runs.value) && header.token == token &&
            (uint32_t)header.length <= (uint32_t)union_capacity(params.unions[list], tokens);
        lengths[list] = header.length;
        spare += params.most_union_share * (float)header.listed - (float)header.length;
    });
    if (!is_united || spare < 0)
        return without_keys(token, 0, token);
    group_keys keys = without_keys(token, tokens, token);
    keys.first = {HK_UNION_HEADER_WORDS, lengths[0]};
    keys.second = {HK_UNION_HEADER_WORDS, lengths[1]};
    return with_tiles(keys, params.schedule.log2_tile_keys);
}

} // namespace hipkv

#endif
