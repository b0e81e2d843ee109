/* The emulator's count of bank conflicts, on patterns whose cost is known. */
#ifdef HK_EMULATOR
#include "lds.h"

#include "check.h"

enum {
    WAVE = EMULATED_WAVE_SIZE,
    SAME_BANK = 256 /* bytes apart, on every target */
};
#define READ_BANKS hk_traits_of(HK_TARGET).lds_banks

typedef struct pattern {
    int bytes, stride;
    bool is_write;
    uint64_t lanes; /* that take part; 0 is all */
    int repeats;    /* beyond the first access, in lane 0 alone */
} pattern;

static void access_lds(const void *parameters, int64_t first_block) {
    static const char code[2 * 64 * 2] = {0}; /* a place for each width and direction */
    const pattern *p = parameters;
    const emulated_thread *thread = hipkv_emulator_thread();
    const int lane = (int)(thread->index % WAVE);
    hipkv_emulator_note_access(code, &first_block, sizeof first_block, false); /* not LDS */
    for (int i = 0; i <= (lane ? 0 : p->repeats) && (!p->lanes || p->lanes >> lane & 1); i++)
        hipkv_emulator_note_access(&code[2 * p->bytes + p->is_write],
                                   thread->shared + (ptrdiff_t)lane * p->stride, (size_t)p->bytes,
                                   p->is_write);
}

static emulated_lds_counts count(pattern p) {
    static const emulated_kernel kernel = {access_lds, sizeof p};
    const emulated_lds_counts before = hipkv_emulator_lds_counts(&kernel);
    HIP_MUST(hipLaunchKernel(&kernel, (dim3){1, 1, 1}, (dim3){WAVE, 1, 1},
                             (void *[]){&p, &(int64_t){0}}, (size_t)WAVE * SAME_BANK, NULL));
    const emulated_lds_counts after = hipkv_emulator_lds_counts(&kernel);
    return (emulated_lds_counts){after.instructions - before.instructions,
                                 after.phases - before.phases, after.conflicts - before.conflicts};
}
#define COUNT(...) count((pattern){__VA_ARGS__})

Test(lds, neighbours_and_broadcasts_are_free_and_one_bank_serves_a_lane_a_cycle) {
    FOR_EACH (int, bytes, 1, 2, 4, 8, 16)
        FOR_EACH (bool, is_write, false, true) {
            const uint64_t phases =
                (uint64_t)WAVE * (bytes < 4 ? 1 : bytes / 4) / (is_write ? 32 : READ_BANKS);
            const emulated_lds_counts dense = COUNT(bytes, bytes, .is_write = is_write);
            cr_assert(dense.instructions == 1 && dense.phases == phases && dense.conflicts == 0);
            cr_assert_eq(COUNT(bytes, .is_write = is_write).conflicts, 0);
            cr_assert_eq(COUNT(bytes, SAME_BANK, .is_write = is_write).conflicts, WAVE - phases);
        }
}

Test(lds, lane_0_meets_only_the_lanes_of_its_phase) {
    const uint64_t wide_read = READ_BANKS == 64                     ? 0x0FF0F00F
                               : HK_HAS(HK_READS_LDS_IN_LANE_ORDER) ? 0xFF
                                                                    : 0x00F0000F;
    for (int lane = 1; lane < WAVE; lane++) {
        const uint64_t pair = 1 | UINT64_C(1) << lane;
        cr_assert_eq(COUNT(16, SAME_BANK, .lanes = pair).conflicts, wide_read >> lane & 1);
        cr_assert_eq(COUNT(16, SAME_BANK, .is_write = true, .lanes = pair).conflicts, lane < 8);
        cr_assert_eq(COUNT(8, SAME_BANK, .lanes = pair).conflicts, lane < READ_BANKS / 2);
    }
}

Test(lds, loops_and_long_accesses_are_several_instructions) {
    const emulated_lds_counts loop = COUNT(4, 4, .repeats = 5), pieces = COUNT(32, .stride = 32);
    cr_assert(loop.instructions == 6 && loop.phases == (uint64_t)WAVE / READ_BANKS + 5);
    cr_assert(pieces.instructions == 2 && pieces.conflicts == pieces.phases);
}
#else
typedef int only_the_emulator_has_these_tests;
#endif
