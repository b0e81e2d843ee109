// Exchanges and reductions within a wave.
#ifndef HK_DEVICE_WAVE_H
#define HK_DEVICE_WAVE_H

#include "target/target.h"

namespace hipkv {

HK_DEVICE int wave_index() {
    return wave_uniform(thread_index() / WAVE_SIZE);
}

// The broadcast tells NVIDIA's compiler that a branch on this keeps waves whole. It can then hold a
// block's state in uniform registers, and its shuffles need no check.
HK_DEVICE int uniform_wave_index() {
    return TARGET & HK_NVIDIA ? (int)wave_broadcast_bits(wave_index(), 0) : wave_index();
}

// The value, of 4 or 8 bytes, that `lane` of this aligned group of LANES lanes holds.
template <int LANES = WAVE_SIZE, typename Value>
HK_DEVICE Value wave_shuffle(Value value, int lane) {
    auto words = bits_as<packet<uint32_t, (sizeof(Value) + 3) / 4>>(value);
    UNROLL
    for (uint32_t &word : words.at)
        word = wave_shuffle_bits<LANES>(word, lane);
    return bits_as<Value>(words);
}

// For the target's moves of one word, such as wave_swap_bits.
template <typename Value, typename Move>
HK_DEVICE Value move_each_word(Value value, Move move) {
    auto words = bits_as<packet<uint32_t, (sizeof(Value) + 3) / 4>>(value);
    UNROLL
    for (uint32_t &word : words.at)
        word = move(word);
    return bits_as<Value>(words);
}

// A step of a reduction. Each aligned group of `distance` lanes holds one value, and gets that of
// the group that it pairs with. The compiler must know the distance.
template <typename Value>
HK_DEVICE Value wave_neighbour(Value value, int distance) {
    if constexpr (HAS_DPP)
        return move_each_word(value, [=](uint32_t word) { return dpp_neighbour(word, distance); });
    return wave_shuffle(value, lane_index() ^ distance);
}

// wave_uniform for a struct of 32-bit fields.
template <typename Struct>
HK_DEVICE Struct as_uniform(const Struct &value) {
    struct fields {
        int at[sizeof(Struct) / 4];
    } words = bits_as<fields>(value);
    UNROLL
    for (int &word : words.at)
        word = wave_uniform(word);
    return bits_as<Struct>(words);
}

HK_DEVICE bool wave_any(bool vote) {
    return wave_ballot(vote) != 0;
}

template <int LANES, typename Value, typename Combine>
HK_DEVICE Value reduce_by_dpp(Value value, Combine combine) {
    // CDNA's rows of 16 lanes can pass their results up to the last lane, but not down.
    constexpr int PAIRED = LANES == 64 ? 16 : LANES;
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        const auto step = [=](uint32_t word) {
            return distance < PAIRED ? dpp_neighbour(word, distance) : dpp_carry(word, distance);
        };
        value = combine(value, move_each_word(value, step));
    }
    const auto of_last_lane = [](uint32_t word) { return wave_broadcast_bits(word, LANES - 1); };
    return PAIRED < LANES ? move_each_word(value, of_last_lane) : value;
}

// Over each aligned group of LANES lanes. Every lane gets the same bits.
template <int LANES, typename Value, typename Combine>
HK_DEVICE Value wave_reduce(Value value, Combine combine) {
    if constexpr (HAS_DPP)
        return reduce_by_dpp<LANES>(value, combine);
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2)
        value = combine(value, wave_shuffle(value, lane_index() ^ distance));
    return value;
}

template <int LANES = WAVE_SIZE, typename Value>
HK_DEVICE Value wave_sum(Value value) {
    return wave_reduce<LANES>(value, [](Value a, Value b) { return a + b; });
}

template <int LANES = WAVE_SIZE>
HK_DEVICE float wave_max(float value) {
    return wave_reduce<LANES>(value, [](float a, float b) { return float_max(a, b); });
}

template <int LANES = WAVE_SIZE>
HK_DEVICE int wave_greatest(int value) {
    return wave_reduce<LANES>(value, [](int a, int b) { return greater(a, b); });
}

HK_DEVICE uint32_t wave_total(uint32_t value) {
    if constexpr (REDUCES_WORDS)
        return reduce_by_sum(value);
    return wave_sum(value);
}

HK_DEVICE uint32_t wave_greatest_word(uint32_t value) {
    if constexpr (REDUCES_WORDS)
        return reduce_by_max(value);
    return wave_reduce<WAVE_SIZE>(value, [](uint32_t a, uint32_t b) { return greater(a, b); });
}

} // namespace hipkv

#endif
