// The AMD builtins that hip/target uses, as AMD's instruction set manuals define them.
#ifndef HK_RUNTIME_EMULATOR_BUILTINS_H
#define HK_RUNTIME_EMULATOR_BUILTINS_H

#include "fp8_matrix_builtins.h"
#include "lane_builtins.h"
#include "machine.h"
#include "matrix_builtins.h"
#include "numbers.h"

#define __builtin_amdgcn_workitem_id_x() (hipkv_emulator_thread()->index)
#define __builtin_amdgcn_workgroup_id_x() (hipkv_emulator_thread()->block)
#define __builtin_amdgcn_s_barrier hipkv_emulator_block_barrier
#define __builtin_amdgcn_fence(...) ((void)0)
#define __builtin_amdgcn_s_waitcnt(counts) ((void)(counts))
#define __builtin_amdgcn_s_sleep(time) __builtin_trap() // blocks run one at a time
#define __builtin_amdgcn_sched_barrier(...) ((void)0)
#define __builtin_amdgcn_exp2f emulator::exp2_flushed
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_fmed3f emulator::median_of_three
#define __builtin_amdgcn_cvt_pkrtz emulator::pack_fp16_towards_zero
#define __builtin_amdgcn_wave_barrier emulator::wave_barrier
#define __builtin_amdgcn_readfirstlane emulator::read_first_lane
#define __builtin_amdgcn_perm emulator::permute_bytes
#if HK_WAVE_SIZE == 32
#define __builtin_amdgcn_ballot_w32 emulator::ballot
#else
#define __builtin_amdgcn_ballot_w64 emulator::ballot
#endif
#if HK_FP8 != HK_NO_FP8
#define __builtin_amdgcn_cvt_pk_f32_fp8 emulator::decode_pair<emulator::native_fp8_value>
#define __builtin_amdgcn_cvt_pk_f32_bf8 emulator::decode_pair<emulator::native_bf8_value>
#define __builtin_amdgcn_cvt_pk_fp8_f32 emulator::encode_pair<emulator::native_fp8_code>
#define __builtin_amdgcn_cvt_pk_bf8_f32 emulator::encode_pair<emulator::native_bf8_code>
#endif
#if HK_HAS(HK_READS_TRANSPOSED)
#define __builtin_amdgcn_ds_read_tr16_b64_v4i16 emulator::read_transposed<16>
#define __builtin_amdgcn_ds_read_tr8_b64_v2i32 emulator::read_transposed<8>
#endif
#if HK_HAS(HK_LOADS_TO_LDS)
#define __builtin_amdgcn_global_load_lds(global, shared, bytes, ...)                               \
    emulator::load_to_lds<bytes, __VA_ARGS__>(global, shared)
#endif
#if HK_HAS(HK_WIDENS_FP8)
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8 emulator::widen_fp8_pair
#define __builtin_amdgcn_cvt_scalef32_pk_f32_fp4 emulator::decode_e2m1_pair
#endif

namespace emulator {

inline float exp2_flushed(float x) {
    return x < -126 ? 0 : __builtin_exp2f(x);
}

// Where the host has the instruction, GCC folds a minus sign into it, and so changes a zero's sign.
inline float opaque_fma(float a, float b, float c) {
    float result = __builtin_fmaf(a, b, c);
#ifdef __FP_FAST_FMAF
    __asm__("" : "+r"(result));
#endif
    return result;
}
#define __builtin_fmaf emulator::opaque_fma

// With a NaN among them, the least of the others.
inline float median_of_three(float a, float b, float c) {
    const float low = __builtin_fminf(a, b);
    return a != a || b != b || c != c ? __builtin_fminf(low, c)
                                      : __builtin_fmaxf(low, __builtin_fminf(a < b ? b : a, c));
}

inline uint32_t pack_fp16_towards_zero(float low, float high) {
    const auto round = [](float x) -> uint32_t {
        const auto nearest = (_Float16)x;
        return __builtin_bit_cast(uint16_t, nearest) -
               (__builtin_fabsf((float)nearest) > __builtin_fabsf(x));
    };
    return round(low) | round(high) << 16;
}

inline void wave_barrier() {
    hipkv_emulator_wave_operation([](void *const *) {}, nullptr);
}

inline int read_first_lane(int value) {
    hipkv_emulator_wave_operation(
        [](void *const *lanes) {
            for (int i = 1; i < EMULATED_WAVE_SIZE; i++)
                *static_cast<int *>(lanes[i]) = *static_cast<int *>(lanes[0]);
        },
        &value);
    return value;
}

inline uint64_t ballot(bool vote) {
    uint64_t mine = vote;
    hipkv_emulator_wave_operation(
        [](void *const *lanes) {
            uint64_t votes = 0;
            for (int i = 0; i < EMULATED_WAVE_SIZE; i++)
                votes |= *static_cast<uint64_t *>(lanes[i]) << i;
            for (int i = 0; i < EMULATED_WAVE_SIZE; i++)
                *static_cast<uint64_t *>(lanes[i]) = votes;
        },
        &mine);
    return mine;
}

// Selectors 0 to 7 pick a byte of high:low. The others, which give constants, are not used.
inline uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 32; i += 8)
        result |= (uint32_t)(bytes >> 8 * (selectors >> i & 7) & 0xFF) << i;
    return result;
}

template <float (*VALUE_OF)(uint32_t)>
floats<2> decode_pair(uint32_t word, bool upper_half) {
    const uint32_t pair = upper_half ? word >> 16 : word;
    return floats<2>{VALUE_OF(pair & 0xFF), VALUE_OF(pair >> 8 & 0xFF)};
}

// These two take the low bits.
inline float e8m0_value(uint32_t code) {
    const int exponent = (int)(code & 0xFF);
    return exponent == 0xFF ? __builtin_nanf("") : __builtin_ldexpf(1, exponent - 127);
}

inline float e2m1_value(uint32_t code) {
    constexpr float MAGNITUDES[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    return code & 8 ? -MAGNITUDES[code & 7] : MAGNITUDES[code & 7];
}

// Only a scale of 1 is used.
inline floats<2> decode_e2m1_pair(uint32_t word, float /* scale */, int byte) {
    return floats<2>{e2m1_value(word >> 8 * byte), e2m1_value(word >> (8 * byte + 4))};
}

// Only the scale's exponent counts. What lies below bf16's least number is cut off, not rounded.
inline uint32_t widen_fp8_pair(uint32_t word, float scale, bool upper_half) {
    const floats<2> pair = decode_pair<native_fp8_value>(word, upper_half);
    const float power = e8m0_value(__builtin_bit_cast(uint32_t, scale) >> 23);
    const float low = pair[0] * power, high = pair[1] * power;
    return __builtin_bit_cast(uint32_t, low) >> 16 |
           (__builtin_bit_cast(uint32_t, high) & 0xFFFF0000U);
}

// Sixteen lanes read a matrix of 16 columns, row by row. Each gets a column.
template <int BITS>
uint64_t read_transposed(const char *from) {
    struct operands {
        uint64_t read, column;
    } mine = {*reinterpret_cast<const uint64_t *>(from), 0};
    hipkv_emulator_wave_operation(
        [](void *const *lanes) {
            constexpr int ELEMENTS = 64 / BITS;
            for (int i = 0; i < EMULATED_WAVE_SIZE; i++)
                for (int row = 0; row < ELEMENTS; row++) {
                    const auto &reader = *static_cast<operands *>(
                        lanes[i / 16 * 16 + (16 * row + i % 16) / ELEMENTS]);
                    static_cast<operands *>(lanes[i])->column |=
                        (reader.read >> i % ELEMENTS * BITS & ((1 << BITS) - 1)) << BITS * row;
                }
        },
        &mine);
    return mine.column;
}

// It lands at once, so only the simulator finds a missing wait. The source must be aligned.
template <int BYTES, int OFFSET, int CACHE_POLICY>
void load_to_lds(const char *global, char *shared) {
    static_assert(BYTES == 16 && OFFSET == 0 && CACHE_POLICY == 0, "the rest is not emulated");
    reinterpret_cast<ints<4> *>(shared)[hipkv_emulator_thread()->index % EMULATED_WAVE_SIZE] =
        *reinterpret_cast<const ints<4> *>(global);
}

template <uint32_t (*CODE_OF)(float)>
int encode_pair(float low, float high, int word, bool upper_half) {
    const uint32_t pair = CODE_OF(low) | CODE_OF(high) << 8;
    return (int)(upper_half ? (word & 0xFFFFU) | pair << 16 : (word & 0xFFFF0000U) | pair);
}

} // namespace emulator

#endif
