/* Kernels that each use a few primitives of hip/target, and write down what those gave. */
#ifndef HK_PROBES_PRIMITIVES_H
#define HK_PROBES_PRIMITIVES_H

#include "params/views.h"

enum { HK_PROBE_THREADS = 256 };

/* `records` has one for each thread, or one in all. The host fills in their first part. */
typedef struct hk_probe_params {
    void *records;
    int64_t count; /* a kernel says of what */
} hk_probe_params;

typedef struct hk_thread_record {
    uint32_t value;
    uint32_t source; /* a lane, modulo the wave's size */

    uint32_t thread, lane, block, wave_size;
    uint32_t shuffled;              /* the source's value */
    uint32_t shuffled_in_group;     /* the same, with the source modulo 8 in a group of 8 lanes */
    uint32_t uniform;               /* the wave's index */
    uint32_t from_wave, from_block; /* the value of thread ^ 17, and of the mirrored thread */
    uint32_t block_sum;             /* of the values */
    uint32_t group_sums[6];         /* over aligned groups of 2, 4, ... lanes, up to the wave */
    uint32_t running_sum;           /* over this lane and those below it */
    uint32_t broadcast;             /* the value of the lane that has the wave's index */
    uint32_t swapped[2][2];         /* the value and the source, 16 and 32 apart, if the chip can */
    uint64_t ballot;                /* of the values' lowest bits */
    uint64_t largest; /* in record 0, from 0: of value << 32 | source, over the launch */
} hk_thread_record;

typedef struct hk_arithmetic_record {
    float a, b, c;
    uint32_t bits[2];

    float max, min, fused, unfused, quotient; /* of a and b; a * b + c twice; a / b */
    float exp2, log2, reciprocal;             /* of c, of |b|, and of b */
    uint32_t bit_count, lowest_bit, picked;   /* picked is bytes 6, 1, 4 and 3 */
} hk_arithmetic_record;

enum { HK_PROBE_FP8_TYPES = 3 /* from HIPKV_FP8_E4M3 on */ };

typedef struct hk_conversion_record {
    float values[8];
    uint32_t codes;

    uint16_t bf16[8], fp16[8], quick_bf16[8], quick_fp16[8];
    uint8_t fp8[HK_PROBE_FP8_TYPES][8];
    float from_fp16, from_fp8[HK_PROBE_FP8_TYPES][4];
} hk_conversion_record;

/* Thread t loads from bytes + t. It loads piece t with a condition, from a pointer that it chooses,
 * and through shared memory; each of the three gives zeros if t is odd. */
typedef struct hk_memory_record {
    uint8_t bytes[HK_PROBE_THREADS * 16];

    uint8_t loaded[HK_PROBE_THREADS][16], copied[HK_PROBE_THREADS][16];
    uint8_t if_wanted[HK_PROBE_THREADS][16], chosen[HK_PROBE_THREADS][16];
} hk_memory_record;

enum { HK_PROBE_ROWS = 128, HK_PROBE_COLUMNS = 64, HK_PROBE_ROW_BYTES = 128 };

/* Rows of 16-bit or fp8 elements. Only the former are also transposed. */
typedef struct hk_matrix_operands {
    uint8_t left[HK_PROBE_ROWS][HK_PROBE_ROW_BYTES], right[HK_PROBE_COLUMNS][HK_PROBE_ROW_BYTES];
    uint16_t transposed[HK_PROBE_ROW_BYTES / 2][HK_PROBE_ROWS];
} hk_matrix_operands;

/* Ways to the same product. */
enum {
    HK_BY_COORDINATES,
    HK_BY_STORE,
    HK_BY_TRANSPOSED_LOAD,
    HK_BY_REGISTERS,
    HK_BY_PAIRS,
    HK_BY_WGMMA,
    HK_PROBE_WAYS
};

/* A way that the type or the target lacks is left as it was. */
typedef struct hk_matrix_record {
    hk_matrix_operands operands;

    float products[HK_PROBE_WAYS][HK_PROBE_COLUMNS][HK_PROBE_ROWS];
} hk_matrix_record;

/* Lets the next kernel start, idles for some tens of microseconds if asked, and only then copies.
 */
typedef struct hk_late_copy_params {
    uint32_t *to;
    const uint32_t *from;
    int32_t words, idles;
} hk_late_copy_params;

HK_EXTERN hk_kernel hk_probe_threads_kernel, hk_probe_arithmetic_kernel,
    hk_probe_conversions_kernel, hk_probe_memory_kernel, hk_probe_bf16_matrix_kernel,
    hk_probe_fp16_matrix_kernel, hk_probe_fp8_matrix_kernel, hk_late_copy_kernel;

/* Reverses `count` words through shared memory. Set its shared_bytes before the first launch. */
HK_EXTERN hk_kernel hk_probe_shared_kernel;

#endif
