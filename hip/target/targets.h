/* The targets of targets.def and their traits, for C11 and for constant expressions in C++17. */
#ifndef HK_TARGET_TARGETS_H
#define HK_TARGET_TARGETS_H

#include <stdbool.h>
#include <stdint.h>

#include "target/targets.def"

#define HK_TARGETS(X, argument) HK_AMD_TARGETS(X, argument) HK_NVIDIA_TARGETS(X, argument)

#define HK_INDEX_ROW(unused, name, ...) HK_INDEX_##name,
enum { HK_TARGETS(HK_INDEX_ROW, ) HK_TARGET_COUNT };

/* Targets are bits, such as HK_GFX942, so that a kernel can serve a set of them. */
#define HK_BIT_ROW(unused, name, ...) HK_##name = 1 << HK_INDEX_##name,
#define HK_FAMILY_ROW(wanted, name, family, ...) | (HK_FAMILY_##family == (wanted) ? HK_##name : 0)
enum { HK_FAMILY_CDNA, HK_FAMILY_RDNA, HK_FAMILY_NVIDIA };
enum {
    HK_TARGETS(HK_BIT_ROW, ) HK_EVERY_TARGET = (1 << HK_TARGET_COUNT) - 1,
    HK_CDNA = 0 HK_TARGETS(HK_FAMILY_ROW, HK_FAMILY_CDNA),
    HK_RDNA = 0 HK_TARGETS(HK_FAMILY_ROW, HK_FAMILY_RDNA),
    HK_NVIDIA = 0 HK_TARGETS(HK_FAMILY_ROW, HK_FAMILY_NVIDIA)
};

#ifdef __NVCC__
#define HK_VENDOR_TARGETS HK_NVIDIA_TARGETS
#define HK_TRAITS_FUNCTION static constexpr __host__ __device__
#elif defined(__cplusplus)
#define HK_VENDOR_TARGETS HK_AMD_TARGETS
#define HK_TRAITS_FUNCTION static constexpr
#else
#define HK_TRAITS_FUNCTION static inline
#endif

/* Expands X(target, argument) for each target of the compiler's vendor. It is for tables that a
 * .hip file defines and the host reads, which must cover whichever target the device has. */
#define HK_FOR_EACH_VENDOR_TARGET(X, argument) HK_VENDOR_TARGETS(HK_VENDOR_ROW, (X, argument))
#define HK_VENDOR_ROW(call, name, ...) HK_VENDOR_CALL(HK_##name, HK_UNPACK call)
#define HK_VENDOR_CALL(...) HK_VENDOR_APPLY(__VA_ARGS__)
#define HK_VENDOR_APPLY(target, X, argument) X(target, argument)
#define HK_UNPACK(...) __VA_ARGS__

typedef struct hk_traits {
    int wave_size;
    bool has_xcds;
    int xcd_units; /* compute units of an XCD, for a runtime that cannot count XCDs */
    /* RDNA reports WGPs: pairs of compute units, with twice the LDS that a block may have. */
    int units_per_reported_unit;
    int lds_banks; /* for reads */
    int lds_kib;   /* the most that a block may have; some NVIDIA chips of a target have less */

    /* The attention planner's model of time. It was fitted on an H100; only the ratios matter. */
    float block_ns;          /* to start and finish a block */
    float block_head_ns;     /* and that much more for each of its heads */
    float combine_ns;        /* to launch the kernel that combines KV splits */
    float unit_bytes_per_ns; /* a compute unit's share of the memory bandwidth */
    int l2_partial_mib;      /* partial results that stay in L2 until they are combined */
} hk_traits;

#define HK_TRAITS_ROW(unused, name, family, wave_size, xcd_units, ...)                             \
    case HK_##name: {                                                                              \
        const hk_traits traits = {wave_size, (xcd_units) > 0, xcd_units, __VA_ARGS__};             \
        return traits;                                                                             \
    }

/* `target` is one bit, or the 0 of a compiler's host pass. That pass parses the kernels but emits
 * none, so any row serves it. */
HK_TRAITS_FUNCTION hk_traits hk_traits_of(uint32_t target) {
    switch (target) {
    default:
#ifdef __NVCC__
        HK_NVIDIA_TARGETS(HK_TRAITS_ROW, ) HK_AMD_TARGETS(HK_TRAITS_ROW, )
#else
        HK_TARGETS(HK_TRAITS_ROW, )
#endif
    }
}

#endif
