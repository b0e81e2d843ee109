// A codec turns cache rows into a tile of operands for the matrix instruction. It has:
//
//   STORAGES, WIDTH             the rows that it reads
//   OUT_DTYPE, MMA_DTYPE        the type of the call's output, and of the tile
//   IS_COPY                     whether the tile holds the cache's own bytes
//   HAS_FACTORS, HAS_MANTISSAS  what the loop must apply to S and P, from scales<KEYS>
//   loader<Filler>              one thread's part in filling a tile:
//     fetch, decode             from the cache to the registers of `in_flight`, and from those on
//     copy                      with IS_COPY, both at once by asynchronous copies
//     load_unaligned            both at once, for a row that cannot be loaded in whole pieces
#ifndef HK_KERNELS_ATTENTION_CODECS_CODECS_H
#define HK_KERNELS_ATTENTION_CODECS_CODECS_H

#include "kernels/attention/codecs/16bit.h"
#include "kernels/attention/codecs/fp8_pow2.h"
#include "kernels/attention/codecs/fp8_scaled.h"

// X(arguments, codec) for each. Together they read every cache, once.
#define HK_FOR_EACH_CODEC(X, ...)                                                                  \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_BF16, 512>)                                            \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_BF16, 576>)                                            \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_FP16, 512>)                                            \
    X(__VA_ARGS__, hipkv::codec_16bit<HIPKV_FP16, 576>)                                            \
    X(__VA_ARGS__, hipkv::codec_fp8_scaled<HIPKV_BF16, 512>)                                       \
    X(__VA_ARGS__, hipkv::codec_fp8_scaled<HIPKV_BF16, 576>)                                       \
    X(__VA_ARGS__, hipkv::codec_fp8_scaled<HIPKV_FP16, 512>)                                       \
    X(__VA_ARGS__, hipkv::codec_fp8_scaled<HIPKV_FP16, 576>)                                       \
    X(__VA_ARGS__, hipkv::codec_fp8_pow2<512>)

#endif
