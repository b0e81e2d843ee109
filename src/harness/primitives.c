#include "harness/primitives.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "harness/probe.h"
#include "harness/samples.h"
#include "probes/primitives.h"

static const char *mismatch(const char *what, int64_t at, double found, double expected) {
    static _Thread_local char text[160];
    snprintf(text, sizeof text, "%s at %lld is %.17g; expected %.17g", what, (long long)at, found,
             expected);
    return text;
}

static bool is_near(double found, double expected, double tolerance) {
    return found == expected || fabs(found - expected) <= tolerance ||
           (isnan(found) && isnan(expected));
}

#define EXPECT_NEAR(at, found, expected, tolerance)                                                \
    do {                                                                                           \
        if (!is_near(found, expected, tolerance))                                                  \
            return mismatch(#found, at, found, expected);                                          \
    } while (0)
#define EXPECT(at, found, expected) EXPECT_NEAR(at, found, expected, 0)

/* The records' mirrors then hold what the kernel wrote. */
static void run_probe(hk_kernel *kernel, int64_t blocks, void *records, size_t bytes) {
    mirror_upload();
    HIP_MUST(probe_launch(kernel, blocks, &(hk_probe_params){records, (int64_t)bytes / 4}, NULL));
    mirror_download(records, bytes);
}

static uint32_t sum_of_values(const hk_thread_record *first, int count) {
    uint32_t sum = 0;
    for (int i = 0; i < count; i++)
        sum += first[i].value;
    return sum;
}

static const char *check_wave_steps(const hk_thread_record *records, int i, int wave_size) {
    const int lane = i % wave_size;
    const hk_thread_record *r = &records[i], *wave = r - lane;
    for (int step = 0, lanes = 2; lanes <= wave_size; step++, lanes *= 2)
        EXPECT(i, r->group_sums[step], sum_of_values(r - lane % lanes, lanes));
    EXPECT(i, r->running_sum, sum_of_values(wave, lane + 1));
    const int wave_index = i % HK_PROBE_THREADS / wave_size;
    EXPECT(i, r->broadcast, wave[wave_index].value);
    for (int far = 0; far < 2 && current_traits().features & HK_SWAPS_LANES; far++)
        for (int side = 0, distance = 16 << far; side < 2; side++) {
            const hk_thread_record *giver = &wave[(lane & ~distance) + side * distance];
            EXPECT(i, r->swapped[far][side], lane & distance ? giver->source : giver->value);
        }
    return NULL;
}

static const char *check_thread(const hk_thread_record *records, int i, int wave_size) {
    const int thread = i % HK_PROBE_THREADS, lane = i % wave_size;
    const hk_thread_record *r = &records[i], *wave = r - lane, *block = r - thread;
    EXPECT(i, r->wave_size, wave_size);
    EXPECT(i, r->thread, thread);
    EXPECT(i, r->lane, lane);
    EXPECT(i, r->block * HK_PROBE_THREADS, i - thread);
    EXPECT(i, r->uniform * r->wave_size, thread - lane);
    EXPECT(i, r->shuffled, wave[r->source % r->wave_size].value);
    EXPECT(i, r->shuffled_in_group, wave[lane - lane % 8 + r->source % 8].value);
    EXPECT(i, r->from_wave, block[thread ^ 17].value);
    EXPECT(i, r->from_block, block[HK_PROBE_THREADS - 1 - thread].value);
    for (int bit = 0; bit < 64; bit++)
        EXPECT(i, (int)(r->ballot >> bit & 1), bit < wave_size && wave[bit].value & 1);
    EXPECT(i, r->block_sum, sum_of_values(block, HK_PROBE_THREADS));
    return check_wave_steps(records, i, wave_size);
}

const char *check_threads_and_waves(void) {
    enum { BLOCKS = 3, THREADS = BLOCKS * HK_PROBE_THREADS };
    const size_t bytes = THREADS * sizeof(hk_thread_record);
    void *device = mirror_alloc(bytes);
    hk_thread_record *records = mirror_host(device);
    random_bytes(records, bytes);
    records->largest = 0;
    run_probe(&hk_probe_threads_kernel, BLOCKS, device, bytes);
    const hk_thread_record *largest = records;
    for (int i = 0; i < THREADS; i++) {
        const char *problem = check_thread(records, i, current_device().wave_size);
        if (problem)
            return problem;
        largest = records[i].value > largest->value ? &records[i] : largest;
    }
    EXPECT(0, (uint32_t)(records->largest >> 32), largest->value);
    EXPECT(0, (uint32_t)records->largest, largest->source);
    return NULL;
}

/* All that the library believes a block can have. */
const char *check_shared_memory(void) {
    const int words =
        (hk_probe_shared_kernel.shared_bytes = current_device().shared_memory_bytes) / 4;
    void *device = mirror_alloc((size_t)words * sizeof(int32_t));
    int32_t *reversed = mirror_host(device);
    for (int i = 0; i < words; i++)
        reversed[i] = i;
    run_probe(&hk_probe_shared_kernel, 1, device, (size_t)words * sizeof(int32_t));
    for (int i = 0; i < words; i++)
        EXPECT(i, reversed[i], words - 1 - i);
    return NULL;
}

const char *check_loads(void) {
    void *device = mirror_alloc(sizeof(hk_memory_record));
    hk_memory_record *r = mirror_host(device);
    random_bytes(r, sizeof *r);
    run_probe(&hk_probe_memory_kernel, 1, device, sizeof *r);
    for (int thread = 0; thread < HK_PROBE_THREADS; thread++)
        for (int i = 0; i < 16; i++) {
            EXPECT(thread, r->loaded[thread][i], r->bytes[thread + i]);
            const uint8_t byte = thread % 2 ? 0 : r->bytes[16 * thread + i];
            EXPECT(thread, r->if_wanted[thread][i], byte);
            EXPECT(thread, r->chosen[thread][i], byte);
            EXPECT(thread, r->copied[thread][i], byte);
        }
    return NULL;
}

static const char *check_operations(const hk_arithmetic_record *r, int i) {
    const float a = r->a, b = r->b, c = r->c;
    EXPECT(i, r->max, isnan(a) || b > a ? b : a);
    EXPECT(i, r->min, isnan(a) || b < a ? b : a);
    EXPECT(i, r->fused, fmaf(a, b, c));
    EXPECT(i, r->unfused, a * b + c);
    EXPECT(i, r->quotient, a / b);
    const double power = exp2((double)c), logarithm = log2(fabs((double)b));
    EXPECT_NEAR(i, r->exp2, power, c == 0 || isinf(c) ? 0 : fmax(0x1p-126, 0x1p-21 * power));
    EXPECT_NEAR(i, r->log2, logarithm,
                isfinite(logarithm) ? 0x1p-21 * fmax(1, fabs(logarithm)) : 0);
    if (isnormal(b) && isnormal(1 / b))
        EXPECT_NEAR(i, r->reciprocal, 1.0 / b, 0x1p-22 / fabsf(b));
    EXPECT(i, r->bit_count, __builtin_popcount(r->bits[0]) + __builtin_popcount(r->bits[1]));
    EXPECT(i, r->lowest_bit, i % 32);
    const uint8_t *bytes = (const uint8_t *)r->bits;
    EXPECT(i, r->picked, bytes[6] | bytes[1] << 8 | bytes[4] << 16 | (uint32_t)bytes[3] << 24);
    return NULL;
}

const char *check_arithmetic(void) {
    enum { BLOCKS = 8, THREADS = BLOCKS * HK_PROBE_THREADS };
    /* Softmax relies on the first two; the quantisers on NaN being ignored, and on subnormals. */
    const float special[][3] = {{1, 1, 0},
                                {1, 0, -INFINITY},
                                {NAN, -2, 1},
                                {3, NAN, 1},
                                {-INFINITY, INFINITY, 1},
                                {0x1p-140F, 3, 0},
                                {0x1p-120F, 0x1p20F, -200}};
    const size_t bytes = THREADS * sizeof(hk_arithmetic_record);
    void *device = mirror_alloc(bytes);
    hk_arithmetic_record *records = mirror_host(device);
    for (int i = 0; i < THREADS; i++) {
        hk_arithmetic_record *r = &records[i];
        r->a = (float)random_normal();
        r->b = (float)ldexp(random_normal(), (int)random_below(40) - 20);
        r->c = (float)(random_normal() * (i % 2 ? 1 : 20));
        r->bits[0] = ((uint32_t)random_bits() | 1) << i % 32;
        r->bits[1] = (uint32_t)random_bits();
        if (i < COUNT_OF(special))
            memcpy(r, special[i], sizeof special[i]);
    }
    run_probe(&hk_probe_arithmetic_kernel, BLOCKS, device, bytes);
    const char *problem = NULL;
    for (int i = 0; i < THREADS && !problem; i++)
        problem = check_operations(&records[i], i);
    return problem;
}

/* Mismatches name the input's bits. */
static const char *check_conversion(const hk_conversion_record *r) {
    for (int i = 0; i < 8; i++) {
        uint32_t bits = 0;
        memcpy(&bits, &r->values[i], sizeof bits);
        EXPECT(bits, r->bf16[i], encode_number(HIPKV_BF16, r->values[i]));
        EXPECT(bits, r->fp16[i], encode_number(HIPKV_FP16, r->values[i]));
        /* Packing quickly may give any NaN. */
        EXPECT(bits, decode_number(HIPKV_BF16, r->quick_bf16[i]),
               decode_number(HIPKV_BF16, r->bf16[i]));
        EXPECT(bits, decode_number(HIPKV_FP16, r->quick_fp16[i]),
               decode_number(HIPKV_FP16, r->fp16[i]));
        EXPECT(bits, r->fp8[0][i], encode_number(HIPKV_FP8_E4M3, r->values[i]));
        EXPECT(bits, r->fp8[1][i], encode_number(HIPKV_FP8_E4M3_FNUZ, r->values[i]));
        EXPECT(bits, r->fp8[2][i], encode_number(HIPKV_FP8_E5M2, r->values[i]));
    }
    EXPECT(r->codes & 0xFFFF, r->from_fp16, decode_number(HIPKV_FP16, r->codes & 0xFFFF));
    for (int i = 0; i < 4; i++) {
        const uint32_t code = r->codes >> 8 * i & 0xFF;
        EXPECT(code, r->from_fp8[0][i], decode_number(HIPKV_FP8_E4M3, code));
        EXPECT(code, r->from_fp8[1][i], decode_number(HIPKV_FP8_E4M3_FNUZ, code));
        EXPECT(code, r->from_fp8[2][i], decode_number(HIPKV_FP8_E5M2, code));
    }
    return NULL;
}

/* Every fp16 and fp8 code is decoded. Every bf16 is encoded, alone and with low bits that put it
 * on, just under and just over the ties of the other types. */
const char *check_conversions(void) {
    enum { THREADS = 1 << 16 };
    const uint32_t low_halves[8] = {0, 1, 0xFFFF, 0x8000, 0x7FFF, 0x8001, 0x1000, 0x3000};
    const size_t bytes = THREADS * sizeof(hk_conversion_record);
    void *device = mirror_alloc(bytes);
    hk_conversion_record *records = mirror_host(device);
    for (uint32_t i = 0; i < THREADS; i++) {
        records[i].codes = i | (i * 40503) << 16;
        for (uint32_t j = 0; j < 8; j++) {
            const uint32_t high = i + 9973 * j, bits = high << 16 | low_halves[(high + j) % 8];
            memcpy(&records[i].values[j], &bits, sizeof bits);
        }
    }
    run_probe(&hk_probe_conversions_kernel, THREADS / HK_PROBE_THREADS, device, bytes);
    const char *problem = NULL;
    for (int i = 0; i < THREADS && !problem; i++)
        problem = check_conversion(&records[i]);
    return problem;
}

/* A wrong lane or term changes a sum of integers by 1 or more. */
static double sum_tolerance(void) {
    return sums_mixed_signs_exactly() ? 0 : 0.125;
}

/* Small integers, so that every order of summing gives the same. Those of fp8 are so small that
 * even Hopper's short accumulator is exact. */
static void fill_operands(hk_matrix_operands *in, hipkv_dtype dtype) {
    const int size = (int)hipkv_dtype_size(dtype), most = size == 1 ? 4 : 100;
    for (int byte = 0; byte < HK_PROBE_ROW_BYTES; byte += size)
        for (int i = 0; i < HK_PROBE_ROWS; i++) {
            write_number(dtype, &in->left[i][byte], (double)random_below(2 * most + 1) - most);
            write_number(dtype, &in->right[i % HK_PROBE_COLUMNS][byte],
                         (double)random_below(2 * most + 1) - most);
            memcpy(&in->transposed[byte / 2][i], &in->left[i][byte & ~1], sizeof(uint16_t));
        }
}

/* `ways` has a bit for each way that must give the product. */
static const char *check_product(hipkv_dtype dtype, uint32_t ways) {
    void *device = mirror_alloc(sizeof(hk_matrix_record));
    hk_matrix_record *r = mirror_host(device);
    hk_matrix_operands *in = &r->operands;
    fill_operands(in, dtype);
    run_probe(dtype == HIPKV_BF16   ? &hk_probe_bf16_matrix_kernel
              : dtype == HIPKV_FP16 ? &hk_probe_fp16_matrix_kernel
                                    : &hk_probe_fp8_matrix_kernel,
              1, device, sizeof *r);
    const double tolerance = sum_tolerance();
    const size_t size = hipkv_dtype_size(dtype);
    for (int i = 0; i < HK_PROBE_ROWS * HK_PROBE_COLUMNS; i++) {
        const int row = i % HK_PROBE_ROWS, column = i / HK_PROBE_ROWS;
        double sum = 0;
        for (size_t byte = 0; byte < HK_PROBE_ROW_BYTES; byte += size)
            sum += read_number(dtype, &in->left[row][byte]) *
                   read_number(dtype, &in->right[column][byte]);
        for (int way = 0; way < HK_PROBE_WAYS; way++)
            if (ways >> way & 1)
                EXPECT_NEAR(way * HK_PROBE_ROWS * HK_PROBE_COLUMNS + i,
                            r->products[way][column][row], sum, tolerance);
    }
    return NULL;
}

/* In each type that the target multiplies. */
static const char *check_products(uint32_t ways_of_16_bits, uint32_t ways_of_fp8) {
    const hipkv_dtype fp8 = current_traits().native_fp8;
    const char *problem = check_product(HIPKV_BF16, ways_of_16_bits);
    problem = problem ? problem : check_product(HIPKV_FP16, ways_of_16_bits);
    return problem || !fp8 ? problem : check_product(fp8, ways_of_fp8);
}

/* Operands from shared memory. */
const char *check_matrix(void) {
    const uint32_t ways = 1 << HK_BY_COORDINATES | 1 << HK_BY_STORE;
    return check_products(ways | 1 << HK_BY_TRANSPOSED_LOAD, ways);
}

/* Operands from registers, as the indexer's dot products have them. */
const char *check_dots(void) {
    const bool has_wgmma = current_traits().features & HK_WGMMA;
    const uint32_t ways = 1 << HK_BY_REGISTERS | 1 << HK_BY_PAIRS;
    return check_products(ways, ways | has_wgmma << HK_BY_WGMMA);
}

static void queue_copy(void *to, const void *from, size_t bytes, bool idles,
                       const hipkv_launch *launch) {
    const hk_late_copy_params params = {to, from, (int32_t)(bytes / 4), idles};
    HIP_MUST(probe_launch(&hk_late_copy_kernel, 1, &params, launch));
    memcpy(mirror_host(to), mirror_host(from), bytes);
}

void copy_late(void *to, const void *from, size_t bytes, const hipkv_launch *launch) {
    queue_copy(to, from, bytes, true, launch);
}

const char *check_pdl(void) {
    enum { BYTES = 4096 };
    void *first = mirror_alloc(BYTES), *second = mirror_alloc(BYTES), *third = mirror_alloc(BYTES);
    random_bytes(mirror_host(first), BYTES);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .flags = HIPKV_LAUNCH_PDL);
    mirror_upload();
    copy_late(second, first, BYTES, &launch);
    queue_copy(third, second, BYTES, false, &launch);
    return mirror_difference();
}
