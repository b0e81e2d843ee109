// Writing a span's result: to the caller if it is the whole row, else to the workspace.
#ifndef HK_KERNELS_ATTENTION_EPILOGUE_H
#define HK_KERNELS_ATTENTION_EPILOGUE_H

#include "device/pieces.h"
#include "kernels/attention/narrow_partials.h"
#include "kernels/attention/softmax.h"

namespace hipkv {

HK_DEVICE int64_t partial_index(const hk_attention_params &p, int32_t partial, int head) {
    return (int64_t)partial * p.heads + head;
}

// Element is float, or uint16_t for narrow partials.
template <typename Element>
HK_DEVICE Element *partial_sums_at(const hk_attention_params &p, int64_t index, int column) {
    return static_cast<Element *>(p.partial_sums) + index * HK_VALUE_WIDTH + column;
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

// One thread of each head calls this. Returns the factor that store_sums gives a whole row.
HK_DEVICE float finish_head(const hk_attention_params &p, const hk_span &span, int head,
                            const hk_softmax &softmax, float sink) {
    if (head >= p.heads)
        return 0;
    if (span.partial >= 0)
        p.partial_softmaxes[partial_index(p, span.partial, head)] = softmax;
    else
        store_statistics(p, span.row, head, softmax);
    return output_factor(softmax, sink);
}

template <int COUNT>
HK_DEVICE auto scale_and_pack(hipkv_dtype dtype, const packet<float, COUNT> &sums, float factor) {
    packet<uint32_t, COUNT / 2> bits;
    UNROLL
    for (int i = 0; i < COUNT / 2; i++)
        bits.at[i] = pack_16bit(dtype, sums.at[2 * i] * factor, sums.at[2 * i + 1] * factor);
    return bits;
}

template <int COUNT>
HK_DEVICE void store_output(const hk_attention_params &p, hipkv_dtype dtype, int32_t row, int head,
                            int column, const packet<float, COUNT> &sums, float factor) {
    store_elements<uint16_t>(element_at(p.out, row, head, column), p.out.strides[2],
                             p.out.is_packed, scale_and_pack(dtype, sums, factor));
}

template <int COUNT>
HK_DEVICE void store_sums(const hk_attention_params &p, hipkv_dtype dtype, const hk_span &span,
                          int head, int column, const packet<float, COUNT> &sums, float factor) {
    if (head >= p.heads)
        return;
    const int64_t index = partial_index(p, span.partial, head);
    if (span.partial < 0)
        store_output(p, dtype, span.row, head, column, sums, factor);
    else if (p.has_narrow_partials)
        for_each<COUNT / 4>([&](int i) {
            store(partial_sums_at<uint16_t>(p, index, column + 4 * i),
                  narrow_columns(bits_as<packet<packet<float, 4>, COUNT / 4>>(sums).at[i]));
        });
    else
        store(partial_sums_at<float>(p, index, column), sums);
}

// store_sums for four columns of HEADS consecutive heads, whose sums wait in shared memory.
template <int HEADS, int STRIDE>
HK_DEVICE void store_staged(const hk_attention_params &p, hipkv_dtype dtype, const hk_span &span,
                            int first_head, int column, const float (*sums)[STRIDE],
                            const float *factors) {
    using quad = packet<float, 4>;
    const int heads = lesser(HEADS, p.heads - first_head);
    if (span.partial < 0 && !p.out.is_packed) {
        NO_UNROLL
        for (int i = 0; i < heads; i++)
            store_output(p, dtype, span.row, first_head + i, column, load<quad>(&sums[i][column]),
                         factors[i]);
        return;
    }
    quad held[HEADS];
    for_each<HEADS>([&](int i) { held[i] = load<quad>(&sums[i][column]); });
    const int64_t index = partial_index(p, span.partial, first_head);
    if (span.partial >= 0 && !p.has_narrow_partials) {
        float *to = partial_sums_at<float>(p, index, column);
        for_each<HEADS>([&](int i) {
            if (i < heads)
                store(to + i * HK_VALUE_WIDTH, held[i]);
        });
        return;
    }
    bytes8 bits[HEADS];
    if (span.partial < 0)
        for_each<HEADS>([&](int i) { bits[i] = scale_and_pack(dtype, held[i], factors[i]); });
    else
        for_each<HEADS>([&](int i) { bits[i] = narrow_columns(held[i]); });
    char *to = span.partial < 0 ? element_at(p.out, span.row, first_head) + 2 * column
                                : (char *)partial_sums_at<uint16_t>(p, index, column);
    const int64_t stride = span.partial < 0 ? p.out.strides[1] : 2 * HK_VALUE_WIDTH;
    for_each<HEADS>([&](int i) {
        if (i < heads)
            store(to, bits[i]);
        to += stride;
    });
}

} // namespace hipkv

#endif
