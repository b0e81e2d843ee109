/* MFMA on 16 by 16 tiles: D = A B + C, whatever EXEC holds.
 *
 * The layouts are the formulas that AMD's matrix instruction calculator prints. With n elements of
 * an operand in a lane, A[i][k] and B[k][i] are element k % n of lane 16 * (k / n) + i, and D[i][j]
 * is register i % 4 of lane 16 * (i / 4) + j. The calculator lacks gfx950's depths of 32 and 128.
 */
#include "numbers.h"

enum { SIDE = 16, MAX_DEPTH = 128 };

typedef enum { BF16, FP16, FP8, BF8, FP4 } element;

typedef struct product {
    element a, b;
    int depth;
} product;

/* As [k][i]. */
static void read_factor(wave *w, const operand *from, element kind, int depth, double to[][SIDE]) {
    const int in_lane = depth * SIDE / LANES, bits = kind >= FP8 ? 8 : 16;
    for (int k = 0; k < depth; k++) {
        const int position = k % in_lane * bits;
        const uint32_t *lanes = lanes_of(w, from) + position / 32 * LANES + SIDE * (k / in_lane);
#define READ_AS(value)                                                                             \
    _Pragma("omp simd") for (int i = 0; i < SIDE; i++) to[k][i] = value(lanes[i] >> position % 32)
        if (kind == BF16) {
            READ_AS(bf16_value);
        } else if (kind == FP16) {
            READ_AS(f16_value);
        } else if (kind == FP8) {
            READ_AS(fp8_value);
        } else {
            READ_AS(bf8_value);
        }
    }
    if (simulated_chip()->flushes_matrix_subnormals)
        for (int k = 0; k < depth; k++)
            for (int i = 0; i < SIDE; i++)
                to[k][i] *= !(fabs(to[k][i]) < (kind == FP16 ? 0x1p-14 : FLT_MIN));
}

/* A lane's 32 codes share one byte of its scale operand, which the factor's op_sel bits choose. */
static void read_scaled_fp4(wave *w, const operand *from, const operand *scales,
                            double to[][SIDE]) {
    const int byte = from->op_sel + 2 * from->op_sel_hi;
    if (!is_vector(scales))
        stop(EXIT_CANNOT_JUDGE, w, "only scales in vector registers are simulated");
    for (int lane = 0; lane < LANES; lane++) {
        const double scale = e8m0_value(lanes_of(w, scales)[lane] >> 8 * byte);
        for (int k = 0; k < 32; k++) {
            const uint32_t code = lanes_of(w, from)[k / 8 * LANES + lane] >> k % 8 * 4;
            to[lane / SIDE * 32 + k][lane % SIDE] = e2m1_value(code) * scale;
        }
    }
}

/* Adds a row of A, whose elements are SIDE apart, times B. The sums stay in the host's registers.
 */
static void add_products(double *sums, int depth, const double *a, const double *b) {
    typedef double quad __attribute__((vector_size(32), aligned(8), may_alias));
    quad totals[SIDE / 4];
    for (int j = 0; j < SIDE / 4; j++)
        totals[j] = ((quad *)sums)[j];
    for (int k = 0; k < depth; k++, a += SIDE, b += SIDE)
        for (int j = 0; j < SIDE / 4; j++)
            totals[j] += *a * ((const quad *)b)[j];
    for (int j = 0; j < SIDE / 4; j++)
        ((quad *)sums)[j] = totals[j];
}

/* The manuals give no order of summing, so this rounds once. */
static void multiply_add(wave *w, const instruction *in) {
    const product *p = in->operation->detail;
    const operand *addend = &in->operands[3];
    const bool flushes = simulated_chip()->flushes_matrix_subnormals;
    double a[MAX_DEPTH][SIDE], b[MAX_DEPTH][SIDE];
    if (p->a == FP4) {
        read_scaled_fp4(w, &in->operands[1], &in->operands[4], a);
        read_scaled_fp4(w, &in->operands[2], &in->operands[5], b);
    } else {
        read_factor(w, &in->operands[1], p->a, p->depth, a);
        read_factor(w, &in->operands[2], in->is_b_bf8 ? BF8 : p->b, p->depth, b);
    }
    uint32_t d[4 * LANES];
    for (int i = 0; i < SIDE; i++) {
        const int first = i % 4 * LANES + SIDE * (i / 4);
        double sums[SIDE];
        for (int j = 0; j < SIDE; j++) {
            const float c = f32_value(is_vector(addend) ? lanes_of(w, addend)[first + j]
                                                        : (uint32_t)addend->constant);
            sums[j] = flushes ? flushed(c) : c;
        }
        add_products(sums, p->depth, &a[0][i], b[0]);
        for (int j = 0; j < SIDE; j++)
            d[first + j] = f32_bits(flushes ? flushed((float)sums[j]) : (float)sums[j]);
    }
    memcpy(lanes_of(w, &in->operands[0]), d, sizeof d);
    w->block->has_multiplied = true;
}

// clang-format off
#define MFMA(name, ...)                                                                            \
    {"v_mfma_f32_16x16x" name, multiply_add, 1, T_f32, {T_u32, T_u32, T_f32}, NO_QUEUE, IS_MATRIX, \
     &(const product){__VA_ARGS__}},

const operation matrix_operations[] = {
    MFMA("16bf16_1k",  BF16, BF16, 16)
    MFMA("16_bf16",    BF16, BF16, 16)
    MFMA("32_bf16",    BF16, BF16, 32)
    MFMA("16f16",      FP16, FP16, 16)
    MFMA("16_f16",     FP16, FP16, 16)
    MFMA("32_f16",     FP16, FP16, 32)
    MFMA("32_fp8_fp8", FP8,  FP8,  32)
    MFMA("32_fp8_bf8", FP8,  BF8,  32)
    MFMA("128_f8f6f4", FP8,  FP8,  128)
    {"v_mfma_scale_f32_16x16x128_f8f6f4", multiply_add, 1, T_f32, {T_u32, T_u32, T_f32}, NO_QUEUE,
     IS_MATRIX, &(const product){FP4, FP4, 128}},
    {0}};
// clang-format on
