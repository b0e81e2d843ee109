// The lists of codecs that variants are compiled for. Each calls X(arguments, codec).
#ifndef HK_KERNELS_ATTENTION_CODECS_CODECS_H
#define HK_KERNELS_ATTENTION_CODECS_CODECS_H

#include "kernels/attention/codecs/16bit.h"
#include "kernels/attention/codecs/fp8_codes.h"
#include "kernels/attention/codecs/fp8_pow2.h"
#include "kernels/attention/codecs/fp8_scaled.h"
#include "kernels/attention/codecs/fp8_unscaled.h"
#include "kernels/attention/codecs/microscaled.h"

#define HK_16BIT_CODECS(latent, X, ...)                                                            \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_BF16, latent>)                                         \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_BF16, (latent) + 64>)                                  \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_FP16, latent>)                                         \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_FP16, (latent) + 64>)

#define HK_LATENT_CODECS(latent, X, ...)                                                           \
    HK_16BIT_CODECS(latent, X, __VA_ARGS__)                                                        \
    X(__VA_ARGS__, hipkv::codec_fp8_scaled<latent>)                                                \
    X(__VA_ARGS__, hipkv::codec_fp8_scaled<(latent) + 64>)

// With HK_RARER_CODECS, these read every cache whose values are 512 wide. Of two that read the
// same, the first wins.
#define HK_COMMON_CODECS(X, ...)                                                                   \
    X(__VA_ARGS__, hipkv::codec_fp8_pow2<512>)                                                     \
    HK_LATENT_CODECS(512, X, __VA_ARGS__)

// For DeepSeek-V4.1's rows, for two caches of unlike classes, and for GLM's rows without RoPE.
#define HK_MICROSCALED_CODEC hipkv::codec_microscaled<HK_STORED_MICROSCALED | HK_STORED_UNLIKE>
#define HK_RARER_CODECS(X, ...)                                                                    \
    X(__VA_ARGS__, HK_MICROSCALED_CODEC)                                                           \
    X(__VA_ARGS__, hipkv::codec_fp8_scaled<512, true>)

#define HK_PRODUCT_CODECS(X, ...)                                                                  \
    X(__VA_ARGS__, hipkv::codec_fp8_products<512>)                                                 \
    X(__VA_ARGS__, hipkv::codec_fp8_products<576>)

#define HK_CODECS_WITH_PRODUCTS(X, ...)                                                            \
    HK_COMMON_CODECS(X, __VA_ARGS__)                                                               \
    HK_PRODUCT_CODECS(X, __VA_ARGS__)

#define HK_ALL_CODECS(X, ...)                                                                      \
    HK_CODECS_WITH_PRODUCTS(X, __VA_ARGS__)                                                        \
    HK_LATENT_CODECS(256, X, __VA_ARGS__)                                                          \
    HK_RARER_CODECS(X, __VA_ARGS__)

// The chips that have CDNA's own loops, and the codecs of those. The ones for fp8 give only bf16.
#define HK_MFMA_TARGETS (HK_GFX942 | HK_GFX950)
#define HK_UNSCALED_CODECS(X, ...)                                                                 \
    HK_16BIT_CODECS(512, X, __VA_ARGS__)                                                           \
    X(__VA_ARGS__, hipkv::codec_fp8_pow2<512>)                                                     \
    X(__VA_ARGS__, hipkv::codec_fp8_unscaled<512>)                                                 \
    X(__VA_ARGS__, hipkv::codec_fp8_unscaled<576>)                                                 \
    X(__VA_ARGS__, hipkv::codec_fp8_unscaled<576, HK_STORED_FP8_FP32_PER_128>)                     \
    X(__VA_ARGS__, hipkv::codec_fp8_unscaled<512, HK_STORED_FP8_FP32_PER_128>)                     \
    X(__VA_ARGS__, hipkv::codec_microscaled<HK_STORED_MICROSCALED, HK_IF_NO_FOREIGN_FNUZ>)

#endif
