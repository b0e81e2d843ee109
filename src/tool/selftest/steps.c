#include "harness/step_samples.h"
#include "tool/selftest/selftest.h"

static const char *check_samples(const char *(*sample)(void)) {
    enum { SAMPLES = 8 };
    for (int i = 0; i < SAMPLES; i++) {
        RETURN_PROBLEM(sample());
        mirror_free_all();
    }
    return NULL;
}

#define SELFTEST_BY_SAMPLES(operation)                                                             \
    static const char *selftest_##operation(void) {                                                \
        return check_samples(sample_##operation);                                                  \
    }

SELFTEST_BY_SAMPLES(advance_step)
SELFTEST_BY_SAMPLES(slot_mapping)
SELFTEST_BY_SAMPLES(slice_table)
SELFTEST_BY_SAMPLES(index_to_slot)
SELFTEST_BY_SAMPLES(window_slots)
SELFTEST_BY_SAMPLES(pack_indices)
SELFTEST_BY_SAMPLES(kpool_fit)
SELFTEST_BY_SAMPLES(row_offsets)
SELFTEST_BY_SAMPLES(list_pages)
SELFTEST_BY_SAMPLES(split_pages)
SELFTEST_BY_SAMPLES(block_table_transform)

const selftest steps_selftests[] = {
    SELFTEST(advance_step),  SELFTEST(slot_mapping),          SELFTEST(slice_table),
    SELFTEST(index_to_slot), SELFTEST(window_slots),          SELFTEST(pack_indices),
    SELFTEST(kpool_fit),     SELFTEST(row_offsets),           SELFTEST(list_pages),
    SELFTEST(split_pages),   SELFTEST(block_table_transform), {0}};
