// The arithmetic of the online softmax, which every main loop and the combine kernel share.
#ifndef HK_KERNELS_ATTENTION_SOFTMAX_H
#define HK_KERNELS_ATTENTION_SOFTMAX_H

#include "device/formats/16bit.h"
#include "device/indices.h"
#include "device/wave.h"
#include "params/attention/attention.h"

namespace hipkv {

constexpr float LOG2_E = 1.44269504088896340736F, LN_2 = 0.69314718055994530942F;

// For fp16 weights row_max stays this far below the scores, so that faint keys still count.
constexpr float FP16_RAISE = 12;
constexpr float LEAST_NORMAL_FP16 = 0x1p-14F;

// row_max starts finite, so that a tile of padding gives weights of 0 and not NaN.
HK_DEVICE hk_softmax empty_softmax() {
    return {-0x1.FFFFFEp127F, 0, 0, -FLOAT_INFINITY};
}

HK_DEVICE float score_scale(const hk_attention_params &params) {
    return params.q_scale ? with_short_payload(params.log2_scale * *params.q_scale)
                          : params.log2_scale;
}

// row_max moves only when a score passes it by so much, so the accumulators are seldom rescaled.
// Weights then reach 2^8 or 2^15, which fp16 still holds. The difference is exact where a sum would
// round.
HK_DEVICE bool outgrows(const hk_softmax &softmax, hipkv_dtype dtype, float score) {
    return score - softmax.row_max > (dtype == HIPKV_FP16 ? 15 : 8);
}

// Takes in a tile's greatest score. Returns the factor that the accumulators must be scaled by.
HK_DEVICE float update_row_max(hk_softmax &softmax, hipkv_dtype dtype, float tile_max) {
    const bool is_raised = dtype == HIPKV_FP16 && __builtin_fabsf(tile_max) < 0x1p24F;
    const float moved = is_raised ? tile_max - FP16_RAISE : tile_max;
    const float row_max = outgrows(softmax, dtype, tile_max) ? moved : softmax.row_max;
    const float factor = fast_exp2(softmax.row_max - row_max);
    softmax.row_max = row_max;
    softmax.row_sum *= factor;
    softmax.exact_sum *= factor;
    return factor;
}

// Adds two keys, and returns their weights. Dividing by the sum of the rounded weights cancels the
// rounding where one key dominates.
HK_DEVICE uint32_t add_weights(hk_softmax &softmax, hipkv_dtype dtype, float first, float second) {
    first = fast_exp2(first - softmax.row_max);
    second = fast_exp2(second - softmax.row_max);
    softmax.exact_sum += first + second;
    if (FLUSHES_SUBNORMAL_OPERANDS && dtype == HIPKV_FP16) {
        first = first < LEAST_NORMAL_FP16 ? 0 : first;
        second = second < LEAST_NORMAL_FP16 ? 0 : second;
    }
    const uint32_t pair = pack_operands(dtype, first, second);
    softmax.row_sum += unpack_16bit(dtype, pair, 0) + unpack_16bit(dtype, pair, 1);
    return pair;
}

// The same for fp8 keys, whose scores have gained the logarithm of their factors: see
// codecs/fp8_scaled.h. A key whose factor is small rounds to no weight, yet still counts in the
// denominator.
HK_DEVICE uint32_t add_scaled_weights(hk_softmax &softmax, float first, float second,
                                      packet<float, 2> reciprocals, float mantissa = 1) {
    first = fast_exp2(first - softmax.row_max);
    second = fast_exp2(second - softmax.row_max);
    softmax.row_sum = softmax.exact_sum = fused_multiply_add(
        first, reciprocals.at[0], fused_multiply_add(second, reciprocals.at[1], softmax.exact_sum));
    return pack_operands(HIPKV_FP16, first * mantissa, second * mantissa);
}

// The row_max of `whole` must be the greatest of its parts'.
HK_DEVICE void add_part(hk_softmax &whole, const hk_softmax &part) {
    const float weight = fast_exp2(part.row_max - whole.row_max);
    whole.row_sum += weight * part.row_sum;
    whole.exact_sum += weight * part.exact_sum;
    whole.max_score = float_max(whole.max_score, part.max_score);
}

// Joins the states of LANES neighbours that have the same row_max.
template <int LANES>
HK_DEVICE hk_softmax join_lanes(const hk_softmax &mine) {
    return {mine.row_max, wave_sum<LANES>(mine.row_sum), wave_sum<LANES>(mine.exact_sum),
            wave_max<LANES>(mine.max_score)};
}

HK_DEVICE float load_sink(const hk_attention_params &params, int head) {
    return params.sinks.data && head < params.heads ? load<float>(element_at(params.sinks, head))
                                                    : -FLOAT_INFINITY;
}

// What a finished head's accumulators are multiplied by.
HK_DEVICE float output_factor(const hk_softmax &softmax, float sink) {
    const float denominator = softmax.row_sum + fast_exp2(sink * LOG2_E - softmax.row_max);
    return softmax.row_sum == 0 ? 0 : 1 / denominator;
}

} // namespace hipkv

#endif
