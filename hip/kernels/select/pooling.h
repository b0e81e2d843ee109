// The softmax-weighted mean of one column of some tokens, for kpool and the compressor.
#ifndef HK_KERNELS_SELECT_POOLING_H
#define HK_KERNELS_SELECT_POOLING_H

#include "device/pieces.h"

namespace hipkv {

// The weights are exp(gate - greatest). A single token is {gate, 1, value}.
struct gated_sum {
    float greatest, weight, sum;
};

HK_DEVICE gated_sum no_tokens() {
    return {-hk_largest_value(HIPKV_FP32), 0, 0};
}

// An online softmax. Parts that come together share one rescaling of the total, and need none if
// they ARE_ALL. Adding 0 then gives a zero the sign that it would have had.
template <int COUNT, bool ARE_ALL = false, typename Part>
HK_DEVICE void add_parts(gated_sum &total, Part part) {
    constexpr float LOG2_E = 1.4426950408889634F;
    float top = total.greatest, weight = -0.0F, sum = -0.0F;
    for_each<COUNT>([&](int i) { top = float_max(top, part(i).greatest); });
    for_each<COUNT>([&](int i) {
        const gated_sum added = part(i);
        const float factor = fast_exp2((added.greatest - top) * LOG2_E);
        weight = fused_multiply_add(factor, added.weight, weight);
        sum = fused_multiply_add(factor, added.sum, sum);
    });
    if constexpr (ARE_ALL) {
        total = {top, weight + 0.0F, sum + 0.0F};
        return;
    }
    const float fading = fast_exp2((total.greatest - top) * LOG2_E);
    total = {top, fused_multiply_add(total.weight, fading, weight),
             fused_multiply_add(total.sum, fading, sum)};
}

HK_DEVICE float mean_of(const gated_sum &total) {
    return total.sum / total.weight;
}

// As good as the exponentials are. The weights add up to between 1 and their count.
HK_DEVICE float quick_mean_of(const gated_sum &total) {
    return total.sum * fast_reciprocal(total.weight);
}

} // namespace hipkv

#endif
