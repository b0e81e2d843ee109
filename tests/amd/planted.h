/* Kernels with a fault that can be switched on, to show that the simulator finds it. */
#ifndef HK_TESTS_AMD_PLANTED_H
#define HK_TESTS_AMD_PLANTED_H

#include "runtime/kernel.h"

enum { PLANTED_THREADS = 128, PLANTED_LDS_BYTES = 4 * PLANTED_THREADS };

/* planted_copy moves a word for each thread in one of these ways. */
typedef enum {
    BY_VECTOR_LOAD,    /* the fault: no wait */
    BY_SECOND_LOAD,    /* the wait covers only the first of two loads */
    BY_SCALAR_LOAD,    /* the wait counts on the order of scalar loads; all threads copy word 0 */
    BY_LDS,            /* no wait for the read */
    BY_DIRECT_LOAD,    /* no wait for the load to LDS */
    BY_ANOTHER_WAVE,   /* its wait for the load to LDS comes after the barrier */
    BY_EXCHANGE,       /* no wait between a store to LDS and the barrier */
    WITHOUT_BARRIER,   /* another wave reads that store, and no barrier lies between */
    FROM_NEXT_WORD,    /* each thread reads one word further */
    THROUGH_NEXT_WORD, /* the same in LDS */
    WITH_INSTRUCTION,  /* one that the simulator lacks */
    WITH_MODIFIER,     /* the same */
    FROM_NEW_REGISTER, /* it is never written */
    FROM_NEW_LDS       /* the same */
} planted_way;

typedef struct planted_params {
    uint32_t *to;
    const uint32_t *from;
    int32_t way, is_faulty;
} planted_params;

enum { PLANTED_SIDE = 16, PLANTED_DEPTH = 32 };

/* planted_product takes two bf16 matrices [SIDE][DEPTH], and gives left times right transposed. The
 * fault: one lane takes its neighbour's operand. planted_divide takes a pair for each thread. */
HK_EXTERN hk_kernel planted_copy_kernel, planted_product_kernel, planted_divide_kernel;

#endif
