// Types and helpers that both vendors' primitives are written with.
#ifndef HK_TARGET_COMMON_H
#define HK_TARGET_COMMON_H

#include <hipkv/tensor.h>

#include "hip_kernel.h"
#include "runtime/kernel.h"
#include "target/compiled.h"

#define HK_DEVICE __device__ __forceinline__

// Register arrays need constant indices. In the emulator, unrolling would only slow the build.
#ifdef HK_EMULATOR
#define UNROLL
#define NO_UNROLL
#define UNROLL_BY(count)
#else
#define UNROLL _Pragma("unroll")
#define HK_PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) HK_PRAGMA(unroll count)
#define NO_UNROLL UNROLL_BY(1)
#endif

namespace hipkv {

constexpr uint32_t TARGET = HK_TARGET; // 0 in the compiler's host pass
constexpr int WAVE_SIZE = HK_WAVE_SIZE;
// The e4m3 encoding that the chip converts and multiplies by itself, if any.
constexpr hipkv_dtype NATIVE_FP8 = hk_traits_of(TARGET).native_fp8;
// The matrix instruction takes subnormal operands for zero.
constexpr bool FLUSHES_SUBNORMAL_OPERANDS = HK_HAS(HK_FLUSHES_SUBNORMALS);

// COUNT values that are loaded or stored as one.
template <typename Value, int COUNT>
struct alignas(sizeof(Value) * COUNT < 16 ? sizeof(Value) * COUNT : 16) packet {
    Value at[COUNT];
};
using bytes8 = packet<uint32_t, 2>;
using bytes16 = packet<uint32_t, 4>;

constexpr int ZERO_BYTES = 1152; // at zero_bytes(): a whole cache row

// A number as a type, for generic lambdas.
template <int NUMBER>
struct constant {
    static constexpr int VALUE = NUMBER;
    HK_DEVICE constexpr operator int() const { return NUMBER; }
};

template <typename To, typename From>
HK_DEVICE To bits_as(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <typename Value>
HK_DEVICE constexpr Value lesser(Value a, Value b) {
    return a < b ? a : b;
}

template <typename Value>
HK_DEVICE constexpr Value greater(Value a, Value b) {
    return a > b ? a : b;
}

// Both values are worked out, so there is no branch. For AMD, clang 22 miscompiles a branch of
// three or more ways if one way's value is free, as a cast or a truncation is: it may get a stale
// register.
template <typename Value>
HK_DEVICE constexpr Value either(bool takes_first, Value first, Value second) {
    return takes_first ? first : second;
}

template <int COUNT, typename Body>
HK_DEVICE void for_each(Body body) {
    UNROLL
    for (int i = 0; i < COUNT; i++)
        body(i);
}

// The same for a body that is small only once it knows i, and so too large for the pragma.
template <int COUNT, int FIRST = 0, typename Body>
HK_DEVICE void spell_out(Body body) {
#ifdef HK_EMULATOR
    for_each<COUNT>(body);
#else
    if constexpr (FIRST < COUNT) {
        body(FIRST);
        spell_out<COUNT, FIRST + 1>(body);
    }
#endif
}

// Two unrolled loops around body(i, j).
template <int OUTER, int INNER, typename Body>
HK_DEVICE void for_each(Body body) {
    UNROLL
    for (int i = 0; i < OUTER; i++) {
        UNROLL
        for (int j = 0; j < INNER; j++)
            body(i, j);
    }
}

// At an address that is aligned for the type.
template <typename Value>
HK_DEVICE Value load(const void *from) {
    return *static_cast<const Value *>(from);
}

template <typename Value>
HK_DEVICE void store(void *to, const Value &value) {
    *static_cast<Value *>(to) = value;
}

// The block's shared memory. It starts as garbage.
template <typename Layout>
HK_DEVICE Layout &shared_memory() {
    return *reinterpret_cast<Layout *>(hk_dynamic_shared());
}

} // namespace hipkv

#endif
