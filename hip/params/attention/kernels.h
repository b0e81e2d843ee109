/* The attention kernels. src/ops/attention/sparse_mla_variants.c holds the table of variants. */
#ifndef HK_PARAMS_ATTENTION_KERNELS_H
#define HK_PARAMS_ATTENTION_KERNELS_H

#include "params/attention/attention.h"

typedef struct hk_attention_kernel {
    hk_kernel kernel;
    int32_t tile_keys;
    int32_t blocks_per_unit; /* that registers allow */
    int32_t key_ns;          /* a busy compute unit's time for one key of one block */
} hk_attention_kernel;

/* A variant on a set of targets. A variant is an array of these that ends with heads == 0. */
typedef struct hk_attention_variant {
    uint32_t targets;
    int32_t heads;                        /* in a block */
    hk_attention_kernel kernels[2][2][2]; /* [is fp16][is 576 wide][is fp8] */
    hk_attention_kernel power_fp8;        /* for bf16 results of DeepSeek-V4's format */
} hk_attention_variant;

// clang-format off
#define HK_WIDTH_KERNELS(X, ...) {X(__VA_ARGS__, HK_WIDE_ROWS), X(__VA_ARGS__, HK_SCALED_FP8)}
#define HK_ATTENTION_KERNELS(X, ...)                                                               \
    {{HK_WIDTH_KERNELS(X, __VA_ARGS__, HIPKV_BF16, 512),                                           \
      HK_WIDTH_KERNELS(X, __VA_ARGS__, HIPKV_BF16, 576)},                                          \
     {HK_WIDTH_KERNELS(X, __VA_ARGS__, HIPKV_FP16, 512),                                           \
      HK_WIDTH_KERNELS(X, __VA_ARGS__, HIPKV_FP16, 576)}},                                         \
    X(__VA_ARGS__, HIPKV_BF16, 512, HK_POWER_FP8)
// clang-format on

HK_EXTERN hk_attention_variant hk_sparse_mla_h8[];
HK_EXTERN hk_attention_variant hk_sparse_mla_h16[];
HK_EXTERN hk_attention_variant hk_sparse_mla_h16_wide[];
HK_EXTERN hk_attention_variant hk_sparse_mla_h32[];
HK_EXTERN hk_attention_variant hk_sparse_mla_h64[];
HK_EXTERN hk_attention_variant hk_sparse_mla_wgmma[];
HK_EXTERN hk_attention_variant hk_sparse_mla_plain[];

/* A block of the balance has HK_BALANCE_BLOCK_ROWS rows, and reads the lengths of all. */
enum { HK_BALANCE_MAX_ROWS = 1024, HK_BALANCE_BLOCK_ROWS = 32 };
HK_EXTERN hk_kernel hk_attention_balance_kernel;

/* Both give the same bits. A block has one head of a row, or HK_MANY_SPLITS_PARTS-th of one. */
enum { HK_FEW_SPLITS = 8, HK_MANY_SPLITS_PARTS = 4 };
HK_EXTERN hk_kernel hk_attention_merge_few_kernel, hk_attention_merge_many_kernel;
HK_EXTERN hk_kernel hk_attention_merge_narrow_kernel; /* a block has one head */

#endif
