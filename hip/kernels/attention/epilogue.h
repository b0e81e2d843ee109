// The epilogue of a main loop. A split that is the whole row goes to the caller, divided by its
// row_sum. Any other leaves its accumulators in the workspace, for the combine kernel.
#ifndef HK_KERNELS_ATTENTION_EPILOGUE_H
#define HK_KERNELS_ATTENTION_EPILOGUE_H

#include "device/formats/16bit.h"
#include "kernels/attention/narrow_partials.h"
#include "kernels/attention/query_tile.h"
#include "kernels/attention/softmax.h"

namespace hipkv {

HK_DEVICE int64_t partial_index(const hk_attention_params &params, query_row row) {
    return (int64_t)row.partial * params.heads + row.head;
}

// Element is float, or uint16_t for narrow partials.
template <typename Element>
HK_DEVICE Element *partial_o_at(const hk_attention_params &params, int64_t index, int column) {
    return static_cast<Element *>(params.partial_o) + index * HK_MAX_VALUE_WIDTH + column;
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

// One thread of each row calls this. Returns the factor for store_o.
HK_DEVICE float finish_softmax(const hk_attention_params &params, query_row row,
                               const hk_softmax &softmax, float sink) {
    if (row.head >= params.heads)
        return 0;
    if (row.partial >= 0)
        params.partial_softmaxes[partial_index(params, row)] = softmax;
    else
        store_lse(params, row, softmax);
    return output_factor(softmax, sink);
}

template <int COUNT>
HK_DEVICE auto scale_and_pack(hipkv_dtype dtype, const packet<float, COUNT> &acc_o, float factor) {
    packet<uint32_t, COUNT / 2> bits;
    UNROLL
    for (int i = 0; i < COUNT / 2; i++)
        bits.at[i] = pack_16bit(dtype, acc_o.at[2 * i] * factor, acc_o.at[2 * i + 1] * factor);
    return bits;
}

template <int COUNT>
HK_DEVICE void store_output(const hk_attention_params &params, hipkv_dtype dtype, query_row row,
                            int column, const packet<float, COUNT> &acc_o, float factor) {
    store_elements<uint16_t>(element_at(params.out, row.token, row.head, column),
                             params.out.strides[2], params.out.is_packed,
                             scale_and_pack(dtype, acc_o, factor));
}

template <int COUNT>
HK_DEVICE void store_o(const hk_attention_params &params, hipkv_dtype dtype, query_row row,
                       int column, const packet<float, COUNT> &acc_o, float factor) {
    if (row.head >= params.heads)
        return;
    const int64_t index = partial_index(params, row);
    if (row.partial < 0)
        store_output(params, dtype, row, column, acc_o, factor);
    else if (params.has_narrow_partials)
        for_each<COUNT / 4>([&](int i) {
            store(partial_o_at<uint16_t>(params, index, column + 4 * i),
                  narrow_columns(bits_as<packet<packet<float, 4>, COUNT / 4>>(acc_o).at[i]));
        });
    else
        store(partial_o_at<float>(params, index, column), acc_o);
}

// store_o for four columns of HEADS consecutive heads, whose accumulators wait in shared memory.
template <int HEADS, int STRIDE>
HK_DEVICE void store_staged_o(const hk_attention_params &params, hipkv_dtype dtype, query_row first,
                              int column, const float (*staged)[STRIDE], const float *factors) {
    using quad = packet<float, 4>;
    const int heads = lesser(HEADS, params.heads - first.head);
    const bool is_whole = first.partial < 0;
    if (is_whole && !params.out.is_packed) {
        NO_UNROLL
        for (int i = 0; i < heads; i++)
            store_output(params, dtype, {first.token, first.head + i, first.partial}, column,
                         load<quad>(&staged[i][column]), factors[i]);
        return;
    }
    quad held[HEADS];
    for_each<HEADS>([&](int i) { held[i] = load<quad>(&staged[i][column]); });
    const int64_t index = partial_index(params, first);
    if (!is_whole && !params.has_narrow_partials) {
        float *to = partial_o_at<float>(params, index, column);
        for_each<HEADS>([&](int i) {
            if (i < heads)
                store(to + i * HK_MAX_VALUE_WIDTH, held[i]);
        });
        return;
    }
    bytes8 bits[HEADS];
    if (is_whole)
        for_each<HEADS>([&](int i) { bits[i] = scale_and_pack(dtype, held[i], factors[i]); });
    else
        for_each<HEADS>([&](int i) { bits[i] = narrow_columns(held[i]); });
    char *to = is_whole ? element_at(params.out, first.token, first.head) + 2 * column
                        : (char *)partial_o_at<uint16_t>(params, index, column);
    const int64_t stride = is_whole ? params.out.strides[1] : 2 * HK_MAX_VALUE_WIDTH;
    for_each<HEADS>([&](int i) {
        if (i < heads)
            store(to, bits[i]);
        to += stride;
    });
}

} // namespace hipkv

#endif
