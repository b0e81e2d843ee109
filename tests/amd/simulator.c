/* The simulator's own tests. Run them under scripts/simulate. */
#include <math.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "harness/probe.h"
#include "planted.h"

enum { EXIT_FAULT = 70, EXIT_CANNOT_JUDGE = 69 };

/* Each buffer is exactly as large as its data. `from` may be null, for memory that is never set. */
static void launch(hk_kernel *kernel, int64_t blocks, planted_params params, const void *from,
                   size_t from_bytes, void *to, size_t to_bytes) {
    HIP_MUST(hipMalloc((void **)&params.from, from_bytes));
    HIP_MUST(hipMalloc((void **)&params.to, to_bytes));
    if (from)
        HIP_MUST(hipMemcpy((void *)params.from, from, from_bytes, hipMemcpyDefault));
    HIP_MUST(probe_launch(kernel, blocks, &params, NULL));
    HIP_MUST(hipMemcpy(to, params.to, to_bytes, hipMemcpyDefault));
}

static void assert_copies(planted_way way, bool is_faulty) {
    uint32_t from[PLANTED_THREADS], to[PLANTED_THREADS];
    random_bytes(from, sizeof from);
    launch(&planted_copy_kernel, 1, (planted_params){.way = way, .is_faulty = is_faulty}, from,
           sizeof from, to, sizeof to);
    for (int i = 0; i < PLANTED_THREADS && !is_faulty; i++)
        cr_assert_eq(to[i], from[way == BY_SCALAR_LOAD ? 0 : i], "way %d, word %d", way, i);
}

/* The kernel is right without its fault. With it, the process ends, so a child runs that. */
static void assert_stops(planted_way way, int exit_status, const char *cause,
                         const char *mnemonic) {
    assert_copies(way, false);
    FILE *errors = tmpfile();
    const pid_t child = fork();
    if (child == 0) {
        dup2(fileno(errors), STDERR_FILENO);
        assert_copies(way, true);
        _exit(0);
    }
    int status = 0;
    char text[1024] = "";
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert_geq(pread(fileno(errors), text, sizeof text - 1, 0), 0);
    fclose(errors);
    cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == exit_status, "way %d: status %#x\n%s",
              way, status, text);
    FOR_EACH (const char *, part, cause, "planted_copy", "  at 0x", mnemonic)
        cr_assert_not_null(strstr(text, part), "no '%s' in:\n%s", part, text);
}

Test(simulator, a_register_that_was_not_waited_for_stops_the_run) {
    FOR_EACH (planted_way, way, BY_VECTOR_LOAD, BY_SECOND_LOAD, BY_LDS)
        assert_stops(way, EXIT_FAULT, "v40 has a load that has not been waited for", "v_mov_b32");
    assert_stops(BY_SCALAR_LOAD, EXIT_FAULT, "s40 has a load that has not been waited for",
                 "v_mov_b32");
}

Test(simulator, directly_loaded_lds_that_was_not_waited_for_stops_the_run) {
    assert_stops(BY_DIRECT_LOAD, EXIT_FAULT, "'s load to LDS at ", "ds_read");
    assert_stops(BY_ANOTHER_WAVE, EXIT_FAULT, "has not been waited for before a barrier",
                 "ds_read");
}

Test(simulator, a_store_to_lds_needs_a_wait_and_a_barrier_before_another_wave_reads_it) {
    FOR_EACH (planted_way, way, BY_EXCHANGE, WITHOUT_BARRIER)
        assert_stops(way, EXIT_FAULT, "'s store to LDS at ", "ds_read");
}

Test(simulator, an_access_past_its_allocation_stops_the_run) {
    assert_stops(FROM_NEXT_WORD, EXIT_FAULT, "at byte 512 of one that has 512", "global_load");
    assert_stops(THROUGH_NEXT_WORD, EXIT_FAULT, "outside the block's 512 bytes of LDS", "ds_write");
}

Test(simulator, an_unknown_instruction_or_modifier_stops_the_run) {
    assert_stops(WITH_INSTRUCTION, EXIT_CANNOT_JUDGE, "unknown instruction", "v_cubeid_f32");
    assert_stops(WITH_MODIFIER, EXIT_CANNOT_JUDGE, "unknown instruction", "mul:2");
}

Test(simulator, registers_lds_and_memory_start_as_nan_or_huge_numbers) {
    FOR_EACH (planted_way, way, FROM_NEW_REGISTER, FROM_NEW_LDS, BY_VECTOR_LOAD) {
        uint16_t halves[2][2 * PLANTED_THREADS];
        for (int turn = 0; turn < 2; turn++)
            launch(&planted_copy_kernel, 1, (planted_params){.way = way}, NULL, (size_t)5 << 30,
                   halves[turn], sizeof halves[turn]);
        for (int i = 0; i < 2 * PLANTED_THREADS; i++)
            FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16) {
                const double first = decode_number(dtype, halves[0][i]),
                             second = decode_number(dtype, halves[1][i]);
                cr_assert(isnan(first) && (way == BY_VECTOR_LOAD ? isnan(second) : second > 6e4));
            }
    }
}

/* Lane 37 holds part of row 5 of the left operand, so that row of the product is wrong, alone. */
Test(simulator, a_wrong_matrix_lane_gives_a_wrong_product) {
    uint16_t factors[2][PLANTED_SIDE][PLANTED_DEPTH];
    float product[PLANTED_SIDE][PLANTED_SIDE];
    for (size_t i = 0; i < sizeof factors / sizeof(uint16_t); i++)
        write_number(HIPKV_BF16, (uint16_t *)factors + i, (double)random_below(201) - 100);
    FOR_EACH (bool, is_faulty, false, true) {
        launch(&planted_product_kernel, 1, (planted_params){.is_faulty = is_faulty}, factors,
               sizeof factors, product, sizeof product);
        for (int row = 0; row < PLANTED_SIDE; row++)
            for (int column = 0; column < PLANTED_SIDE; column++) {
                double sum = 0;
                for (int k = 0; k < PLANTED_DEPTH; k++)
                    sum += decode_number(HIPKV_BF16, factors[0][row][k]) *
                           decode_number(HIPKV_BF16, factors[1][column][k]);
                cr_assert_eq(product[row][column] != sum, is_faulty && row == 5, "at (%d, %d)", row,
                             column);
            }
    }
}

/* The simulator departs from the manual's division in two factors. IEEE 754 is the judge. */
Test(simulator, division_rounds_as_the_hosts_for_every_pair_of_exponents) {
    enum { PAIRS = 4 << 16 };
    static float pairs[PAIRS][2], quotients[PAIRS];
    for (uint32_t i = 0; i < PAIRS; i++)
        for (int side = 0; side < 2; side++) {
            const uint32_t drawn = (uint32_t)random_below(INT64_C(1) << 32);
            const uint32_t bits = (drawn & (i >> (16 + side) & 1 ? 0x807FFFFF : 0x80000000)) |
                                  (i >> 8 * side & 0xFF) << 23;
            memcpy(&pairs[i][side], &bits, sizeof bits);
        }
    launch(&planted_divide_kernel, PAIRS / PLANTED_THREADS, (planted_params){0}, pairs,
           sizeof pairs, quotients, sizeof quotients);
    for (int i = 0; i < PAIRS; i++) {
        const float expected = pairs[i][0] / pairs[i][1], found = quotients[i];
        if (isnan(expected) ? !isnan(found)
                            : found != expected || signbit(found) != signbit(expected))
            cr_assert_fail("%a / %a is %a; expected %a", pairs[i][0], pairs[i][1], found, expected);
    }
}
