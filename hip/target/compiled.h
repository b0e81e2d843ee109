/* The target that is being compiled, or emulated, and those of its traits that #if must see. */
#ifndef HK_TARGET_COMPILED_H
#define HK_TARGET_COMPILED_H

#include "target/targets.h"

#ifdef __NVCC__
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define HK_CUDA_ARCH (__CUDA_ARCH__ + 1)
#elif defined(__CUDA_ARCH__)
#define HK_CUDA_ARCH __CUDA_ARCH__
#else
#define HK_CUDA_ARCH 0
#endif
#define HK_OR_CHIP(unused, chip, build, number, threads) | (HK_CUDA_ARCH == (number))
#else
/* The compiler defines __CHIP__ as 1. That alone gains a comma here, and so selects the 1. */
#define HK_OR_CHIP(unused, chip, ...) | HK_IS_ONE(__##chip##__)
#define HK_IS_ONE(macro) HK_IS_EXPANDED_ONE(macro)
#define HK_IS_EXPANDED_ONE(value) HK_SECOND(HK_COMMA_IF_##value 1, 0, )
#define HK_COMMA_IF_1 ,
#define HK_SECOND(...) HK_SECOND_OF(__VA_ARGS__)
#define HK_SECOND_OF(first, second, ...) (second)
#endif

/* Expands to the sum, over targets, of (column) * (0 | is this chip | is that chip ...). */
#define HK_SUM_OF(column) ((0 HK_VENDOR_TABLE(HK_NEXT_TERM, HK_OR_CHIP, column)))
#define HK_NEXT_TERM(column, ...) ) + (column(__VA_ARGS__)) * (0

#define HK_BIT_COLUMN(name, ...) HK_##name
#define HK_MATRIX_COLUMN(name, family, matrix, ...) HK_##matrix
#define HK_FP8_COLUMN(name, family, matrix, fp8, ...) HK_##fp8
#define HK_WAVE_COLUMN(name, family, matrix, fp8, wave, ...) wave
#define HK_FEATURE_COLUMN(name, family, matrix, fp8, wave, xcd, units, banks, kib, costs, has) has

#if HK_SUM_OF(HK_WAVE_COLUMN)
#define HK_COMPILED HK_SUM_OF
#elif defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || defined(HK_EMULATOR)
#error "hip/target/targets.def does not list this chip"
#else
/* The host pass has the vendor's first row, as in hk_traits_of. */
#define HK_COMPILED(column) (HK_VENDOR_TABLE(HK_FIRST_TERM, HK_SKIP_ROW, column) 0)
#define HK_FIRST_TERM(column, ...) 1 ? (column(__VA_ARGS__)):
#endif

enum { HK_TARGET = HK_SUM_OF(HK_BIT_COLUMN) }; /* 0 in the host pass */
#define HK_MATRIX HK_COMPILED(HK_MATRIX_COLUMN)
#define HK_FP8 HK_COMPILED(HK_FP8_COLUMN)
#define HK_WAVE_SIZE HK_COMPILED(HK_WAVE_COLUMN)
#define HK_HAS(feature) ((HK_COMPILED(HK_FEATURE_COLUMN) & (feature)) != 0)

#endif
