/* The simulated CDNA chip: instructions, kernels and waves. docs/simulator.md is its manual. */
#ifndef HK_SIMULATOR_MACHINE_H
#define HK_SIMULATOR_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { LANES = 64, MAX_WAVES = 16, MAX_OPERANDS = 6 };

/* The first is NaN as fp32, bf16 and fp16. A maximum would ignore that, so registers and LDS take
 * turns with the second, which is huge. As an index, each is neither padding nor in range. */
enum { NAN_GARBAGE = 0x7FF57FD3, HUGE_GARBAGE = 0x7B7B7B7B };

/* The process ends with one of these: the code is wrong, or the simulator cannot tell. */
enum { EXIT_FAULT = 70, EXIT_CANNOT_JUDGE = 69 };

typedef struct chip {
    const char *name;
    int compute_units, lds_bytes;
    bool is_fp8_fnuz, flushes_matrix_subnormals;
} chip;
__attribute__((const)) const chip *simulated_chip(void);

/* Scalar registers have their hardware numbers, and the vector file follows them. */
enum { FLAT_SCRATCH = 102, VCC = 106, M0 = 124, EXEC = 126, FIRST_VECTOR = 128, VECTORS = 512 };

/* How an instruction reads or writes an operand. `bit` is one bit a lane, in two scalar registers.
 * A 16-bit result zeroes the other half of its register, but `half` keeps it. */
typedef enum { T_none, T_bit, T_half, T_u16, T_i16, T_f16, T_u32, T_i32, T_f32, T_u64, T_i64 } type;

typedef struct operand {
    int first, count; /* registers; a constant has none */
    uint64_t constant;
    bool is_float; /* an inline constant such as 1.0, whose bits follow the type that is read */
    bool neg, abs, sext;
    bool op_sel, op_sel_hi, neg_lo, neg_hi;
    int select_shift, select_bits; /* SDWA */
} operand;

typedef struct dpp_control {
    bool is_used;
    int16_t sources[LANES]; /* negative for a lane that has none */
    int row_mask, bank_mask, bound_ctrl;
} dpp_control;

/* dpp.c. The second returns the lanes that the instruction writes. */
bool read_dpp_pattern(const char *word, dpp_control *to);
uint64_t move_by_dpp(const dpp_control *control, uint64_t exec, const uint32_t *from, uint32_t *to);

/* Loads return in order within a queue, except scalar ones. */
typedef enum { NO_QUEUE, VM_QUEUE, LDS_QUEUE, SCALAR_QUEUE, QUEUES } queue;

typedef struct wave wave;
typedef struct instruction instruction;

/* A row of the instruction tables. */
typedef struct operation {
    const char *name;
    void (*execute)(wave *w, const instruction *in);
    int results; /* leading operands that it writes */
    type result, sources[3];
    queue queue;
    unsigned flags;
    const void *detail; /* for `execute` */
} operation;
enum { IS_PACKED = 1, IS_MIXED = 2, WRITES_HIGH_HALF = 4, HAS_HIDDEN_VCC = 8, IS_MATRIX = 16 };

/* Each table ends with an empty row. */
extern const operation scalar_operations[], vector_operations[], lane_operations[],
    matrix_operations[], memory_operations[];

/* One bit for each register. The last stands for all that lie further on too. */
enum { SET_WORDS = (FIRST_VECTOR + VECTORS) / 64 + 2, LAST_IN_SET = 64 * SET_WORDS - 1 };
typedef struct register_set {
    uint64_t words[SET_WORDS];
} register_set;

static inline void add_register(register_set *set, int index) {
    index = index < LAST_IN_SET ? index : LAST_IN_SET;
    set->words[index / 64] |= UINT64_C(1) << index % 64;
}

struct instruction {
    const operation *operation; /* null if unknown */
    register_set registers;     /* of all operands */
    char *text;
    uint32_t address, bytes; /* the address is the one in the code object */
    int num_operands;
    unsigned plain_sources; /* a bit for each that is a vector register, read as it is */
    operand operands[MAX_OPERANDS];
    int offsets[2], truth_table, vmcnt, lgkmcnt; /* a count is negative unless it is waited for */
    bool is_b_bf8, is_a_fp4, is_b_fp4;           /* in a product that takes several formats */
    dpp_control dpp;
};

/* Which scalar registers a wave starts with, from the kernel's descriptor; -1 for none. */
typedef struct entry_state {
    int scratch_descriptor, arguments, block_index, scratch_offset;
} entry_state;

enum { MAX_ARGUMENTS = 32 };

/* The address in gfx90a's scratch descriptor. It only tells that descriptor from others. */
enum { SCRATCH_BASE = 0x5C000000 };

typedef struct kernel {
    const char *name;
    const char *unsupported; /* null, or why the simulator cannot run it */
    const char *image;       /* the loaded code object */
    uint32_t address, code_bytes;
    int vector_registers, accumulator_offset, used_vector_registers;
    int static_lds_bytes, scratch_bytes, max_threads;
    entry_state entry;
    int num_arguments, argument_bytes;
    struct {
        int offset, bytes;
    } arguments[MAX_ARGUMENTS];

    /* These are decoded before the first launch. */
    instruction *instructions;
    int num_instructions;
    int *index_at_word; /* -1 inside an instruction */
    bool has_matrix_instruction;
    char *executed; /* '1' for each instruction that has run, else 0 */
} kernel;

/* An access that may still be on its way: number `serial` in one of a wave's queues. */
typedef struct ticket {
    uint32_t serial;
    uint8_t queue, wave;
} ticket;

typedef struct block {
    const kernel *kernel;
    uint32_t index;
    wave *waves;
    char *lds;
    uint32_t lds_bytes;
    ticket *lds_tickets; /* of the last store or direct load to each word */
    bool is_odd;         /* it runs its waves backwards, and has the other garbage */
    FILE *trace;
    bool has_multiplied;
} block;

struct wave {
    _Alignas(64) uint32_t vectors[VECTORS + 1][LANES]; /* the last is for DPP */
    uint32_t scalars[FIRST_VECTOR];
    bool scc;
    enum { RUNNING, AT_BARRIER, ENDED } state;
    int index, next; /* in the block; of the instructions */
    const instruction *current;
    uint32_t steps;
    block *block;
    char *scratch; /* each lane's bytes, one lane after another */
    uint32_t issued[QUEUES], waited[QUEUES];
    uint32_t waited_at_barrier[QUEUES]; /* what the other waves may rely on */
    ticket tickets[FIRST_VECTOR + VECTORS];
    register_set suspects; /* those that the kernel lacks, or whose load may be on its way */
};

#define FOR_LANES(lane) for (int lane = 0; lane < LANES; lane++)
#define FOR_ACTIVE_LANES(lane, w)                                                                  \
    for (uint64_t left = scalar_pair(w, EXEC), lane; left && (lane = __builtin_ctzll(left), true); \
         left &= left - 1)

static inline uint64_t scalar_pair(const wave *w, int first) {
    return w->scalars[first] | (uint64_t)w->scalars[first + 1] << 32;
}

static inline void set_scalar_pair(wave *w, int first, uint64_t value) {
    memcpy(&w->scalars[first], &value, sizeof value);
}

/* Gives each lane its bit of the mask. By halves, the compiler can use vectors. */
static inline void spread_mask(uint64_t mask, uint32_t *bits) {
    for (int half = 0; half < 2; half++)
#pragma omp simd
        for (int i = 0; i < 32; i++)
            bits[32 * half + i] = (uint32_t)(mask >> 32 * half) >> i & 1;
}

static inline uint64_t collect_mask(const uint32_t *bits) {
    uint32_t low = 0, high = 0;
#pragma omp simd reduction(| : low, high)
    for (int i = 0; i < 32; i++) {
        low |= bits[i] << i;
        high |= bits[32 + i] << i;
    }
    return low | (uint64_t)high << 32;
}

/* A constant, or one or two scalar registers. */
static inline uint64_t scalar_value(const wave *w, const operand *from) {
    return from->count == 0   ? from->constant
           : from->count == 1 ? w->scalars[from->first]
                              : scalar_pair(w, from->first);
}

static inline bool is_vector(const operand *of) {
    return of->first >= FIRST_VECTOR;
}

/* The lanes of an operand's first register. Those of the next follow. */
static inline uint32_t *lanes_of(wave *w, const operand *of) {
    return (uint32_t *)w->vectors + (ptrdiff_t)(of->first - FIRST_VECTOR) * LANES;
}

/* Ends the process. Names the kernel and the instruction that `w` is at, unless it is null. */
__attribute__((format(printf, 3, 4))) _Noreturn void stop(int status, const wave *w,
                                                          const char *format, ...);

/* calloc that stops when there is no memory. */
void *must_allocate(size_t count, size_t size);

void fill_with_garbage(void *memory, size_t bytes, uint32_t garbage);

#endif
