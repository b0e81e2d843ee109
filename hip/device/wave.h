// Exchanges and reductions within a wave.
#ifndef HK_DEVICE_WAVE_H
#define HK_DEVICE_WAVE_H

#include "target/target.h"

namespace hipkv {

HK_DEVICE int wave_index() {
    return wave_uniform(thread_index() / WAVE_SIZE);
}

template <typename Value, typename Move>
HK_DEVICE Value move_each_word(Value value, Move move) {
    auto words = bits_as<packet<uint32_t, (sizeof(Value) + 3) / 4>>(value);
    UNROLL
    for (uint32_t &word : words.at)
        word = move(word);
    return bits_as<Value>(words);
}

// The value, of 4 or 8 bytes, that `lane` of this aligned group of LANES lanes holds.
template <int LANES = WAVE_SIZE, typename Value>
HK_DEVICE Value wave_shuffle(Value value, int lane) {
    return move_each_word(value,
                          [=](uint32_t word) { return wave_shuffle_bits<LANES>(word, lane); });
}

// The same where all lanes name one lane of the wave.
template <typename Value>
HK_DEVICE Value wave_broadcast(Value value, int lane) {
    return move_each_word(value, [=](uint32_t word) { return wave_broadcast_bits(word, lane); });
}

// A step of a scan: what a lane adds, once it has done so for each lesser power of two. It is a
// lower lane's value, or 0. The last lane gets that of the one `distance` below it.
template <typename Value>
HK_DEVICE Value wave_carry(Value value, int distance) {
    return move_each_word(value, [=](uint32_t word) { return wave_carry_bits(word, distance); });
}

// A step of a reduction. Each aligned group of `distance` lanes holds one value, and gets that of
// the group that it pairs with.
template <typename Value>
HK_DEVICE Value wave_neighbour(Value value, int distance) {
    return move_each_word(value,
                          [=](uint32_t word) { return wave_neighbour_bits(word, distance); });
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

// Over each aligned group of LANES lanes. Every lane gets the same bits.
template <int LANES, typename Value, typename Combine>
HK_DEVICE Value wave_reduce(Value value, Combine combine) {
    // CDNA's rows of 16 lanes can pass their results up without LDS, but not down.
    constexpr int PAIRED = LANES == 64 ? 16 : LANES;
    UNROLL
    for (int distance = 1; distance < PAIRED; distance *= 2)
        value = combine(value, wave_neighbour(value, distance));
    if constexpr (PAIRED < LANES) {
        value = combine(value, wave_carry(value, 16));
        value = wave_broadcast(combine(value, wave_carry(value, 32)), LANES - 1);
    }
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

} // namespace hipkv

#endif
