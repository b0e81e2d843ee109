// The builtins that move values between lanes without LDS. A row is 16 lanes.
#ifndef HK_RUNTIME_EMULATOR_LANE_BUILTINS_H
#define HK_RUNTIME_EMULATOR_LANE_BUILTINS_H

#include "machine.h"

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

inline int value_of_lane(int value, int lane) {
    struct operands {
        int value, lane, result;
    } mine = {value, lane, 0};
    hipkv_emulator_wave_operation(
        [](void *const *lanes) {
            // The lane's number is a scalar, so the first lane's serves all.
            const int from = static_cast<operands *>(lanes[0])->lane & (EMULATED_WAVE_SIZE - 1);
            for (int i = 0; i < EMULATED_WAVE_SIZE; i++)
                static_cast<operands *>(lanes[i])->result =
                    static_cast<operands *>(lanes[from])->value;
        },
        &mine);
    return mine.result;
}

// For the values of DPP_CTRL that are in use. Negative if lane n has no source.
template <int CONTROL>
int dpp_source(int n) {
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
    struct operands {
        int value, result;
    } mine = {value, gives_zero ? 0 : old};
    hipkv_emulator_wave_operation(
        [](void *const *lanes) {
            for (int n = 0; n < EMULATED_WAVE_SIZE; n++)
                if (const int from = dpp_source<CONTROL>(n); from >= 0)
                    static_cast<operands *>(lanes[n])->result =
                        static_cast<operands *>(lanes[from])->value;
        },
        &mine);
    const int n = own_lane();
    return (ROWS & 1 << (n >> 4)) && (BANKS & 1 << (n >> 2 & 3)) ? mine.result : old;
}

typedef uint32_t word_pair __attribute__((vector_size(8)));

// The odd runs of ROWS rows in `first` change places with the even runs in `second`.
template <int ROWS>
word_pair swap_rows(uint32_t first, uint32_t second) {
    const bool is_odd = own_lane() & 16 * ROWS;
    struct operands {
        uint32_t given, taken;
    } mine = {is_odd ? first : second, 0};
    hipkv_emulator_wave_operation(
        [](void *const *lanes) {
            for (int n = 0; n < EMULATED_WAVE_SIZE; n++)
                static_cast<operands *>(lanes[n])->taken =
                    static_cast<operands *>(lanes[n ^ 16 * ROWS])->given;
        },
        &mine);
    return is_odd ? word_pair{mine.taken, second} : word_pair{first, mine.taken};
}

} // namespace emulator

#endif
