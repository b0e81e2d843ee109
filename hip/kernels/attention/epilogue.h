// The epilogue of a main loop. A split that is the whole row goes to the caller, divided by its
// row_sum. Any other leaves its accumulators in the workspace, for the combine kernel.
#ifndef HK_KERNELS_ATTENTION_EPILOGUE_H
#define HK_KERNELS_ATTENTION_EPILOGUE_H

#include "device/formats/16bit.h"
#include "kernels/attention/inverse_rope.h"
#include "kernels/attention/narrow_partials.h"
#include "kernels/attention/query_tile.h"
#include "kernels/attention/softmax.h"

namespace hipkv {

HK_DEVICE int64_t partial_index(const hk_attention_params &params, query_row row) {
    return (int64_t)row.partial * params.heads + row.head;
}

HK_DEVICE void store_lse(const hk_attention_params &params, query_row row,
                         const hk_softmax &softmax) {
    if (params.lse.data)
        store(element_at(params.lse, row.token, row.head),
              softmax.exact_sum == 0 ? params.empty_lse
                                     : (softmax.row_max + fast_log2(softmax.exact_sum)) * LN_2);
    if (params.max_logit.data)
        store(element_at(params.max_logit, row.token, row.head), softmax.max_score * LN_2);
}

// One thread of each row calls this.
HK_DEVICE void store_softmax(const hk_attention_params &params, query_row row,
                             const hk_softmax &softmax) {
    if (row.head >= params.heads)
        return;
    if (row.partial >= 0)
        params.partial_softmaxes[partial_index(params, row)] = softmax;
    else
        store_lse(params, row, softmax);
}

template <int COUNT>
HK_DEVICE auto scale_and_pack(hipkv_dtype dtype, const packet<float, COUNT> &acc_o, float factor) {
    packet<uint32_t, COUNT / 2> bits;
    UNROLL
    for (int i = 0; i < COUNT / 2; i++)
        bits.at[i] = pack_16bit(dtype, acc_o.at[2 * i] * factor, acc_o.at[2 * i + 1] * factor);
    return bits;
}

// Where a row's accumulators go.
struct alignas(16) row_target {
    char *to; // null for a row of padding
    float factor;
};

HK_DEVICE row_target target_of(const hk_attention_params &params, query_row row,
                               const hk_softmax &softmax, float sink) {
    if (row.head >= params.heads)
        return {};
    if (row.partial < 0)
        return {element_at(params.out, row.token, row.head), output_factor(softmax, sink)};
    const int element_bytes = params.has_narrow_partials ? sizeof(uint16_t) : sizeof(float);
    return {static_cast<char *>(params.partial_o) +
                partial_index(params, row) * HK_MAX_VALUE_WIDTH * element_bytes,
            1};
}

using quad = packet<float, 4>;

// A lane's quads, which are STEP columns apart.
template <int STEP, int QUADS>
HK_DEVICE void store_o(const hk_attention_params &params, hipkv_dtype dtype, bool is_whole,
                       row_target target, int column, const quad (&acc_o)[QUADS]) {
    const auto for_each_quad = [&](auto store_one) {
        for_each<QUADS>([&](int i) { store_one(column + i * STEP, acc_o[i]); });
    };
    if (is_whole && __builtin_expect(params.out.is_packed, 1))
        for_each_quad([&](int first, const quad &four) {
            store(target.to + 2 * first, scale_and_pack(dtype, four, target.factor));
        });
    else if (!is_whole && __builtin_expect(!params.has_narrow_partials, 1))
        for_each_quad([&](int first, const quad &four) { store(target.to + 4 * first, four); });
    else if (!is_whole)
        for_each_quad([&](int first, const quad &four) {
            store(target.to + 2 * first, narrow_columns(four));
        });
    else
        for_each_quad([&](int first, const quad &four) {
            store_elements<uint16_t>(target.to + first * params.out.strides[2],
                                     params.out.strides[2], false,
                                     scale_and_pack(dtype, four, target.factor));
        });
}

} // namespace hipkv

#endif
