// The builtins that move values between lanes. A row is 16 lanes.
#ifndef HK_RUNTIME_EMULATOR_LANE_BUILTINS_H
#define HK_RUNTIME_EMULATOR_LANE_BUILTINS_H

#include "machine.h"

#define __builtin_amdgcn_ds_bpermute emulator::backward_permute
#define __builtin_amdgcn_readlane emulator::value_of_lane
#define __builtin_amdgcn_update_dpp(old, value, control, rows, banks, gives_zero)                  \
    emulator::update_dpp<control, rows, banks>(old, value, gives_zero)
#if HK_HAS(HK_SWAPS_LANES)
#define __builtin_amdgcn_permlane16_swap(first, second, ...) emulator::swap_rows<1>(first, second)
#define __builtin_amdgcn_permlane32_swap(first, second, ...) emulator::swap_rows<2>(first, second)
#endif

namespace emulator {

inline int own_lane() {
    return (int)(hipkv_emulator_thread()->index % EMULATED_WAVE_SIZE);
}

struct exchanged {
    int value, selector, result;
};

// Lane n takes the value of lane SOURCE(n, its selector, the first lane's selector). If that is
// negative, it takes `otherwise`.
template <int (*SOURCE)(int, int, int)>
int exchange(int value, int selector = 0, int otherwise = 0) {
    exchanged mine = {value, selector, otherwise};
    hipkv_emulator_wave_operation(
        [](void *const *operands) {
            const auto lane = [operands](int n) { return static_cast<exchanged *>(operands[n]); };
            for (int n = 0; n < EMULATED_WAVE_SIZE; n++)
                if (const int from = SOURCE(n, lane(n)->selector, lane(0)->selector); from >= 0)
                    lane(n)->result = lane(from)->value;
        },
        &mine);
    return mine.result;
}

inline int addressed_source(int, int byte_address, int) {
    return (int)((unsigned)byte_address / 4 % EMULATED_WAVE_SIZE);
}

inline int backward_permute(int byte_address, int value) {
    return exchange<addressed_source>(value, byte_address);
}

// The lane's number is a scalar, so the first lane's serves all.
inline int scalar_source(int, int, int lane) {
    return lane & (EMULATED_WAVE_SIZE - 1);
}

inline int value_of_lane(int value, int lane) {
    return exchange<scalar_source>(value, lane);
}

// For the values of DPP_CTRL that are in use. Negative if lane n has no source.
template <int CONTROL>
int dpp_source(int n, int, int) {
    constexpr int KIND = CONTROL >> 4, COUNT = CONTROL & 15;
    if constexpr (CONTROL < 0x100) {
        return (n & ~3) | (CONTROL >> 2 * (n & 3) & 3);
    } else if constexpr (KIND == 0x11) {
        return (n & 15) < COUNT ? -1 : n - COUNT;
    } else if constexpr (KIND == 0x12) {
        return (n & ~15) | ((n - COUNT) & 15);
    } else if constexpr (CONTROL == 0x141) {
        return n ^ 7;
    } else {
        static_assert((CONTROL == 0x142 || CONTROL == 0x143) && EMULATED_WAVE_SIZE == 64,
                      "this pattern is not emulated, or RDNA lacks it");
        return (n & (CONTROL == 0x142 ? 0x30 : 0x20)) - 1;
    }
}

template <int CONTROL, int ROWS, int BANKS>
int update_dpp(int old, int value, bool gives_zero) {
    const int moved = exchange<dpp_source<CONTROL>>(value, 0, gives_zero ? 0 : old);
    const int n = own_lane();
    return (ROWS & 1 << (n >> 4)) && (BANKS & 1 << (n >> 2 & 3)) ? moved : old;
}

typedef uint32_t word_pair __attribute__((vector_size(8)));

template <int ROWS>
int swapped_source(int n, int, int) {
    return n ^ 16 * ROWS;
}

// The odd runs of ROWS rows in `first` change places with the even runs in `second`.
template <int ROWS>
word_pair swap_rows(uint32_t first, uint32_t second) {
    const bool is_odd = own_lane() & 16 * ROWS;
    const auto taken = (uint32_t)exchange<swapped_source<ROWS>>((int)(is_odd ? first : second));
    return is_odd ? word_pair{taken, second} : word_pair{first, taken};
}

} // namespace emulator

#endif
