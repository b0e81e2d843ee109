/* Vector arithmetic: operands and their modifiers, around the values of vector_table.h. */
#include "numbers.h"

/* One or two registers: the low words of all lanes, then the high words. */
typedef uint32_t words[2 * LANES];

typedef struct lane_values {
    _Alignas(64) words result;
    uint32_t carries[LANES];
    const uint32_t *sources[3];
    uint64_t vcc;
    int truth_table;
} lane_values;

typedef void lane_function(lane_values *values);

static int bits_of(type t) {
    return t >= T_u64 ? 64 : t >= T_u32 || t == T_bit ? 32 : 16;
}

/* Word `word` of the operand in each lane, and the next one if `is_wide`. */
static inline const uint32_t *fetch(wave *w, const operand *from, int word, bool is_wide,
                                    words spare) {
    if (is_vector(from))
        return lanes_of(w, from) + word * LANES;
    const uint64_t value = scalar_value(w, from) >> 32 * word;
    FOR_LANES (lane)
        spare[lane] = (uint32_t)value;
    if (is_wide)
        FOR_LANES (lane)
            spare[LANES + lane] = (uint32_t)(value >> 32);
    return spare;
}

/* `half` is the one that a packed operation is at, or 0. */
static const uint32_t *read_source(wave *w, const operation *op, const operand *from, type t,
                                   int half, words spare) {
    if (t == T_bit) {
        spread_mask(scalar_value(w, from), spare);
        return spare;
    }
    const bool is_mixed = op->flags & IS_MIXED, widens = is_mixed && from->op_sel_hi;
    const bool takes_high = half ? from->op_sel_hi : from->op_sel;
    const int bits = widens ? 16 : bits_of(t);
    const uint32_t *source =
        fetch(w, from, op->flags & IS_PACKED && bits == 32 && takes_high, bits == 64, spare);

    const int shift = bits == 16 && takes_high ? 16 : from->select_shift;
    const bool negates = from->neg != (half ? from->neg_hi : from->neg_lo);
    /* The table's 64-bit sources are integers, which take no modifiers. */
    if (bits == 64 || (!shift && from->select_bits == 32 && !negates && !from->abs && !widens))
        return source;
    const uint32_t sign = 1U << (bits - 1), cleared = from->abs ? sign : 0;
    const uint32_t flipped = negates ? sign : 0, field = (uint32_t)low_bits(from->select_bits);
    const uint32_t extended = from->sext ? field ^ field >> 1 : 0;
#pragma omp simd /* the source may be the spare */
    FOR_LANES (lane)
        spare[lane] =
            ((((source[lane] >> shift & field) ^ extended) - extended) & ~cleared) ^ flipped;
    if (widens)
        FOR_LANES (lane)
            spare[lane] = f32_bits(f16_value(spare[lane]));
    return spare;
}

static void write_lanes(const wave *w, uint32_t *restrict to, const uint32_t *restrict values) {
    const uint64_t exec = scalar_pair(w, EXEC);
    if (exec == UINT64_MAX) {
        memcpy(to, values, LANES * sizeof *to);
        return;
    }
    uint32_t is_on[LANES];
    spread_mask(exec, is_on);
    FOR_LANES (lane)
        to[lane] ^= (to[lane] ^ values[lane]) & -is_on[lane];
}

/* Lanes that are off give 0. */
static void write_mask(wave *w, const operand *to, const uint32_t *bits) {
    set_scalar_pair(w, to->first, collect_mask(bits) & scalar_pair(w, EXEC));
}

static void write_result(wave *w, const operation *op, const operand *to, words result) {
    if (op->result == T_bit)
        return write_mask(w, to, result);
    uint32_t *target = lanes_of(w, to);
    if (op->result == T_half) {
        const int shift = to->op_sel || op->flags & WRITES_HIGH_HALF ? 16 : 0;
        FOR_LANES (lane)
            result[lane] = result[lane] << shift | (target[lane] & 0xFFFF0000 >> shift);
    } else if (to->select_bits != 32) {
        FOR_LANES (lane)
            result[lane] = (result[lane] & (uint32_t)low_bits(to->select_bits)) << to->select_shift;
    }
    for (int word = 0; word < to->count; word++)
        write_lanes(w, target + word * LANES, result + word * LANES);
}

static void compute(wave *w, const instruction *in, int half, lane_values *values) {
    const operation *op = in->operation;
    _Alignas(64) words spares[3];
    for (int i = 0; i < 3 && op->sources[i]; i++)
        values->sources[i] = in->plain_sources >> i & 1
                                 ? lanes_of(w, &in->operands[op->results + i])
                                 : read_source(w, op, &in->operands[op->results + i],
                                               op->sources[i], half, spares[i]);
    values->vcc = scalar_pair(w, VCC);
    values->truth_table = in->truth_table;
    ((lane_function *)op->detail)(values);
}

static void execute_in_own_lanes(wave *w, const instruction *in) {
    const operation *op = in->operation;
    lane_values low, high;
    compute(w, in, 0, &low);
    if (op->flags & IS_PACKED) {
        compute(w, in, 1, &high);
        if (bits_of(op->result) == 32)
            memcpy(low.result + LANES, high.result, sizeof high.result / 2);
        else
            FOR_LANES (lane)
                low.result[lane] |= high.result[lane] << 16;
    }
    write_result(w, op, &in->operands[0], low.result);
    if (op->results == 2)
        write_mask(w, &in->operands[1], low.carries);
}

/* The moved source stands in a register that no kernel has. */
static void execute(wave *w, const instruction *in) {
    if (!in->dpp.is_used)
        return execute_in_own_lanes(w, in);
    instruction moved = *in;
    operand *source = &moved.operands[in->operation->results];
    const uint64_t exec = scalar_pair(w, EXEC);
    set_scalar_pair(w, EXEC, move_by_dpp(&in->dpp, exec, lanes_of(w, source), w->vectors[VECTORS]));
    source->first = FIRST_VECTOR + VECTORS;
    execute_in_own_lanes(w, &moved);
    set_scalar_pair(w, EXEC, exec);
}

#define LOW(i) (values->sources[i][lane])
#define READ(T, i)                                                                                 \
    (T_##T == T_none  ? (T)0                                                                       \
     : T_##T == T_f32 ? (T)f32_value(LOW(i))                                                       \
     : T_##T == T_f16 ? (T)f16_value(LOW(i))                                                       \
     : sizeof(T) == 8 ? (T)(LOW(i) | (u64)values->sources[i][LANES + lane] << 32)                  \
                      : (T)LOW(i))
#define CARRY(value) (carry = (value) >> 32 & 1, value)
#define U24(x) ((u64)(x) & 0xFFFFFF)
#define I24(x) sign_extended(x, 24)
#define FLUSHING_MAD flushed(flushed(flushed(a) * flushed(b)) + flushed(c))

#define VECTOR(...) ROW(1, 0, __VA_ARGS__)
#define WITH_CARRY(...) ROW(2, 0, __VA_ARGS__)
#define READS_VCC(...) ROW(1, HAS_HIDDEN_VCC, __VA_ARGS__)
#define PACKED(...) ROW(1, IS_PACKED, __VA_ARGS__)
#define MIXED(...) ROW(1, IS_MIXED, __VA_ARGS__)
#define MIXED_HIGH(...) ROW(1, IS_MIXED | WRITES_HIGH_HALF, __VA_ARGS__)

#define ROW(results, flags, name, Result, A, B, C, value)                                          \
    static void name(lane_values *restrict values) {                                               \
        __attribute__((unused)) const u64 vcc = values->vcc;                                       \
        __attribute__((unused)) const int truth_table = values->truth_table;                       \
        _Pragma("GCC ivdep") FOR_LANES (lane) {                                                    \
            __attribute__((unused)) const A a = READ(A, 0);                                        \
            __attribute__((unused)) const B b = READ(B, 1);                                        \
            __attribute__((unused)) const C c = READ(C, 2);                                        \
            u32 carry = 0;                                                                         \
            const Result result = (Result)(value);                                                 \
            values->result[lane] = T_##Result == T_f32   ? f32_bits((float)result)                 \
                                   : T_##Result == T_f16 ? f16_bits((float)result)                 \
                                   : sizeof result == 2  ? (u16)result                             \
                                                         : (u32)result;                            \
            if (sizeof result == 8)                                                                \
                values->result[LANES + lane] = (u32)((u64)result >> 32);                           \
            if ((results) == 2)                                                                    \
                values->carries[lane] = carry;                                                     \
        }                                                                                          \
    }
#include "vector_table.h"
#undef ROW

const operation vector_operations[] = {
#define ROW(results, flags, name, Result, A, B, C, value)                                          \
    {#name, execute, results, T_##Result, {T_##A, T_##B, T_##C}, NO_QUEUE, flags, name},
#include "vector_table.h"
    {0}};

/* Instructions that cross lanes or halves. */

static void read_first_lane(wave *w, const instruction *in) {
    const uint64_t exec = scalar_pair(w, EXEC);
    w->scalars[in->operands[0].first] =
        lanes_of(w, &in->operands[1])[exec ? __builtin_ctzll(exec) : 0];
}

static void read_lane(wave *w, const instruction *in) {
    const operand *o = in->operands;
    w->scalars[o[0].first] = lanes_of(w, &o[1])[scalar_value(w, &o[2]) % LANES];
}

static void write_lane(wave *w, const instruction *in) {
    const operand *o = in->operands;
    lanes_of(w, &o[0])[scalar_value(w, &o[2]) % LANES] = (uint32_t)scalar_value(w, &o[1]);
}

static void move_halves(wave *w, const instruction *in) {
    words result, spare;
    for (int half = 0; half < 2; half++) {
        const operand *from = &in->operands[1 + half];
        const int word = from->op_sel;
        memcpy(result + half * LANES, fetch(w, from, word, false, spare), sizeof spare / 2);
    }
    write_result(w, in->operation, &in->operands[0], result);
}

/* A source lane that is off gives 0. */
static void permute_backward(wave *w, const instruction *in) {
    const uint32_t *addresses = lanes_of(w, &in->operands[1]),
                   *data = lanes_of(w, &in->operands[2]);
    words result;
    FOR_LANES (lane) {
        const uint32_t source = (addresses[lane] + (uint32_t)in->offsets[0]) / 4 % LANES;
        result[lane] = scalar_pair(w, EXEC) >> source & 1 ? data[source] : 0;
    }
    write_lanes(w, lanes_of(w, &in->operands[0]), result);
}

/* In each group of 2 * distance lanes, the upper half of the first register changes places with the
 * lower half of the second. The manual does not say what a lane that is off does. */
static void swap_lanes(wave *w, const instruction *in) {
    if (scalar_pair(w, EXEC) != UINT64_MAX)
        stop(EXIT_CANNOT_JUDGE, w, "some lanes are off");
    const int distance = *(const int *)in->operation->detail;
    uint32_t *first = lanes_of(w, &in->operands[0]), *second = lanes_of(w, &in->operands[1]);
    for (int group = 0; group < LANES; group += 2 * distance)
        for (int lane = group; lane < group + distance; lane++) {
            const uint32_t lower = second[lane];
            second[lane] = first[lane + distance];
            first[lane + distance] = lower;
        }
}

const operation lane_operations[] = {
    {"v_permlane16_swap_b32", swap_lanes, 2, T_u32, .detail = &(const int){16}},
    {"v_permlane32_swap_b32", swap_lanes, 2, T_u32, .detail = &(const int){32}},
    {"v_readfirstlane_b32", read_first_lane, 1, T_u32, {T_u32}},
    {"v_readlane_b32", read_lane, 1, T_u32, {T_u32, T_u32}},
    {"v_writelane_b32", write_lane, 1, T_u32, {T_u32, T_u32}},
    {"v_pk_mov_b32", move_halves, 1, T_u64, {T_u32, T_u32}, NO_QUEUE, IS_PACKED},
    {"ds_bpermute_b32", permute_backward, 1, T_u32, {T_u32, T_u32}, LDS_QUEUE},
    {0}};
