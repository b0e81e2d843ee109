// The arithmetic of the online softmax, which every main loop and the merge share.
#ifndef HK_KERNELS_ATTENTION_SOFTMAX_H
#define HK_KERNELS_ATTENTION_SOFTMAX_H

#include "device/formats/16bit.h"
#include "device/indices.h"
#include "device/wave.h"
#include "params/attention/attention.h"

namespace hipkv {

constexpr float LOG2_E = 1.44269504088896340736F, LN_2 = 0.69314718055994530942F;

// The type of the products, for an output of `dtype`. scales.h says why fp8 becomes fp16.
HK_DEVICE constexpr hipkv_dtype operand_dtype(hipkv_dtype dtype, hk_codec codec) {
    return codec == HK_SCALED_FP8 ? HIPKV_FP16 : dtype;
}

// For fp16 weights the reference stays this far below the scores, so that faint keys still count.
constexpr float FP16_RAISE = 12;
constexpr float LEAST_NORMAL_FP16 = 0x1p-14F;

// The reference starts finite, so that a tile of padding gives weights of 0 and not NaN.
HK_DEVICE hk_softmax empty_softmax() {
    return {-0x1.FFFFFEp127F, 0, 0, -FLOAT_INFINITY};
}

HK_DEVICE float score_scale(const hk_attention_params &p) {
    return p.q_scale ? with_short_payload(p.log2_scale * *p.q_scale) : p.log2_scale;
}

// The reference moves only when a score passes it by so much, so sums are seldom rescaled. Weights
// then reach 2^8 or 2^15, which fp16 still holds. The difference is exact where a sum would round.
HK_DEVICE bool outgrows(const hk_softmax &softmax, hipkv_dtype dtype, float score) {
    return score - softmax.reference > (dtype == HIPKV_FP16 ? 15 : 8);
}

// Takes in a tile's greatest score. Returns the factor that earlier sums must be scaled by.
HK_DEVICE float move_reference(hk_softmax &softmax, hipkv_dtype dtype, float top) {
    const bool is_raised = dtype == HIPKV_FP16 && __builtin_fabsf(top) < 0x1p24F;
    const float moved = is_raised ? top - FP16_RAISE : top;
    const float reference = outgrows(softmax, dtype, top) ? moved : softmax.reference;
    const float factor = fast_exp2(softmax.reference - reference);
    softmax.reference = reference;
    softmax.sum *= factor;
    softmax.exact_sum *= factor;
    return factor;
}

// Adds two keys, and returns their weights. Dividing by the sum of the rounded weights cancels the
// rounding where one key dominates.
HK_DEVICE uint32_t add_weights(hk_softmax &softmax, hipkv_dtype dtype, float first, float second) {
    first = fast_exp2(first - softmax.reference);
    second = fast_exp2(second - softmax.reference);
    softmax.exact_sum += first + second;
    if (FLUSHES_SUBNORMAL_OPERANDS && dtype == HIPKV_FP16) {
        first = first < LEAST_NORMAL_FP16 ? 0 : first;
        second = second < LEAST_NORMAL_FP16 ? 0 : second;
    }
    const uint32_t pair = pack_operands(dtype, first, second);
    softmax.sum += unpack_16bit(dtype, pair, 0) + unpack_16bit(dtype, pair, 1);
    return pair;
}

// The same for fp8 keys, whose scores have gained the logarithm of their factors: see scales.h. A
// key whose factor is small rounds to no weight, yet still counts in the denominator.
HK_DEVICE uint32_t add_scaled_weights(hk_softmax &softmax, float first, float second,
                                      packet<float, 2> reciprocals) {
    first = fast_exp2(first - softmax.reference);
    second = fast_exp2(second - softmax.reference);
    softmax.sum = softmax.exact_sum = fused_multiply_add(
        first, reciprocals.at[0], fused_multiply_add(second, reciprocals.at[1], softmax.exact_sum));
    return pack_operands(HIPKV_FP16, first, second);
}

// Joins the states of LANES neighbours that have the same reference.
template <int LANES>
HK_DEVICE hk_softmax join_lanes(const hk_softmax &mine) {
    return {mine.reference, wave_sum<LANES>(mine.sum), wave_sum<LANES>(mine.exact_sum),
            wave_max<LANES>(mine.top)};
}

HK_DEVICE float load_sink(const hk_attention_params &p, int head) {
    return p.sinks.data && head < p.heads ? load<float>(element_at(p.sinks, head))
                                          : -FLOAT_INFINITY;
}

// What a finished head's weighted sums are multiplied by.
HK_DEVICE float output_factor(const hk_softmax &softmax, float sink) {
    const float denominator = softmax.sum + fast_exp2(sink * LOG2_E - softmax.reference);
    return softmax.sum == 0 ? 0 : 1 / denominator;
}

} // namespace hipkv

#endif
