// Of the keys that a lane helps to multiply, it finds and scales one. It stores that key's score
// for one row of two.
#ifndef HK_KERNELS_SELECT_LANE_ROLE_H
#define HK_KERNELS_SELECT_LANE_ROLE_H

#include "kernels/select/products.h"

namespace hipkv {

using key_sums = packet<float, LANE_KEYS>;

struct lane_role {
    HK_DEVICE int key() const { return part() % LANE_KEYS; }

    HK_DEVICE int row() const { return part() / LANE_KEYS; }

    // What the lane that owns this one of a lane's keys has.
    template <typename Value>
    HK_DEVICE Value of_key(int wanted, Value own) const {
        if constexpr (LANE_KEYS == 1)
            return own;
        else if constexpr (SWAPS_LANES)
            return move_each_word(own, [&](uint32_t word) {
                return wave_swap_bits(word, word, matrix::PART_DISTANCE).at[wanted];
            });
        else
            return wave_shuffle(own, lane + (wanted - key()) * matrix::PART_DISTANCE);
    }

    HK_DEVICE float own_sum(const key_sums (&rows)[2]) const {
        const auto of_own_key = [&](const key_sums &sums) {
            return LANE_KEYS == 1 ? sums.at[0]
                                  : trade_sums(sums.at[0], sums.at[LANE_KEYS - 1], key(), 1);
        };
        const float first = of_own_key(rows[0]), second = of_own_key(rows[1]);
        return trade_sums(first, second, row(), LANE_KEYS);
    }

  private:
    // NVIDIA's compiler would read it anew between the products, which is slow.
    const unsigned lane = keep(lane_index());

    HK_DEVICE int part() const { return lane / matrix::PART_DISTANCE % matrix::PARTS; }

    // Two lanes each have part of two sums. Each gets the whole of the one that it keeps.
    HK_DEVICE float trade_sums(float first, float second, bool keeps_second,
                               int parts_apart) const {
        if constexpr (SWAPS_LANES) {
            const bytes8 both = wave_swap_bits(bits_as<uint32_t>(first), bits_as<uint32_t>(second),
                                               parts_apart * matrix::PART_DISTANCE);
            return bits_as<float>(both.at[0]) + bits_as<float>(both.at[1]);
        }
        const int other = lane ^ parts_apart * matrix::PART_DISTANCE;
        return (keeps_second ? second : first) + wave_shuffle(keeps_second ? first : second, other);
    }
};

} // namespace hipkv

#endif
