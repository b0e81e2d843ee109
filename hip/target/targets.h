/* The targets of targets.def and their traits, for C11 and for constant expressions in C++17. */
#ifndef HK_TARGET_TARGETS_H
#define HK_TARGET_TARGETS_H

#include <hipkv/tensor.h>
#include <stdbool.h>
#include <stdint.h>

#include "target/targets.def"

/* The words of the table. They are macros, so that #if can test them. */
#define HK_MFMA_K16 1
#define HK_MFMA_K32 2
#define HK_WMMA_GFX11 3
#define HK_WMMA_GFX12 4
#define HK_MMA_SYNC 5

#define HK_NO_FP8 0
#define HK_OCP 1
#define HK_FNUZ 2

#define HK_PDL 1                      /* kernels wait for the previous one, so may start early */
#define HK_WGMMA 2                    /* Hopper's matrix instruction for four warps */
#define HK_FLUSHES_SUBNORMALS 4       /* the matrix instruction takes them for zero */
#define HK_CONVERTS_BF16 8            /* from fp32, in one instruction */
#define HK_READS_LDS_IN_LANE_ORDER 16 /* 16-byte reads too, for the count of conflicts */
#define HK_CLUSTERS 32                /* a few blocks run together, and read each other's memory */
#define HK_READS_TRANSPOSED 64        /* from LDS, in one instruction */
#define HK_WIDENS_FP8 128             /* scaled pairs of codes to bf16, and of e2m1 to fp32 */
#define HK_SWAPS_LANES 256            /* 16 or 32 apart, between two registers, without LDS */
#define HK_LOADS_TO_LDS 512           /* 16 bytes a lane, with no register between */

typedef struct hk_traits {
    int matrix;             /* the instruction of hipkv::matrix, such as HK_MFMA_K16 */
    hipkv_dtype native_fp8; /* the e4m3 encoding that it converts and multiplies, if any */
    int wave_size;
    bool has_xcds;
    int xcd_units; /* compute units of an XCD, for a runtime that cannot count XCDs */
    /* RDNA reports WGPs: pairs of compute units, with twice the LDS that a block may have. */
    int units_per_reported_unit;
    int lds_banks; /* for reads */
    int lds_kib;   /* the most that a block may have; some NVIDIA chips of a target have less */

    /* The attention planner's model of time. Only the ratios matter. */
    float block_ns;          /* to start and finish a block */
    float block_head_ns;     /* and that much more for each of its heads */
    float combine_ns;        /* of the kernel that combines KV splits, if they are small */
    float unit_bytes_per_ns; /* a compute unit's share of the memory bandwidth */
    int l2_partial_mib;      /* partial results that stay in L2 until they are combined */

    uint32_t features; /* HK_PDL and the rest */
} hk_traits;

#define HK_SKIP_ROW(...)
#define HK_TARGETS(X, a) HK_AMD_TABLE(X, HK_SKIP_ROW, a) HK_NVIDIA_TABLE(X, HK_SKIP_ROW, a)

#ifdef __NVCC__
#define HK_VENDOR_TABLE HK_NVIDIA_TABLE
#define HK_OTHER_VENDOR_TABLE HK_AMD_TABLE
#define HK_TRAITS_FUNCTION static constexpr __host__ __device__
#else
#define HK_VENDOR_TABLE HK_AMD_TABLE
#define HK_OTHER_VENDOR_TABLE HK_NVIDIA_TABLE
#ifdef __cplusplus
#define HK_TRAITS_FUNCTION static constexpr
#else
#define HK_TRAITS_FUNCTION static inline
#endif
#endif

#define HK_INDEX_ROW(unused, name, ...) HK_INDEX_##name,
enum { HK_TARGETS(HK_INDEX_ROW, ) HK_TARGET_COUNT };

/* Targets are bits, such as HK_GFX942, so that a kernel can serve a set of them. */
#define HK_BIT_ROW(unused, name, ...) HK_##name = 1 << HK_INDEX_##name,
#define HK_FAMILY_ROW(wanted, name, family, ...) | (HK_FAMILY_##family == (wanted)) * HK_##name
enum { HK_FAMILY_CDNA, HK_FAMILY_RDNA, HK_FAMILY_NVIDIA };
enum {
    HK_TARGETS(HK_BIT_ROW, ) HK_EVERY_TARGET = (1 << HK_TARGET_COUNT) - 1,
    HK_CDNA = 0 HK_TARGETS(HK_FAMILY_ROW, HK_FAMILY_CDNA),
    HK_RDNA = 0 HK_TARGETS(HK_FAMILY_ROW, HK_FAMILY_RDNA),
    HK_NVIDIA = 0 HK_TARGETS(HK_FAMILY_ROW, HK_FAMILY_NVIDIA)
};

/* Expands X(target, arguments) for each target of the compiler's vendor. It is for tables that a
 * .hip file defines and the host reads, which must cover whichever target the device has. */
#define HK_FOR_EACH_VENDOR_TARGET(X, ...)                                                          \
    HK_VENDOR_TABLE(HK_VENDOR_ROW, HK_SKIP_ROW, (X, __VA_ARGS__))
#define HK_VENDOR_ROW(call, name, ...) HK_VENDOR_CALL(HK_##name, HK_UNPACK call)
#define HK_VENDOR_CALL(...) HK_VENDOR_APPLY(__VA_ARGS__)
#define HK_VENDOR_APPLY(target, X, ...) X(target, __VA_ARGS__)
#define HK_UNPACK(...) __VA_ARGS__

#define HK_NO_FP8_DTYPE HIPKV_DTYPE_NONE
#define HK_OCP_DTYPE HIPKV_FP8_E4M3
#define HK_FNUZ_DTYPE HIPKV_FP8_E4M3_FNUZ
#define HK_TRAITS_ROW(unused, name, family, matrix, fp8, wave, xcd, units, banks, kib, costs, has) \
    case HK_##name: {                                                                              \
        const hk_traits traits = {                                                                 \
            HK_##matrix, HK_##fp8##_DTYPE, wave, (xcd) > 0, xcd, units, banks,                     \
            kib,         HK_COSTS_##costs, has};                                                   \
        return traits;                                                                             \
    }

/* `target` is one bit, or the 0 of a compiler's host pass. That pass parses the kernels but emits
 * none, so the vendor's first row serves it. */
HK_TRAITS_FUNCTION hk_traits hk_traits_of(uint32_t target) {
    switch (target) {
    default:
        HK_VENDOR_TABLE(HK_TRAITS_ROW, HK_SKIP_ROW, )
        HK_OTHER_VENDOR_TABLE(HK_TRAITS_ROW, HK_SKIP_ROW, )
    }
}

#endif
