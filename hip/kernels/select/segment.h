// The scores that a block holds in registers, and keys that order as scores do.
#ifndef HK_KERNELS_SELECT_SEGMENT_H
#define HK_KERNELS_SELECT_SEGMENT_H

#include "device/wave.h"
#include "params/select/topk.h"

namespace hipkv {

// Both zeros have one key, and every NaN lies below that of -inf.
constexpr uint32_t KEY_OF_ZERO = 0x807FFFFF, LEAST_KEY = KEY_OF_ZERO - 0x7F800000;
constexpr uint32_t NAN_BITS = 0x7FFFFFFF, INFINITY_BITS = 0x7F800000;

HK_DEVICE uint32_t key_of(uint32_t score_bits) {
    const uint32_t sign = (uint32_t)((int32_t)score_bits >> 31);
    return ((score_bits & 0x7FFFFFFF) ^ sign) - sign + KEY_OF_ZERO;
}

HK_DEVICE uint32_t score_bits_of(uint32_t key) {
    return key >= KEY_OF_ZERO ? key - KEY_OF_ZERO : 0x80000000 | (KEY_OF_ZERO - key);
}

HK_DEVICE float score_of(uint32_t key) {
    return bits_as<float>(score_bits_of(key));
}

constexpr int THREAD_SCORES = HK_TOPK_THREAD_SCORES, WAVE_SCORES = WAVE_SIZE * THREAD_SCORES;
static_assert(THREAD_SCORES == 32, "a thread's marks are one word");

// Of a matrix of which each of 32 lanes has a row.
HK_DEVICE uint32_t transpose_bits(uint32_t row) {
    const int lane = thread_index() % WAVE_SIZE; // read anew, so that no mask is kept in a register
    UNROLL
    for (int distance = 16; distance > 0; distance /= 2) {
        const uint32_t low_halves = UINT32_MAX / ((1U << distance) + 1);
        const uint32_t other = wave_shuffle(row, lane ^ distance);
        const bool is_upper = lane & distance;
        const uint32_t kept = is_upper ? ~low_halves : low_halves;
        const int turn = is_upper ? -distance : distance;
        row = (row & kept) | ((other << (turn & 31) | other >> (-turn & 31)) & ~kept);
    }
    return row;
}

struct segment {
    // The bits of scores, and later their keys. words[i] is in slot first_slot() + 32 * i.
    uint32_t words[THREAD_SCORES];
    bool is_in_use; // by this wave; its slots past the segment's end hold NaN

    static HK_DEVICE int first_slot() {
        return thread_index() / 32 * (32 * THREAD_SCORES) + thread_index() % 32;
    }

    template <typename Body>
    HK_DEVICE void for_each(Body body) const {
        if (is_in_use)
            hipkv::for_each<THREAD_SCORES>(body);
    }

    HK_DEVICE float score(int i) const { return bits_as<float>(words[i]); }

    HK_DEVICE void make_keys() {
        for_each([&](int i) { words[i] = key_of(words[i]); });
    }

    // For rare work. The words pass through the first few, so that the loop stays rolled and takes
    // few registers. changed() takes a word and its slot.
    template <typename Changed>
    HK_DEVICE void rewrite(Changed changed) {
        constexpr int AT_ONCE = 4, REST = THREAD_SCORES - AT_ONCE;
        NO_UNROLL
        for (int first = 0; is_in_use && first < THREAD_SCORES; first += AT_ONCE) {
            uint32_t fresh[AT_ONCE];
            hipkv::for_each<AT_ONCE>(
                [&](int i) { fresh[i] = changed(words[i], first_slot() + 32 * (first + i)); });
            hipkv::for_each<THREAD_SCORES>([&](int i) {
                words[i] = i < REST ? words[(i + AT_ONCE) % THREAD_SCORES] : fresh[i % AT_ONCE];
            });
        }
    }

    // Bit i is for words[i].
    template <typename Test>
    HK_DEVICE uint32_t mark(Test test) const {
        uint32_t marks = 0;
        for_each([&](int i) { marks = with_bit_if(marks, i, test(i)); });
        return marks;
    }

    // Bit b is then for slot 32 * thread + b, so that the threads' marks are in the slots' order.
    HK_DEVICE uint32_t in_order(uint32_t marks) const {
        return is_in_use ? transpose_bits(marks) : 0;
    }
};

} // namespace hipkv

#endif
