// Writing a span's result: to the caller if it is the whole row, else to the workspace.
#ifndef HK_DEVICE_ATTENTION_RESULTS_H
#define HK_DEVICE_ATTENTION_RESULTS_H

#include "device/attention/softmax.h"
#include "device/pieces.h"

namespace hipkv {

HK_DEVICE int64_t partial_index(const hk_attention_params &p, int32_t partial, int head) {
    return (int64_t)partial * p.heads + head;
}

HK_DEVICE void store_statistics(const hk_attention_params &p, int32_t row, int head,
                                const hk_softmax &softmax) {
    if (p.lse.data)
        store(element_at(p.lse, row, head),
              softmax.exact_sum == 0 ? p.empty_lse
                                     : (softmax.reference + fast_log2(softmax.exact_sum)) * LN_2);
    if (p.max_logit.data)
        store(element_at(p.max_logit, row, head), softmax.top * LN_2);
}

// One thread of each head calls this. Returns the factor to pass to store_sums.
HK_DEVICE float finish_head(const hk_attention_params &p, const hk_span &span, int head,
                            const hk_softmax &softmax, float sink) {
    if (head >= p.heads)
        return 0;
    if (span.partial >= 0) {
        p.partial_softmaxes[partial_index(p, span.partial, head)] = softmax;
        return 1;
    }
    store_statistics(p, span.row, head, softmax);
    return output_factor(softmax, sink);
}

template <int COUNT>
HK_DEVICE void store_output(const hk_attention_params &p, hipkv_dtype dtype, int32_t row, int head,
                            int column, const packet<float, COUNT> &sums, float factor) {
    packet<uint32_t, COUNT / 2> bits;
    UNROLL
    for (int i = 0; i < COUNT / 2; i++)
        bits.at[i] = pack_wide(dtype, sums.at[2 * i] * factor, sums.at[2 * i + 1] * factor);
    store_elements<uint16_t>(element_at(p.out, row, head, column), p.out.strides[2],
                             p.out.is_packed, bits);
}

template <int COUNT>
HK_DEVICE void store_sums(const hk_attention_params &p, hipkv_dtype dtype, const hk_span &span,
                          int head, int column, const packet<float, COUNT> &sums, float factor) {
    if (head >= p.heads)
        return;
    if (span.partial >= 0)
        store(p.partial_sums + partial_index(p, span.partial, head) * HK_VALUE_WIDTH + column,
              sums);
    else
        store_output(p, dtype, span.row, head, column, sums, factor);
}

} // namespace hipkv

#endif
